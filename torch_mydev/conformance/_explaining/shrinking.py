"""The smallest shapes and the simplest values with which a sample still fails in the same way."""

import contextlib
import dataclasses
import functools
import time
import warnings
from typing import Any

import torch

from torch_mydev.conformance._explaining import literals
from torch_mydev.conformance._inputs.axes import Axis, Place, Sizes
from torch_mydev.conformance._judging.moving import is_dense
from torch_mydev.conformance._judging.run import Run, Subject, verdict_of

_SECONDS = {True: 1.5, False: 6}  # For one failure, by whether the run is quick.
_MOST_ROUNDS = 3


def shrink(run: Run, error: Exception) -> Exception:
    """Returns the smaller sample's error, and leaves the run at that sample."""
    # A missing kernel is missing for every sample, and a young backend has thousands.
    if run.subject is None or verdict_of(error) == "unsupported" or run.is_random:
        return error
    shrinker = _Shrinker(run, run.subject, error)
    with warnings.catch_warnings(), contextlib.suppress(TimeoutError):
        warnings.simplefilter("ignore")
        shrinker.simplify_check()
        for _ in range(_MOST_ROUNDS):
            before = shrinker.tree
            shrinker.shorten_axes()
            shrinker.simplify_values()
            if shrinker.tree is before:
                break
    run.check, run.trial, run.outcome = shrinker.place
    run.description = run.subject.describe(shrinker.tree)
    return shrinker.error


class _Shrinker:
    def __init__(self, run: Run, subject: Subject, error: Exception) -> None:
        self.tree, self.error = subject.tree, error
        self.place = (run.check, run.trial, run.outcome)
        self._run, self._subject = run, subject
        self._deadline = time.monotonic() + _SECONDS[run.quick]

    def simplify_check(self) -> None:
        subject = self._subject
        if subject.plainer_check is not None:
            self._subject = dataclasses.replace(subject, check=subject.plainer_check)
            if not self._fails(self.tree):
                self._subject = subject

    def shorten_axes(self) -> None:
        """The longest first, since that makes the other attempts cheap."""
        places = Sizes(self.tree).at
        done: set[Place] = set()
        for pivot in sorted(places, key=lambda place: (place.dim is None, -places[place])):
            sizes = Sizes(self.tree)
            # A small integer is more likely an option, whose change would be another test.
            if pivot not in done and sizes.at.get(pivot, 0) > (1 if pivot.dim is not None else 8):
                axis = sizes.axis_through(pivot, functools.partial(self._can_shorten, sizes))
                if axis is not None:
                    done |= axis.places
                    self._shorten(sizes, axis)

    def simplify_values(self) -> None:
        for number, leaf in enumerate(Sizes(self.tree).leaves):
            has_values = isinstance(leaf, torch.Tensor) and is_dense(leaf) and leaf.numel()
            if has_values and self._subject.is_free(leaf) and not literals.is_constant(leaf):
                self._simplify(number, leaf.detach())

    def _can_shorten(self, sizes: Sizes, axis: Axis) -> bool:
        self._mind_the_time()
        if axis.size == 1:
            return False
        try:
            self._subject.call(_cut(sizes, axis, 0, axis.size - 1))
        except Exception:
            return False
        return True

    def _shorten(self, sizes: Sizes, axis: Axis) -> None:
        """A fault is in some of the values, or starts at a size, or both."""
        start, size = 0, axis.size

        def fails(start: int, size: int) -> bool:
            return self._fails(_cut(sizes, axis, start, size))

        while size > 1:
            half = (size + 1) // 2
            found = next((at for at in (start, start + size - half) if fails(at, half)), None)
            if found is None:
                break
            start, size = found, half
        for keeps_end in (True, False) if size > 2 else ():
            end, passing = start + size, (size + 1) // 2
            # A grown size is often the very first that fails, which spares the search.
            likely = [size - 1]
            while size - passing > 1:
                middle = likely.pop() if likely else (passing + size) // 2
                if fails(end - middle if keeps_end else start, middle):
                    start, size = end - middle if keeps_end else start, middle
                else:
                    passing = middle

    def _simplify(self, number: int, tensor: torch.Tensor) -> None:
        def fails(values: torch.Tensor) -> bool:
            sizes = Sizes(self.tree)
            made = _laid_out_as(tensor, values).requires_grad_(sizes.leaves[number].requires_grad)
            return self._fails(sizes.replaced({number: made}))

        for _, values in literals.simple_values(tensor):
            if torch.equal(values, tensor) or fails(values):
                return
        # Most elements may not matter: they become ones, half of those that are left at a time.
        flat, spans = tensor.flatten().clone(), [(0, tensor.numel())]
        for _ in range(48):
            if not spans:
                break
            start, end = spans.pop()
            plainer = flat.clone()
            plainer[start:end] = 1
            if end - start < len(flat) and fails(plainer.view(tensor.shape)):
                flat = plainer
            elif end - start > 1:
                spans += [(start, (start + end) // 2), ((start + end) // 2, end)]
        if flat.is_floating_point() and not torch.equal(flat.round(), flat):
            fails(flat.round().view(tensor.shape))

    def _fails(self, tree: Any) -> bool:
        """If so, it becomes the sample."""
        self._mind_the_time()
        try:
            self._subject.call(tree)
        except Exception:
            return False
        run = self._run
        try:
            self._subject.check(tree)
        except Exception as error:
            is_same = type(error) is type(self.error) and verdict_of(error) == verdict_of(
                self.error
            )
            if is_same and (run.check, run.outcome) == (self.place[0], self.place[2]):
                self.tree, self.error, self.place = tree, error, (run.check, run.trial, run.outcome)
                return True
        return False

    def _mind_the_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise TimeoutError


def _cut(sizes: Sizes, axis: Axis, start: int, size: int) -> Any:
    def remake(tensor: torch.Tensor, shape: tuple[int, ...], bound: int | None) -> torch.Tensor:
        values = tensor.detach()
        for dim, (old, new) in enumerate(zip(tensor.shape, shape, strict=True)):
            values = values.narrow(dim, start * old // axis.size if new != old else 0, new)
        return _laid_out_as(tensor, values if bound is None else (values - start) % bound)

    return sizes.resized({axis: size}, remake)


def _laid_out_as(like: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    order = sorted(range(like.dim()), key=lambda dim: -like.stride()[dim])
    return torch.empty_permuted(values.shape, order, dtype=like.dtype).copy_(values)
