"""The steps of `iterate`: running them, and running one again for what it saves.

The steps run with autograd on, so the graph is that of the plain loop, and parameters are its real
inputs. Only the tensors that the graph would save are dropped. When backward asks for one, its step
runs again, from a state that the past gives.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch.autograd.graph import saved_tensors_hooks

from torch_mydev._autocast import AutocastState
from torch_mydev.autograd._function_inputs import FunctionInputs, is_alias

Tensors = list[torch.Tensor]


def copy_of(state: Tensors) -> Tensors:
    return [tensor.detach().clone() for tensor in state]


class Past(Protocol):
    def passing(self, index: int, state: Tensors) -> None:
        """Sees the state before each step of forward, and after the last."""

    def state_before(self, index: int) -> Tensors:
        """A state to overwrite, with the generators set as they were."""


class Loop:
    """The steps, and running one again for what it saves."""

    def __init__(self, step: Callable[[Any], Any], x: Any, saved: str) -> None:
        self.step, self.saved, self.kind = step, saved, type(x)
        self.start = list(x) if isinstance(x, tuple) else [x]
        if not self.start or not all(isinstance(item, torch.Tensor) for item in self.start):
            raise TypeError("iterate: x must be a tensor or a tuple of tensors")
        self.versions = [0 if t.is_inference() else t._version for t in self.start]
        self.devices = list({t.device for t in self.start} - {torch.device("cpu")})
        self.autocast = [AutocastState(kind) for kind in {"cpu", *(d.type for d in self.devices)}]
        # For each step: which of its inputs need a gradient, and how many tensors it saves.
        self.steps: list[tuple[list[bool], int]] = []
        self.parameters: dict[torch.Tensor, int] = {}  # Those that were saved, with their versions.
        self.replayed: tuple[int, list[tuple[torch.Tensor, int]]] = -1, []

    def as_given(self, state: Tensors) -> Any:
        if not issubclass(self.kind, tuple):
            return state[0]
        return getattr(self.kind, "_make", self.kind)(state)

    def call(self, name: str, function: Callable[[Any], Any], state: Tensors) -> Tensors:
        result = function(self.as_given(state))
        tensors = list(result) if isinstance(result, tuple) else [result]
        if len(tensors) != len(state) or not all(isinstance(t, torch.Tensor) for t in tensors):
            raise TypeError(f"iterate: {name} must return {len(state)} tensor(s), as x has")
        return tensors

    def first_state(self) -> Tensors:
        if self.versions != [0 if t.is_inference() else t._version for t in self.start]:
            raise RuntimeError("iterate: x was modified by an inplace operation before backward")
        return self.start

    def rng_state(self) -> Tensors:
        on_devices = (torch.get_device_module(d).get_rng_state(d) for d in self.devices)
        return [torch.get_rng_state(), *on_devices]

    def set_rng_state(self, states: Tensors) -> None:
        torch.set_rng_state(states[0])
        for device, state in zip(self.devices, states[1:], strict=True):
            torch.get_device_module(device).set_rng_state(state, device)

    def run(self, state: Tensors, n: int, past: Past) -> Tensors:
        def unpack(place: tuple[int, int]) -> torch.Tensor:
            return self._saved_tensor(past, *place)

        for index in range(n):
            past.passing(index, state)
            flags, count = [tensor.requires_grad for tensor in state], 0

            def pack(tensor: torch.Tensor, index: int = index) -> tuple[int, int]:
                nonlocal count
                base = tensor if tensor._base is None else tensor._base
                if base.is_leaf and base.requires_grad:
                    self.parameters.setdefault(base, base._version)
                count += 1
                return index, count - 1

            with saved_tensors_hooks(pack, unpack):
                state = self.call("step", self.step, state)
            self.steps.append((flags, count))
        past.passing(n, state)
        return state

    def _saved_tensor(self, past: Past, index: int, slot: int) -> torch.Tensor:
        if self.replayed[0] != index:
            if any(tensor._version != version for tensor, version in self.parameters.items()):
                raise RuntimeError(
                    "iterate: a parameter was modified by an inplace operation before backward"
                )
            self.replayed = -1, []
            with self._as_in_forward():
                self.replayed = index, self._replay(index, past.state_before(index))
        tensor, version = self.replayed[1][slot]
        if tensor._version != version:
            raise RuntimeError(
                "iterate: a tensor that step saved for backward was then modified by an inplace "
                "operation. Only the state itself may be overwritten after it is saved."
            )
        return tensor

    @contextlib.contextmanager
    def _as_in_forward(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self.set_rng_state, self.rng_state())
            stack.enter_context(torch.no_grad())
            for autocast in self.autocast:
                stack.enter_context(autocast.restored())
            yield

    def _replay(self, index: int, state: Tensors) -> list[tuple[torch.Tensor, int]]:
        """What the step saves, each with its version. It may overwrite `state`."""
        flags, count = self.steps[index]
        function_inputs = FunctionInputs() if self.saved == "input" else None
        recorder = _Recorder(state, function_inputs)
        with torch.enable_grad():
            inputs = [
                _Input.apply(t, _ANCHOR) if flag else t
                for t, flag in zip(state, flags, strict=True)
            ]
            hooks = saved_tensors_hooks(recorder.pack, lambda slot: recorder.saved[slot][0])
            with hooks, function_inputs or contextlib.nullcontext():
                self.call("step", self.step, inputs)
        if len(recorder.saved) != count:
            raise RuntimeError(
                f"iterate: step {index} saved {count} tensors, but {len(recorder.saved)} when it "
                "ran again; it must depend only on its state, its parameters and torch's generators"
            )
        # The recorded graph refers to the recorder, which must not keep its tensors alive.
        saved, recorder.saved, recorder.state = recorder.saved, [], []
        return saved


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


class _Recorder:
    """Keeps what one step saves, safe from the step's later writes to the state."""

    def __init__(self, state: Tensors, function_inputs: FunctionInputs | None) -> None:
        self.state, self.function_inputs = state, function_inputs
        self.saved: list[tuple[torch.Tensor, int]] = []

    def pack(self, tensor: torch.Tensor) -> int:
        inputs = self.function_inputs
        kept = None if inputs is None else inputs.before_overwrite(tensor, sys._getframe(1))
        if kept is None:
            kept = tensor.detach()
            if any(is_alias(tensor, member) for member in self.state):
                kept = kept.clone()
        self.saved.append((kept, kept._version))
        return len(self.saved) - 1
