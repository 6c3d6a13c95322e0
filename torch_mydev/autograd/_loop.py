"""The steps of `iterate`: running them, and running one again for what it saves.

The steps run with autograd on, so the graph is that of the plain loop, and parameters are its real
inputs. Only the tensors that the graph would save are dropped. When backward asks for one, its step
runs again, from a state that the past gives.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch.autograd.graph import saved_tensors_hooks

from torch_mydev._autocast import AutocastState
from torch_mydev._saving import plain_saving
from torch_mydev.autograd._function_inputs import FunctionInputs, is_alias
from torch_mydev.autograd._outside import Outside

Tensors = list[torch.Tensor]


def copy_of(state: Tensors) -> Tensors:
    return [tensor.detach().clone() for tensor in state]


def _versions(state: Tensors) -> list[int]:
    return [0 if tensor.is_inference() else tensor._version for tensor in state]


class Past(Protocol):
    def passing(self, index: int, state: Tensors) -> None:
        """Sees the state before each step of forward, and after the last."""

    def state_before(self, index: int) -> Tensors:
        """A state to overwrite, with the generators set as they were."""


class Loop:
    def __init__(self, step: Callable[[Any], Any], x: Any, saved: str) -> None:
        self.step, self.saved, self.kind = step, saved, type(x)
        self.start = list(x) if isinstance(x, tuple) else [x]
        if not self.start or not all(isinstance(item, torch.Tensor) for item in self.start):
            raise TypeError("iterate: x must be a tensor or a tuple of tensors")
        self.versions = _versions(self.start)
        self.devices = list({t.device for t in self.start} - {torch.device("cpu")})
        self.autocast = [AutocastState(kind) for kind in {"cpu", *(d.type for d in self.devices)}]
        # For each step: which of its inputs need a gradient, and how many tensors it saves.
        self.steps: list[tuple[list[bool], int]] = []
        self.outside = Outside([])
        self.running: tuple[int, Tensors] = -1, []  # A step may call autograd itself.
        self.replayed: tuple[int, list[_Saved]] = -1, []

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
        if self.versions != _versions(self.start):
            raise RuntimeError("iterate: x was modified by an inplace operation before backward")
        return self.start

    def rng_state(self) -> Tensors:
        on_devices = (torch.get_device_module(d).get_rng_state(d) for d in self.devices)
        own = (generator.get_state() for generator in self.outside.generators)
        return [torch.get_rng_state(), *on_devices, *own]

    def set_rng_state(self, states: Tensors) -> None:
        remaining = iter(states)
        torch.set_rng_state(next(remaining))
        for device in self.devices:
            torch.get_device_module(device).set_rng_state(next(remaining), device)
        # Generators that no step had used by then are as they were found.
        for generator, first in self.outside.generators.items():
            generator.set_state(next(remaining, first))

    def run(self, state: Tensors, n: int, past: Past) -> Tensors:
        def pack(tensor: torch.Tensor) -> tuple[int, int]:
            index, saved = self.running
            saved.append(tensor.detach())
            return index, len(saved) - 1

        def unpack(place: tuple[int, int]) -> torch.Tensor:
            index, slot = place
            if index == self.running[0]:
                return self.running[1][slot]
            return self._saved_tensor(past, index, slot)

        self.outside = Outside(state)
        for index in range(n):
            past.passing(index, state)
            flags = [tensor.requires_grad for tensor in state]
            self.running = index, []
            with saved_tensors_hooks(pack, unpack), self.outside:
                state = self.call("step", self.step, state)
            self.steps.append((flags, len(self.running[1])))
            self.running = -1, []
        past.passing(n, state)
        self.outside.finish()
        return state

    def _saved_tensor(self, past: Past, index: int, slot: int) -> torch.Tensor:
        if self.replayed[0] != index:
            self.outside.check()
            self.replayed = -1, []
            with self.as_in_forward():
                self.replayed = index, self._replay(index, past.state_before(index))
        tensor, version, is_old_value = self.replayed[1][slot]
        if tensor._version != version:
            raise RuntimeError(
                "iterate: a tensor that step saved for backward was then modified by an inplace "
                "operation. Only the state itself may be overwritten after it is saved."
            )
        if is_old_value and torch.is_grad_enabled():
            # Autograd would take the old value for the Function's output.
            raise RuntimeError("iterate: saved='input' has no second derivative (create_graph)")
        return tensor

    @contextlib.contextmanager
    def as_in_forward(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self.set_rng_state, self.rng_state())
            stack.enter_context(torch.no_grad())
            for autocast in self.autocast:
                stack.enter_context(autocast.restored())
            yield

    def _run_again(self, index: int, state: Tensors, *contexts: Any) -> Tensors:
        """Runs a step as forward did, with autograd on. It may overwrite `state`."""
        with torch.enable_grad(), contextlib.ExitStack() as stack:
            flagged = zip(state, self.steps[index][0], strict=True)
            inputs = [_Input.apply(t, _ANCHOR) if flag else t for t, flag in flagged]
            for context in contexts:
                stack.enter_context(context)
            return self.call("step", self.step, inputs)

    def advance(self, index: int, state: Tensors) -> Tensors:
        """The state after a step, to overwrite, though a step may return a view or a parameter."""
        result = self._run_again(index, state, plain_saving())
        is_own = len(set(map(id, result))) == len(result) and not any(
            t._base is not None or (t.is_leaf and t.requires_grad) for t in result
        )
        return [tensor.detach() for tensor in result] if is_own else copy_of(result)

    def _replay(self, index: int, state: Tensors) -> list["_Saved"]:
        recorder = _Recorder(state, watches_functions=self.saved == "input")
        hooks = saved_tensors_hooks(recorder.pack, lambda slot: recorder.saved[slot].tensor)
        self._run_again(index, state, hooks, recorder.function_inputs or contextlib.nullcontext())
        count = self.steps[index][1]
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


class _Saved(NamedTuple):
    tensor: torch.Tensor
    version: int
    is_old_value: bool


class _Recorder:
    """Keeps what one step saves, safe from the step's later writes to the state."""

    def __init__(self, state: Tensors, watches_functions: bool) -> None:
        self.state = state
        self.function_inputs = FunctionInputs(_Recorder.pack) if watches_functions else None
        self.saved: list[_Saved] = []

    def pack(self, tensor: torch.Tensor) -> int:
        old = self.function_inputs.before_overwrite(tensor) if self.function_inputs else None
        kept = tensor.detach() if old is None else old
        if old is None and any(is_alias(tensor, member) for member in self.state):
            kept = kept.clone()
        self.saved.append(_Saved(kept, kept._version, old is not None))
        return len(self.saved) - 1
