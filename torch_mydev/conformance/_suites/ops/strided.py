"""`op@layouts`: storage offsets with other strides, zero strides, and 0-d operands on the CPU."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.testing._internal.opinfo.core import OpInfo

from torch_mydev.conformance._inputs import layouts
from torch_mydev.conformance._inputs.axes import Place, Sizes
from torch_mydev.conformance._inputs.layouts import at_offset
from torch_mydev.conformance._judging.moving import OnCpu
from torch_mydev.conformance._judging.run import Run
from torch_mydev.conformance._judging.trees import tensors_in
from torch_mydev.conformance._suites import main_dtype
from torch_mydev.conformance._suites.ops import traits
from torch_mydev.conformance._suites.ops.calls import STRIDED_OUT_KINDS, Forms, Layout, rules_for
from torch_mydev.conformance._suites.ops.samples import Arguments
from torch_mydev.conformance._suites.ops.seeds import Derived, Maker, Seed, judge_all, seeds_of

_WIDELY_USED = (torch.float16, torch.bfloat16, torch.int64, torch.complex64)
_BROADCASTS = (((33, 1), (1, 35)), ((5, 33), ()), ((2, 5, 1, 9), (5, 3, 1)))
# Beside the binary ops that take a number, these take a 0-d tensor on the CPU, on CUDA too.
_TAKE_A_CPU_VALUE = ("masked_fill", "index_fill", "where", "lerp", "maximum", "minimum")


def dtypes_of(op: OpInfo) -> list[torch.dtype]:
    if op.is_factory_function or traits.is_fixed(op):
        return []
    return list(op.supported_dtypes("cpu"))


def quick_dtypes_of(op: OpInfo) -> list[torch.dtype]:
    return [torch.float16, torch.bool]


def check(op: OpInfo, run: Run, dtype: torch.dtype) -> None:
    rules = rules_for(op, run, dtype)

    def make(seed: Seed, tree: Arguments, forms: Forms, on_cpu: int | None = None) -> Derived:
        sample = seed.cast(tree, dtype, gradients=on_cpu is None)
        if on_cpu is not None:
            given = [sample.input, *sample.args]
            given[on_cpu] = OnCpu(at_offset(given[on_cpu].detach().flatten()[-1].clone()))
            sample.input, sample.args = given[0], tuple(given[1:])
        return Derived(sample, rules, forms)

    def makers() -> Iterator[Maker]:
        seeds = seeds_of(op, dtype)
        for seed in seeds[:1] if tensors_in([seed.tree for seed in seeds[:1]]) else []:
            # Narrow elements are misaligned there, so every dtype gets this.
            offsets = Forms([Layout(at_offset)], True, STRIDED_OUT_KINDS[:1])
            yield functools.partial(make, seed, seed.moderate, offsets)
        most = 0 if run.quick or dtype not in _WIDELY_USED else 2
        if dtype == main_dtype(op.supported_dtypes("cpu")):
            most = 1 if run.quick else 6
        for number, seed in enumerate(seeds[:most]):
            for given in _variants(op, seed, number):
                yield functools.partial(make, seed, *given)

    judge_all(op, makers(), run)


def _variants(op: OpInfo, seed: Seed, number: int) -> Iterator[tuple[Any, ...]]:
    tree = seed.moderate
    tensors = tensors_in(tree)
    if not tensors:
        return
    rank = max(tensor.dim() for tensor in tensors)
    chosen = [Layout(_reordered, of_others=False), Layout(layouts.with_padded_rows)][
        : 2 * (rank > 1)
    ]
    chosen += [Layout(_reordered, of_first=False)] * (len(tensors) > 1)
    chosen += [Layout(layouts.with_padded_channels)] * (rank > 3)
    chosen += [Layout(at_offset)] * (number > 0)
    yield (
        tree,
        Forms(chosen or [Layout(layouts.with_gaps)], True, STRIDED_OUT_KINDS[1:], number == 0),
    )
    if traits.is_elementwise(op) and number == 0:
        four = _reshaped(tree, (2, 4, 5, 9), (2, 4, 5, 9))
        yield four, Forms([Layout(_reordered), Layout(_reordered, of_others=False)], True)
        for shapes in _BROADCASTS if len(tensors) > 1 else ():
            yield _reshaped(tree, *shapes), Forms([Layout(at_offset)])
    elif rank > 2:  # With sizes of 1, a tensor is in several memory formats at once.
        spatial = [
            a for a in seed.growth.axes if a.places <= {Place(0, rank - 1), Place(0, rank - 2)}
        ]
        yield seed.growth.thinnest(spatial or seed.growth.axes[:1]), Forms([Layout(_reordered)])

    # One operand at a time, along its first dimension and its last in turn.
    sizes = Sizes(tree)
    values = [n for n, x in enumerate(sizes.leaves) if torch.is_tensor(x) and x.dim()]
    if "batch_norm" in op.name or "instance_norm" in op.name:  # They write to the others.
        values = values[:1]
    for turn, leaf in enumerate(values[:3]):
        tensor = sizes.leaves[leaf]
        for dim in (0, -1) if turn == 0 and tensor.dim() > 1 else (-((turn + number) % 2),):
            if not traits.takes_matrices(op) or (tensor.dim() > 2 and dim == 0):
                repeated = sizes.replaced({leaf: layouts.repeated(tensor, dim)})
                only = Layout(layouts.expanded, of_others=len(values) > 1 or len(tensors) == 1)
                yield repeated, Forms([only], turn > 0)

    takes_a_number = getattr(op, "supports_rhs_python_scalar", False)
    if (takes_a_number or op.name in _TAKE_A_CPU_VALUE) and torch.is_tensor([0, *tree[1]][-1]):
        yield tree, Forms(in_place=True), len(tree[1])
        if getattr(op, "supports_one_python_scalar", False):
            yield tree, Forms(), 0


def _reordered(tensor: torch.Tensor) -> torch.Tensor:
    return at_offset((layouts.channels_last if tensor.dim() > 3 else layouts.transposed)(tensor))


def _reshaped(tree: Arguments, first: tuple[int, ...], others: tuple[int, ...]) -> Any:
    sizes, changes = Sizes(tree), {}
    for number, leaf in enumerate(sizes.leaves):
        if torch.is_tensor(leaf):
            shape = others if number else first
            picks = torch.arange(math.prod(shape)).view(shape) % leaf.numel()
            changes[number] = leaf.detach().flatten()[picks].requires_grad_(leaf.requires_grad)
    return sizes.replaced(changes)
