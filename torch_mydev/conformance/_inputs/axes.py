"""Finds which sizes of a call must change together, by asking the CPU.

Note [Axes]
No table says that the columns of mm's first operand are the rows of its second. So a size is
changed alone, then with its likely partners, until the CPU takes the call. An integer argument is a
size too, as the shape of `ones` or the k of `topk` is.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torch_mydev.conformance._judging.moving import is_dense
from torch_mydev.conformance._judging.trees import leaves, mapped

# Makes a tensor like the given one in another shape. If it holds indices, the last argument is
# the new size of what they index.
Remake = Callable[[torch.Tensor, tuple[int, ...], int | None], torch.Tensor]

_MOST_PARTNERS = 12
_OPTIONS = ("dim", "axis", "stride", "padding", "dilation", "output_padding")


class Place(NamedTuple):
    leaf: int
    dim: int | None  # None for an integer argument.


@dataclass(frozen=True)
class Axis:
    factors: tuple[tuple[Place, int], ...]  # Each place is this many times the axis's size.
    size: int
    indices: tuple[int, ...] = ()  # The leaves whose values count along it.

    @property
    def places(self) -> set[Place]:
        return {place for place, _ in self.factors}

    @property
    def is_window(self) -> bool:
        """Whether one place is a part of another, as a kernel is of an image."""
        factors = [factor for _, factor in self.factors]
        return len(set(factors)) > 1 and (self.has_integer or min(factors) > 1)

    @property
    def has_integer(self) -> bool:
        return any(place.dim is None for place in self.places)

    def size_for(self, length: int) -> int:
        """At which its shortest place has at least that length."""
        return -(-length // min(factor for _, factor in self.factors))


class Sizes:
    """The places in a call's arguments that hold a size."""

    def __init__(self, tree: Any, *, with_integers: bool = True) -> None:
        self._tree, self.leaves = tree, leaves(tree)
        self.at: dict[Place, int] = {}
        for number, leaf in enumerate(self.leaves):
            if isinstance(leaf, torch.Tensor) and is_dense(leaf):
                self.at |= {Place(number, dim): n for dim, n in enumerate(leaf.shape) if n}
        for number, is_option in enumerate(_options_in(tree) if with_integers else []):
            leaf = self.leaves[number]
            if type(leaf) is int and leaf > 0 and not is_option:
                self.at[Place(number, None)] = leaf

    def replaced(self, changes: Mapping[int, Any]) -> Any:
        numbers = itertools.count()
        return mapped(lambda leaf: changes.get(next(numbers), leaf), self._tree)

    def elements(self, sizes: Mapping[Axis, int]) -> int:
        """How many its tensors would have."""
        new = {place: factor * n for axis, n in sizes.items() for place, factor in axis.factors}
        counts: dict[int, int] = {}
        for place, size in (self.at | new).items():
            if place.dim is not None:
                counts[place.leaf] = counts.get(place.leaf, 1) * size
        return sum(counts.values())

    def resized(self, sizes: Mapping[Axis, int], remake: Remake) -> Any:
        new = {place: factor * n for axis, n in sizes.items() for place, factor in axis.factors}
        bounds = {leaf: _bound(axis, leaf, n) for axis, n in sizes.items() for leaf in axis.indices}
        changes: dict[int, Any] = {}
        for number in {place.leaf for place in new} | set(bounds):
            leaf = self.leaves[number]
            if isinstance(leaf, torch.Tensor):
                shape = tuple(new.get(Place(number, dim), n) for dim, n in enumerate(leaf.shape))
                made = remake(leaf, shape, bounds.get(number))
                changes[number] = made.detach().requires_grad_(leaf.requires_grad)
            else:
                changes[number] = new[Place(number, None)]
        return self.replaced(changes)

    def axis_through(self, pivot: Place, works: Callable[[Axis], bool]) -> Axis | None:
        """The fewest places that `works` lets change with this one. See Note [Axes]."""

        def attempt(group: list[Place], in_steps: bool) -> Axis | None:
            size = 1 if in_steps else math.gcd(*(self.at[place] for place in group))
            factors = tuple((place, self.at[place] // size) for place in sorted(group, key=str))
            axes = (Axis(factors, size, indices) for indices in self._index_choices(group))
            return next(filter(works, axes), None)

        groups = list(dict.fromkeys(map(frozenset, self._groups(pivot))))
        # Some sizes must stay multiples of what they are, as glu's must stay even.
        for in_steps in (False, True):
            for group in (sorted(group, key=str) for group in groups):
                is_new = not in_steps or math.gcd(*(self.at[place] for place in group)) > 1
                if is_new and (axis := attempt(group, in_steps)):
                    for place in group if len(group) > 2 else []:
                        fewer = sorted(axis.places - {place}, key=str)
                        axis = (place != pivot and attempt(fewer, in_steps)) or axis
                    return axis
        return None

    def _groups(self, pivot: Place) -> Iterator[list[Place]]:
        size = self.at[pivot]
        dims = [place for place in self.at if place.dim is not None]
        same = [place for place in self.at if self.at[place] == size]
        multiples = [p for p, n in self.at.items() if n % size == 0 or (n > 1 and size % n == 0)]
        yield [pivot]
        if pivot.dim is not None:
            aligned = [place for place in dims if self._from_end(place) == self._from_end(pivot)]
            yield [place for place in aligned if place in same]
            yield [place for place in same if place.dim == pivot.dim]
        yield from ([pivot, other] for other in same[:_MOST_PARTNERS])
        for places in (same, multiples) if size > 1 else (same,):
            yield [pivot, *(place for place in places if place in dims)]
            yield places
        # A kernel or a count may grow only as far as its input does.
        yield from ([pivot, other] for other in dims[:_MOST_PARTNERS] if self.at[other] > size)
        if pivot.dim is not None:
            yield aligned
        if pivot.dim is None and size > 1:
            yield [pivot, *[place for place in dims if place.leaf == dims[0].leaf][-2:]]

    def _from_end(self, place: Place) -> int:
        return int(self.leaves[place.leaf].dim()) - (place.dim or 0)

    def _index_choices(self, group: list[Place]) -> list[tuple[int, ...]]:
        found = [
            number
            for number, leaf in enumerate(self.leaves)
            if isinstance(leaf, torch.Tensor)
            and leaf.dtype in (torch.int64, torch.int32)
            and is_dense(leaf)
            and leaf.numel()
            and any(p.leaf != number and int(leaf.max()) < self.at[p] for p in group)
        ]
        return list(dict.fromkeys([tuple(found), *((number,) for number in found), ()]))


def _options_in(tree: Any) -> list[bool]:
    """Says of each leaf whether it is under a keyword that names no size."""
    if isinstance(tree, dict):
        return [key in _OPTIONS or x for key, value in tree.items() for x in _options_in(value)]
    if type(tree) in (list, tuple):
        return [is_option for branch in tree for is_option in _options_in(branch)]
    return [False] * len(leaves(tree))


def _bound(axis: Axis, leaf: int, size: int) -> int:
    return size * max(factor for place, factor in axis.factors if place.leaf != leaf)
