"""`op@layouts`: storage offsets with other strides, zero strides, and 0-d operands on the CPU."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, OpInfo

from torch_mydev.conformance._inputs import layouts
from torch_mydev.conformance._inputs.axes import Place, Sizes
from torch_mydev.conformance._inputs.layouts import at_offset
from torch_mydev.conformance._judging.moving import OnCpu
from torch_mydev.conformance._judging.run import Run
from torch_mydev.conformance._judging.trees import tensors_in
from torch_mydev.conformance._suites import main_dtype
from torch_mydev.conformance._suites.ops import operands, traits
from torch_mydev.conformance._suites.ops.calls import STRIDED_OUT_KINDS, Forms, Layout, rules_for
from torch_mydev.conformance._suites.ops.samples import Arguments
from torch_mydev.conformance._suites.ops.seeds import Derived, Maker, Seed, judge_all, seeds_of

_WIDELY_USED = (torch.float16, torch.bfloat16, torch.int64, torch.complex64)
_BROADCASTS = (((33, 1), (1, 35)), ((2, 5, 1, 9), (5, 3, 1)))
# Beside the binary ops that take a number, these take a 0-d tensor on the CPU, on CUDA too.
_TAKE_A_CPU_VALUE = ("masked_fill", "index_fill", "where", "lerp", "maximum", "minimum")


def dtypes_of(op: OpInfo) -> list[torch.dtype]:
    if op.is_factory_function or traits.is_fixed(op):
        return []
    return list(op.supported_dtypes("cpu"))


def quick_dtypes_of(op: OpInfo) -> list[torch.dtype]:
    return [torch.float16, torch.bool, *[torch.complex64] * traits.multiplies_matrices(op)]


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
            flags = [
                Layout(layouts.conjugated, of_first, not of_first) for of_first in (True, False)
            ]
            offsets = Forms(
                [Layout(at_offset), *flags * dtype.is_complex], True, STRIDED_OUT_KINDS[:1]
            )
            yield functools.partial(make, seed, seed.moderate, offsets)
            if isinstance(op, BinaryUfuncInfo):
                yield functools.partial(make, seed, _reshaped(seed.moderate, (5, 33), ()), offsets)
        is_main = dtype == main_dtype(op.supported_dtypes("cpu"))
        if is_main or (not run.quick and dtype in _WIDELY_USED):
            for number, seed in enumerate(seeds[: (3 if run.quick else None) if is_main else 2]):
                for given in _variants(op, seed, number):
                    yield functools.partial(make, seed, *given)
                for sample in operands.variants(op, seed, dtype) if is_main and number < 3 else ():
                    yield functools.partial(Derived, sample, rules)
                if run.quick and (seed.is_composite or traits.is_elementwise(op)):
                    return

    judge_all(op, makers(), run)


def _variants(op: OpInfo, seed: Seed, number: int) -> Iterator[tuple[Any, ...]]:
    """Of the arguments of `make`. The first seed gets them all."""
    tree = seed.moderate
    if not (tensors := tensors_in(tree)):
        return
    rank = max(tensor.dim() for tensor in tensors)
    chosen = [Layout(_reordered, of_others=False), Layout(layouts.with_padded_rows)][
        : 2 * (rank > 1)
    ]
    chosen += [Layout(_reordered, of_first=False)] * (len(tensors) > 1)
    chosen += [Layout(layouts.with_padded_channels)] * (rank > 3)
    chosen = chosen or [Layout(layouts.with_gaps)]
    if number > 0:
        chosen = [Layout(at_offset), chosen[number % len(chosen)]]
    chosen += [Layout(_reordered)] * (len(tensors) > 1 and rank > 1)
    yield tree, Forms(chosen, True, STRIDED_OUT_KINDS[1:], number == 0, summed=True)
    yield from _with_zero_strides(op, tree, number)
    if traits.is_elementwise(op):
        yield from _elementwise(op, tree) if number == 0 else ()
        return
    axes = [axis for axis in seed.growth.axes if not axis.is_window and not axis.has_integer]
    for axis in axes if rank > 3 else ():
        if Place(0, 1) in axis.places:  # Channels go into vectors.
            yield seed.growth.along({axis: 35}), Forms([Layout(_reordered)])
    # With a size of 1, a tensor is in several layouts at once, and a kernel takes a short cut.
    for axis in axes if number == 0 and seed.side and not traits.takes_matrices(op) else ():
        thin = seed.growth.together(seed.side or 1, but=((axis, 1),))
        yield thin, Forms([Layout(_reordered), Layout(layouts.with_idle_strides)])
        yield from itertools.islice(_with_zero_strides(op, thin, 0), rank < 3)
    if rank > 2:
        spatial = [a for a in axes if a.places <= {Place(0, rank - 1), Place(0, rank - 2)}]
        yield seed.growth.thinnest(spatial), Forms([Layout(_reordered)])
    if op.name in _TAKE_A_CPU_VALUE and torch.is_tensor([0, *tree[1]][-1]):
        yield tree, Forms(in_place=True), len(tree[1])


def _with_zero_strides(op: OpInfo, tree: Arguments, number: int) -> Iterator[tuple[Any, ...]]:
    """One operand at a time, along its first dimension and its last."""
    sizes = Sizes(tree)
    tensors = [n for n, x in enumerate(sizes.leaves) if torch.is_tensor(x) and x.dim()]
    lay_out_all = "batch_norm" not in op.name and "instance_norm" not in op.name
    tensors = tensors[: 3 if lay_out_all else 1]  # Those two write to the others.
    choices = [(n, dim) for n in tensors for dim in (0, -1)[: sizes.leaves[n].dim()]]
    for leaf, dim in choices if number == 0 else choices[number % max(1, len(choices)) :][:1]:
        tensor = sizes.leaves[leaf]
        # A singular matrix has no inverse, and a constant row's spread is a rounding error.
        only_the_batch = traits.takes_matrices(op) or (traits.normalises(op) and leaf == 0)
        if tree[2].get("max_norm") is None and (
            not only_the_batch or (tensor.dim() > 2 and dim == 0)
        ):
            tensor = tensor.detach() if op.name.startswith("std") else tensor
            repeated = sizes.replaced({leaf: layouts.repeated(tensor, dim)})
            lay_out = _expanded_or_reordered if dim else layouts.expanded
            yield repeated, Forms([Layout(lay_out, of_others=lay_out_all)], leaf > 0)


def _elementwise(op: OpInfo, tree: Arguments) -> Iterator[tuple[Any, ...]]:
    four = _reshaped(tree, (2, 4, 5, 9), (2, 4, 5, 9))
    yield four, Forms([Layout(_reordered), Layout(_reordered, of_others=False)], True)
    if isinstance(op, BinaryUfuncInfo):
        for shapes in _BROADCASTS:
            yield _reshaped(tree, *shapes), Forms([Layout(at_offset)])
        if op.supports_rhs_python_scalar or op.name in _TAKE_A_CPU_VALUE:
            yield tree, Forms(in_place=True), 1
            yield tree, Forms(), 0


def _expanded_or_reordered(tensor: torch.Tensor) -> torch.Tensor:
    expanded = layouts.expanded(tensor)
    return expanded if 0 in expanded.stride() else _reordered(tensor)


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
