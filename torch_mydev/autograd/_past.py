"""The two ways in which `iterate` gets earlier states back."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from torch_mydev.autograd._binomial import next_checkpoint
from torch_mydev.autograd._draws import Draw, Draws
from torch_mydev.autograd._loop import Loop, copy_of
from torch_mydev.autograd._outside import Snapshot
from torch_mydev.autograd._save_policy import policy_for_states
from torch_mydev.autograd._steps import Tensors
from torch_mydev.autograd._uncompiled import never_compiled


class Checkpoints:
    """Gives earlier states by stepping on from stored ones. `x` is the first, and costs nothing."""

    def __init__(self, loop: Loop, n: int, capacity: int) -> None:
        self.loop, self.n, self.capacity = loop, n, capacity
        self.store, self.is_lossy = policy_for_states()
        self.drifts = self.is_lossy
        self.stored: list[tuple[int, list[Callable[[], torch.Tensor]] | None, Snapshot]] = [
            (0, None, loop.outside.snapshot())
        ]

    def _due(self, end: int) -> int | None:
        """Where the next checkpoint goes, for reversing the steps before `end`."""
        last, free = self.stored[-1][0], self.capacity - len(self.stored)
        return last + next_checkpoint(end - last, free + 1) if free > 0 and end - last > 1 else None

    def passing(self, index: int, state: Tensors, end: int | None = None) -> None:
        # The last step is reversed first, so forward keeps its state too, beyond the capacity.
        is_last = end is None and 0 < index == self.n - 1
        if is_last or index == self._due(self.n if end is None else end):
            stored = list(map(self.store, copy_of(state)))
            self.stored.append((index, stored, self.loop.outside.snapshot()))

    def first_run(self, index: int) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def state_before(self, index: int) -> Tensors:
        while self.stored[-1][0] > index:
            self.stored.pop()
        position, stored, snapshot = self.stored[-1]
        state = copy_of([unpack() for unpack in stored] if stored else self.loop.first_state())
        self.loop.outside.restore(snapshot)
        if position == index and stored is not None:
            self.stored.pop()
        while position < index:
            state = self.loop.advance(position, state)
            position += 1
            if position < index:
                self.passing(position, state, index + 1)
        return state

    def check(self) -> None:
        """Stored states are exact."""


class Inversion:
    """Gives earlier states by undoing steps from the last."""

    drifts, is_lossy = True, False

    def __init__(self, loop: Loop, n: int) -> None:
        self.loop, self.n = loop, n
        self.draws: dict[int, list[Draw]] = {}  # Of the steps that draw more than once.
        self.snapshots: list[Snapshot] = []
        self.last: Tensors = []
        self.checked_task = -1
        self.current: tuple[int, Tensors] = -1, []

    def passing(self, index: int, state: Tensors) -> None:
        if index == self.n:
            self.last = copy_of(state)
            return
        # Steps that change nothing outside their state share one record.
        now, before = self.loop.outside.snapshot(), self.snapshots[-1:]
        self.snapshots.append(before[0] if before and now.is_same_as(before[0]) else now)

    @contextlib.contextmanager
    def first_run(self, index: int) -> Iterator[None]:
        """Watching is slow, so it stops if the first steps have no draws to tell apart."""
        is_watched = index < 2 or bool(self.draws)
        with Draws(self.loop.meter) if is_watched else contextlib.nullcontext() as mode:
            yield
        if mode is not None and len(mode.draws) > 1:
            self.draws[index] = mode.draws

    def _undo_to(self, index: int) -> Tensors:
        position, state = self.current if self.current[0] >= index else (self.n, copy_of(self.last))
        self.current = -1, []
        while position > index:
            position -= 1
            self.loop.outside.restore(self.snapshots[position])
            draws = self.draws.get(position)
            with Draws(self.loop.meter, draws) if draws else contextlib.nullcontext():
                state = self.loop.watch(self.loop.given.undo, position, state)
        self.current = position, state
        return state

    def state_before(self, index: int) -> Tensors:
        state = copy_of(self._undo_to(index))
        # Backward may not ask for the earliest states, so the check waits for its end.
        task = torch._C._current_graph_task_id()
        if task not in (-1, self.checked_task):
            self.checked_task = task
            torch.autograd.Variable._execution_engine.queue_callback(self._undo_all_and_check)
        self.loop.outside.restore(self.snapshots[index])
        return state

    @never_compiled
    def _undo_all_and_check(self) -> None:
        with self.loop.as_in_forward():
            self.check()

    def check(self) -> None:
        state = self._undo_to(0)
        for found, x, last in zip(state, self.loop.first_state(), self.last, strict=True):
            if not (x.is_floating_point() or x.is_complex()):
                error, allowed = float((found != x).sum()), 0.0
            else:
                # Against x, or if that is 0, as a velocity may be, against the last state.
                size = _norm(x) or _norm(last)
                error = _norm(found - x)
                allowed = torch.finfo(x.dtype).eps ** (1 / 3) * size
            if not error <= allowed:
                raise RuntimeError(
                    f"{self.loop.given.name}: inverse did not get back to x: it is off by "
                    f"{error:.3g}, where {allowed:.3g} is allowed, so the gradients are wrong. It "
                    "must undo step, and do so stably; otherwise use checkpoints."
                )


def _norm(x: torch.Tensor) -> float:
    """In float32 at least, since a float16 norm overflows at 65504."""
    return float(torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float32)))
