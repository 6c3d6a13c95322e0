"""The steps of `iterate`: running them, and running one again for what it saves.

The steps run with autograd on, so the graph is that of the plain loop, and parameters are its real
inputs. Only the tensors that the graph would save are dropped. When backward asks for one, its step
runs again, from a state that the past gives.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd.graph import saved_tensors_hooks

from torch_mydev._toolkit.autocast import AutocastState
from torch_mydev._toolkit.saving import plain_saving
from torch_mydev.autograd._fingerprint import Fingerprint, Meter
from torch_mydev.autograd._function_inputs import is_alias
from torch_mydev.autograd._outside import Outside
from torch_mydev.autograd._recorder import Recorder, Saved, unpacked
from torch_mydev.autograd._steps import Steps, Tensors
from torch_mydev.autograd._uncompiled import as_written, never_compiled

_BATCHED_BACKWARD = torch._C.DispatchKeySet(torch._C._parse_dispatch_key("VmapMode"))  # type: ignore[arg-type]


def copy_of(state: Tensors) -> Tensors:
    return [tensor.detach().clone() for tensor in state]


def _versions(state: Tensors) -> list[int]:
    return [0 if tensor.is_inference() else tensor._version for tensor in state]


class Past(Protocol):
    drifts: bool  # Whether its states are only close to those of forward.
    is_lossy: bool  # Whether there is no telling how close.

    def passing(self, index: int, state: Tensors) -> None:
        """Sees the state before each step of forward, and after the last."""

    def first_run(self, index: int) -> contextlib.AbstractContextManager[object]:
        """The context of a step in forward."""

    def state_before(self, index: int) -> Tensors:
        """A state to overwrite, with what is outside it set as it was."""

    def check(self) -> None:
        """Raises if it gives wrong states."""


class _Step(NamedTuple):
    """What is known of a step's first run."""

    needs_grad: list[bool]
    saved: list[Fingerprint]
    result: list[Fingerprint]


class Loop:
    def __init__(self, given: Steps, saved: str) -> None:
        self.given, self.saved, self.start = given, saved, given.start
        self.versions = _versions(self.start)
        self.devices = list({t.device for t in self.start if not (t.is_cpu or t.is_meta)})
        self.autocast = [AutocastState(kind) for kind in {"cpu", *(d.type for d in self.devices)}]
        self.steps: list[_Step] = []
        self.outside, self.meter = Outside(self.devices, given.step), Meter()
        self.running: tuple[int, Tensors] = -1, []  # A step may call autograd itself.
        self.replayed: tuple[int, list[Saved]] = -1, []

    def watch(self, call: Callable[[int, Tensors], Tensors], index: int, state: Tensors) -> Tensors:
        with as_written(), self.outside.watching(state):
            return call(index, state)

    def first_state(self) -> Tensors:
        if self.versions != _versions(self.start):
            raise RuntimeError("iterate: x was modified by an inplace operation before backward")
        return self.start

    def _fingerprint(self, saved: torch.Tensor, with_values: bool = True) -> Fingerprint:
        if self.outside.owns(saved):
            return self.meter(saved, with_values and not self.outside.is_scratch(saved))
        if self.outside.is_written(saved):
            return self.meter(saved, with_values=False)
        return self.meter.of_constant(saved)

    def run(self, state: Tensors, n: int, past: Past) -> Tensors:
        def pack(tensor: torch.Tensor) -> tuple[int, int]:
            index, saved = self.running
            saved.append(tensor.detach())
            self.steps[index].saved.append(self._fingerprint(tensor))
            return index, len(saved) - 1

        @never_compiled
        def unpack(place: tuple[int, int]) -> torch.Tensor:
            index, slot = place
            if index == self.running[0]:
                return self.running[1][slot]
            if self.replayed[0] != index:
                self.outside.check()
                self.replayed = -1, []
                with self.as_in_forward():
                    self.replayed = index, self._replay(index, past)
            return unpacked(self.replayed[1][slot], self.saved == "input")

        self.outside.start()
        for index in range(n):
            past.passing(index, state)
            step = _Step([tensor.requires_grad for tensor in state], [], [])
            self.steps.append(step)
            self.running = index, []
            with saved_tensors_hooks(pack, unpack), past.first_run(index):
                state = self.watch(self.given.take, index, state)
            self.running = -1, []
            step.result.extend(map(self.meter, state))
            for fingerprint in step.saved + step.result:
                fingerprint.read()  # So that it holds no memory on the device.
        past.passing(n, state)
        self.outside.finish()
        return state

    @contextlib.contextmanager
    def as_in_forward(self) -> Iterator[None]:
        with (
            # Backward may run under vmap, which forward did not.
            temporarily_clear_interpreter_stack(),
            torch._C._ExcludeDispatchKeyGuard(_BATCHED_BACKWARD),
            torch.no_grad(),
            self.outside.replaying(),
            contextlib.ExitStack() as stack,
        ):
            for autocast in self.autocast:
                stack.enter_context(autocast.restored())
            yield

    def _run_again(
        self, index: int, state: Tensors, saving: contextlib.AbstractContextManager[object]
    ) -> Tensors:
        """Runs a step as forward did, with autograd on. It may overwrite `state`."""
        with torch.enable_grad():
            flagged = zip(state, self.steps[index].needs_grad, strict=True)
            inputs = [_Input.apply(t, _ANCHOR) if flag else t for t, flag in flagged]
            with saving:
                return self.watch(self.given.take, index, inputs)

    def advance(self, index: int, state: Tensors) -> Tensors:
        """The state after a step, to overwrite, though a step may return a view or a parameter."""
        result = self._run_again(index, state, plain_saving())
        is_own = len(set(map(id, result))) == len(result) and all(
            t._base is None and self.outside.owns(t) for t in result
        )
        return [tensor.detach() for tensor in result] if is_own else copy_of(result)

    def _replay(self, index: int, past: Past) -> list[Saved]:
        state, saves, again = past.state_before(index), [], _Step([], [], [])

        def is_overwritten(tensor: torch.Tensor) -> bool:
            return any(is_alias(tensor, t) for t in state) or self.outside.is_written(tensor)

        def on_save(tensor: torch.Tensor, saved: Saved) -> None:
            saves.append(saved)
            again.saved.append(self._fingerprint(tensor, with_values=not past.drifts))

        recorder = Recorder(is_overwritten, self.saved == "input", on_save)
        for result in self._run_again(index, state, recorder.recording()):
            again.result.append(self.meter(result, with_values=not past.is_lossy))
        if difference := self._difference(self.steps[index], again, past.drifts):
            past.check()
            raise RuntimeError(
                f"{self.given.name}: step {index} {difference} when it ran again in backward. It "
                "must depend only on its state, its tensors and torch's generators: make a counter "
                "part of x, draw random numbers with torch, and call eval() or train() only after "
                "backward"
            )
        return saves

    def _difference(self, first: _Step, again: _Step, drifts: bool) -> str | None:
        if len(again.saved) != len(first.saved):
            return f"saved {len(first.saved)} tensors at first, but {len(again.saved)}"
        if any(map(Fingerprint.differs_from, first.saved, again.saved)):
            return "saved other tensors"
        ends = zip(self.steps[0].result, self.steps[-1].result, strict=True)
        scales = [pair if drifts else () for pair in ends]
        if any(map(Fingerprint.differs_from, first.result, again.result, scales)):
            return "gave another result"
        return None


_ANCHOR = torch.empty(0, requires_grad=True, device="cpu")


class _Input(torch.autograd.Function):
    """Makes a tensor need a gradient without making it a leaf, which could not be overwritten."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, None]:
        return None, None
