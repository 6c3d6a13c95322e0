"""What the steps of `iterate` change outside their state by assignment, which no op shows."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter
from torch.overrides import TorchFunctionMode

from torch_mydev.autograd._process_wide import ProcessWide
from torch_mydev.autograd._variables import Variables

# A module with the name of a buffer or parameter, or a tensor with "data" or "grad".
Place = tuple[Module | Tensor, str]
Values = dict[Place, Tensor | None]
_LAZY = UninitializedBuffer, UninitializedParameter


class Assignments(TorchFunctionMode):
    def __init__(self, is_own: Callable[[Tensor], bool], step: object) -> None:
        super().__init__()
        self._is_own = is_own
        self._first: Values = {}  # As they were before a step first assigned to them.
        self._to_undo: Values | None = None
        self.variables = Variables(step)
        self._modules = self.variables.modules
        self.finds_modules = True

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        _this_thread.watchers.append(self)
        try:
            with _BUFFER_HOOK, _PARAMETER_HOOK, self.variables.collecting_nothing(), self:
                yield
        finally:
            _this_thread.watchers.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _SET_DATA and not self._is_own(args[0]):
            self.note((args[0], "data"), args[1])
        elif func == _SET_GRAD and not self._is_own(args[0]):
            self.note((args[0], "grad"), None)
        frame: FrameType | None = sys._getframe(1) if self.finds_modules else None
        while frame is not None:
            if frame.f_code is Module._call_impl.__code__:
                module = frame.f_locals["self"]
                self._modules[id(module)] = module
            frame = frame.f_back
        return func(*args, **(kwargs or {}))

    def note(self, place: Place, new: object) -> None:
        """Called before the assignment."""
        old = _get(place)
        if any(isinstance(one, _LAZY) for one in (place[0], old)):
            return
        if self._to_undo is not None:
            self._to_undo.setdefault(place, old)
        # What appears or grows may be a cache whose size its module remembers, so a replay
        # finds it as it is now.
        elif old is not None and isinstance(new, Tensor) and old.shape == new.shape:
            self._first.setdefault(place, old)

    def values(self) -> Values:
        return {place: _get(place) for place in self._first}

    def restore(self, values: Values) -> None:
        _assign(self._first | values)

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """Undoes assignments at its end, also to the modules' plain attributes and counters."""
        before = [(vars(module), dict(vars(module))) for module in self._modules.values()]
        variables, self._to_undo = self.variables.values(), {}
        try:
            yield
        finally:
            values, self._to_undo = self._to_undo, None
            _assign(values)
            self.variables.restore(variables)
            for attributes, old in before:
                attributes.update(old)


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.watchers: list[Assignments] = []


def _on_registration(module: Module, name: str, new: Tensor | None) -> None:
    if name in _tensors_of(module, name):
        for watcher in _this_thread.watchers:
            watcher.note((module, name), new)


_this_thread = _ThisThread()
_BUFFER_HOOK = ProcessWide(lambda: register_module_buffer_registration_hook(_on_registration))
_PARAMETER_HOOK = ProcessWide(lambda: register_module_parameter_registration_hook(_on_registration))
_SET_DATA, _SET_GRAD = Tensor.data.__set__, Tensor.grad.__set__  # type: ignore[attr-defined,union-attr]


def _tensors_of(module: Module, name: str) -> dict[str, Any]:
    return module._parameters if name in module._parameters else module._buffers


def _get(place: Place) -> Tensor | None:
    owner, name = place
    value: Tensor | None = (
        _tensors_of(owner, name)[name] if isinstance(owner, Module) else getattr(owner, name)
    )
    return value


def _assign(values: Values) -> None:
    for (owner, name), value in values.items():
        if isinstance(owner, Module):
            _tensors_of(owner, name)[name] = value
        else:
            setattr(owner, name, value)
