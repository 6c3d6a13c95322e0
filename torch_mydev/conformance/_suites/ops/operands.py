"""For `op@layouts`: operands that are frozen, empty, shared, or of another rank or dtype."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, OpInfo, SampleInput

from torch_mydev.conformance._inputs.axes import Sizes
from torch_mydev.conformance._inputs.extremes import Change
from torch_mydev.conformance._judging.trees import mapped, rank_of, with_tensors
from torch_mydev.conformance._suites.ops import traits
from torch_mydev.conformance._suites.ops.samples import Arguments, arguments, like
from torch_mydev.conformance._suites.ops.seeds import Seed

_ALSO_PROMOTE = ("cat", "stack", "where", "clamp", "addcmul", "addcdiv")
_OTHER_DTYPES = (torch.float16, torch.int64, torch.bool)


def variants(op: OpInfo, seed: Seed, dtype: torch.dtype) -> Iterator[SampleInput]:
    sample = seed.cast(seed.tree, dtype)
    tree = arguments(sample)
    trees = [*_partly_frozen(tree), *_empty(op, seed, tree), *_of_higher_rank(op, tree)]
    if traits.takes_matrices(op) or traits.multiplies_matrices(op) or op.name == "matmul":
        trees += _shared_by_the_batch(tree)
    if isinstance(op, BinaryUfuncInfo) or op.name in _ALSO_PROMOTE:
        trees += _of_mixed_dtypes(tree) if dtype == torch.float32 else []
    return (like(sample, tree) for tree in trees)


def _partly_frozen(tree: Arguments) -> Iterator[Arguments]:
    """A backward kernel is told which gradients are wanted."""
    sizes = Sizes(tree)
    trained = [n for n, x in enumerate(sizes.leaves) if torch.is_tensor(x) and x.requires_grad]
    for frozen in (trained[:1], trained[1:]) if len(trained) > 1 else ():
        yield sizes.replaced({n: sizes.leaves[n].detach() for n in frozen})


def _shared_by_the_batch(tree: Arguments) -> Iterator[Arguments]:
    sizes = Sizes(tree)
    places = [n for n, x in enumerate(sizes.leaves) if torch.is_tensor(x)]
    for n in places if len(places) == 2 else ():
        if (batch := sizes.leaves[n]).dim() > 2 and batch.is_floating_point():
            one = batch.detach().flatten(0, -3)[0].clone()
            yield sizes.replaced({n: one.requires_grad_(batch.requires_grad)})


def _empty(op: OpInfo, seed: Seed, tree: Arguments) -> Iterator[Arguments]:
    def cut(tensor: torch.Tensor, shape: tuple[int, ...], bound: int | None) -> torch.Tensor:
        return tensor[tuple(map(slice, shape))].clone()

    axes = [axis for axis in seed.growth.axes if not axis.has_integer and not axis.indices]
    is_batched = traits.takes_images(op) or traits.takes_matrices(op)
    for axis in [] if traits.mishandles_empty(op) else axes[: 1 if is_batched else 3]:
        yield Sizes(tree).resized({axis: 0}, cut)


def _of_higher_rank(op: OpInfo, tree: Arguments) -> Iterator[Arguments]:
    """Past four dimensions, kernels fold some together, and `dim` must follow."""
    rank = rank_of(tree)
    if not 0 < rank < 5 or not traits.takes_any_rank(op):
        return

    def stacked(tensor: torch.Tensor) -> torch.Tensor:
        for _ in range(6 - rank):
            tensor = torch.stack([tensor, tensor.flip(-1)])
        return tensor

    def ending_in_ones(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.reshape(*tensor.shape, *[1] * (5 - rank))

    def change(grow: Change, last: int, leaf: Any) -> Any:
        if torch.is_tensor(leaf) and leaf.dim() == rank:
            return grow(leaf.detach()).requires_grad_(leaf.requires_grad)
        is_dim = type(leaf) is int and -rank <= leaf < rank and not traits.is_elementwise(op)
        return leaf % rank - last if is_dim else leaf

    yield mapped(functools.partial(change, stacked, rank), tree)
    yield mapped(functools.partial(change, ending_in_ones, 5), tree)
    yield mapped(functools.partial(change, ending_in_ones, 4), tree)  # Along the next dimension.


def _of_mixed_dtypes(tree: Arguments) -> Iterator[Arguments]:
    sizes = Sizes(with_tensors(torch.Tensor.detach, tree))
    places = [n for n, x in enumerate(sizes.leaves) if torch.is_tensor(x) and x.is_floating_point()]
    if len(places) < 2:
        return
    first, last = (sizes.leaves[n].abs().clamp(1, 3) for n in (places[0], places[-1]))
    for dtypes in itertools.permutations((torch.float32, *_OTHER_DTYPES), 2):
        changes = {places[0]: first.to(dtypes[0]), places[-1]: last.to(dtypes[1])}
        if dtypes[1] == torch.bool and last.numel():  # As a count of right answers is summed.
            changes[places[-1]] = changes[places[-1]].flatten()[0].clone()
        yield sizes.replaced(changes)
