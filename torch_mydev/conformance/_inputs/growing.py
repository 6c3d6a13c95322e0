"""A call at larger sizes, as far as a budget of work allows."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torch_mydev.conformance._inputs.axes import Axis, Place, Remake, Sizes
from torch_mydev.conformance._judging.trees import tensors_in

Lengths = tuple[tuple[Axis, int], ...]

_PRIMES = (7, 11, 23, 53, 101, 211, 503)  # No size divides them, so they pass no check by luck.
_SIDES = (5, 9, 17, 33, 65, 129, 257, 513, 1025, 4097)
_MOST_AXES = 7
_ROOMY = 1 << 14  # Up to this many elements, the other axes keep their sizes.
_NARROW = 1 << 16  # And up to this many, a size of 2.
_WORK_PER_OP, _WORK_PER_RESULT = 100, 5000
_MOST_PROBED = 1 << 21  # Elements.


class Growth:
    """`call` runs a tree on the CPU, and raises if it is no valid input."""

    def __init__(
        self, tree: Any, call: Callable[[Any], Any], remake: Remake, *, with_integers: bool
    ) -> None:
        self.tree = tree
        self._sizes = Sizes(tree, with_integers=with_integers)
        self._call, self._remake = call, remake
        self._slim = functools.cache(self._find_slim)
        self._work_along = functools.cache(self._measure_along)
        self._work_together = functools.cache(self._measure_together)

    @functools.cached_property
    def axes(self) -> list[Axis]:
        found: list[Axis] = []
        before = self._elements({})
        for pivot in self._sizes.at if before is not None else ():
            if len(found) < _MOST_AXES and not any(pivot in axis.places for axis in found):
                probe = functools.cache(lambda axis: self._elements({axis: self._probe(axis)}))
                axis = self._sizes.axis_through(pivot, lambda axis: probe(axis) is not None)  # noqa: B023
                # An integer that changes no tensor's size is an option, as a stride is.
                if axis and (probe(axis) or 0) > (before or 0):
                    found.append(axis)
        return found

    def along(self, lengths: Mapping[Axis, int]) -> Any:
        """The other axes make room if they must."""
        sizes = {axis: axis.size_for(length) for axis, length in lengths.items()}
        first = next(iter(sizes))
        is_roomy = self._sizes.elements(sizes) <= _ROOMY and not self.is_square(first)
        is_roomy &= not first.has_integer or max(lengths.values()) < 300
        if is_roomy:
            return self._resized(sizes)
        # Over one key or one class, most ops have nothing to get wrong.
        narrow = self._slim(first, 2) | sizes
        is_small = self._sizes.elements(narrow) <= _NARROW and not first.has_integer
        return self._resized(narrow if is_small else self._slim(first, 1) | sizes)

    def alone(self, lengths: Mapping[Axis, int]) -> Any:
        """With a size of 1 on all the other axes that allow it."""
        first = next(iter(lengths))
        sizes = {axis: axis.size_for(length) for axis, length in lengths.items()}
        return self._resized(self._slim(first, 0) | sizes)

    def fits(self, axis: Axis, length: int, budget: int, beside: Lengths = ()) -> bool:
        return self._work_along(axis, beside)(axis.size_for(length)) <= budget

    @functools.cached_property
    def kernels(self) -> int:
        """How many ops that are no views the call is made of."""
        counter = _Counter()
        with contextlib.suppress(Exception), counter:
            self._call(self.tree)
        return counter.kernels

    def thinnest(self, axes: Iterable[Axis]) -> Any:
        """With a size of 1 on as many of these as the op allows."""
        sizes: dict[Axis, int] = {}
        for axis in axes:
            if self._elements({**sizes, axis: 1}) is not None:
                sizes[axis] = 1
        return self._resized(sizes)

    def is_square(self, axis: Axis) -> bool:
        return len({place.leaf for place in axis.places}) < len(axis.places)

    def side_for(self, budget: int, longest: int) -> int | None:
        """The longest that all axes can be at once."""
        side, last = None, self._work({})
        for length in _SIDES if self.axes and last else ():
            work = self._work_together(length) if length <= longest else None
            if work is None or work > budget:
                break
            side = length
            if work * work / (last or 1) > budget * (4 if length < 17 else 1):
                break
            last = work
        return side

    def together(self, length: int, *, ragged: bool = True, but: Lengths = ()) -> Any:
        """If ragged, no two axes are equal, so that a kernel that mixes them up shows it."""
        return self._resized(self._sizes_together(length, ragged) | dict(but))

    def _sizes_together(self, length: int, ragged: bool = True) -> dict[Axis, int]:
        sizes: dict[Axis, int] = {}
        for axis in self.axes:
            if not axis.is_window and not any(axis.places & other.places for other in sizes):
                step = 2 * (len(self.axes) - len(sizes) - 1) if length > 9 else 0
                sizes[axis] = max(axis.size, axis.size_for(length + step if ragged else length - 1))
        return sizes

    def _measure_together(self, length: int) -> int | None:
        return self._work(self._sizes_together(length))

    def _find_slim(self, axis: Axis, wide: int) -> dict[Axis, int]:
        """The other axes at their least. Kernels drop dimensions of size 1, so none, one or (with
        a `wide` of 2) all keep a size of 2."""
        kept: dict[Axis, int] = {}
        others = [a for a in reversed(self.axes) if a.size > 1 and not a.places & axis.places]
        others = [other for other in others if not other.indices or other.size > 10]
        # A number among the arguments may be the dimension that the op works along.
        rank = sum(place.leaf == 0 and place.dim is not None for place in self._sizes.at)
        numbers = [n for n in self._sizes.leaves if type(n) is int and -rank <= n < rank]
        others.sort(key=lambda other: not other.places & {Place(0, n % rank) for n in numbers})
        for other in others:
            if not any(other.places & taken.places for taken in kept):
                is_dim = any(place.dim is not None for place in other.places)
                is_wide = is_dim and (wide == 2 or (wide == 1 and 2 not in kept.values()))
                for size in (2, 3) if is_wide else (1, 2, 3):
                    trial = {**kept, other: size, axis: self._probe(axis)}
                    if size <= other.size and self._elements(trial) is not None:
                        kept[other] = size
                        break
        return kept

    def _measure_along(self, axis: Axis, beside: Lengths) -> Callable[[int], float]:
        """The parabola through three measurements."""
        first = self._probe(axis)
        sizes = (first, 2 * first + 1, 3 * first + 4)
        others = self._slim(axis, 1) | {other: other.size_for(length) for other, length in beside}
        works = [self._work({**others, axis: size}) for size in sizes]
        if None in works:
            return lambda size: math.inf
        (a, b, c), (wa, wb, wc) = sizes, [work or 0 for work in works]
        slope = (wc - wb) / (c - b)
        bend = (slope - (wb - wa) / (b - a)) / (c - a)
        # Rounded sizes bend a line a little. A square has a term of at least n * n / 2.
        return lambda n: wc + slope * (n - c) + (bend * (n - b) * (n - c) if bend > 0.2 else 0)

    def _probe(self, axis: Axis) -> int:
        # An integer may be bound by any other size, as the k of topk is.
        places = self._sizes.at if axis.has_integer else axis.places
        least = axis.size_for(min(100, max(self._sizes.at[place] for place in places)) + 1)
        least = max(least, axis.size + 1)
        return next((prime for prime in _PRIMES if prime >= least), least)

    def _resized(self, sizes: Mapping[Axis, int]) -> Any:
        return self._sizes.resized(sizes, self._remake)

    def _elements(self, sizes: Mapping[Axis, int]) -> int | None:
        """In its arguments and results. None if the CPU refuses it."""
        if self._sizes.elements(sizes) > _MOST_PROBED:
            return None
        try:
            results = self._call(self._resized(sizes))
        except Exception:
            return None
        return self._sizes.elements(sizes) + sum(t.numel() for t in tensors_in(results))

    def _work(self, sizes: Mapping[Axis, int]) -> int | None:
        if self._sizes.elements(sizes) > _MOST_PROBED:
            return None
        tree, counter = self._resized(sizes), _Counter()
        try:
            with counter:
                results = self._call(tree)
        except Exception:
            return None
        compared = sum(_WORK_PER_RESULT + t.numel() for t in tensors_in(results))
        return self._sizes.elements(sizes) + counter.work + compared


class _Counter(TorchDispatchMode):
    """Counts the elements that ops make. Unlike time, that is the same on every machine."""

    def __init__(self) -> None:
        super().__init__()
        self.work: int = 0
        self.kernels: int = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = op(*args, **kwargs or {})
        is_new = isinstance(results, torch.Tensor) and not op.is_view
        self.kernels += not op.is_view and op is not torch.ops.aten._to_copy.default
        self.work += _WORK_PER_OP + (results.numel() if is_new else 0)
        return results
