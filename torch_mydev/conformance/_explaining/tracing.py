"""Writes down the calls to torch that a trial makes on the CPU, as the body of a function."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, resolve_name

from torch_mydev.conformance._explaining import literals
from torch_mydev.conformance._judging.moving import Mover
from torch_mydev.conformance._judging.trees import leaves, tensors_in


@dataclass
class _Step:
    lines: list[str] | None  # None if they can't be written, which matters only if they are needed.
    made: set[str]
    used: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)


class Trace(TorchFunctionMode):
    """A tensor that no traced call made is an input, and is written out when it is first used."""

    def __init__(self) -> None:
        super().__init__()
        self.mover = _Mover(torch.device("cpu"))
        self._names: dict[int, tuple[torch.Tensor, str]] = {}
        self._steps: list[_Step] = []

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = tensors_in((args, kwargs))
        used = set(map(self._name_of, given))
        versions = list(map(_version, given))
        source = None
        with contextlib.suppress(literals.Unwritable):
            source = self._call_source(call, args, kwargs)
        try:
            results = call(*args, **kwargs)
        except Exception:
            self._steps.append(_Step([source] if source else None, {"error"}, used))
            raise
        # Some kernels write without a sign, as batch norm does to its statistics.
        is_changed = versions != list(map(_version, given)) or "_norm" in str(source)
        targets = ", ".join(
            self._add(leaf, "y") if isinstance(leaf, torch.Tensor) else "_"
            for leaf in leaves(results)
        )
        if isinstance(results, tuple | list) and len(results) == 1:
            targets += ","
        lines = [f"{targets} = {source}" if tensors_in(results) else str(source)]
        if not torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given):
            lines = ["with torch.no_grad():", f"    {lines[0]}"]
        made = {self._name_of(tensor) for tensor in tensors_in(results)}
        self._steps.append(
            _Step(lines if source else None, made, used, used if is_changed else set())
        )
        return results

    def source_of(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            return self._name_of(value)
        if isinstance(value, slice):
            return f"slice({', '.join(map(self.source_of, (value.start, value.stop, value.step)))})"
        if isinstance(value, tuple) and not isinstance(value, torch.Size):
            return f"({', '.join(map(self.source_of, value))}{',' * (len(value) == 1)})"
        if isinstance(value, list | torch.Size):
            return f"[{', '.join(map(self.source_of, value))}]"
        return literals.of_value(value)

    def body(self, needed: list[torch.Tensor], *, ends_in_error: bool = False) -> list[str]:
        """The lines that those tensors depend on. Raises Unwritable."""
        live = set(map(self._name_of, needed)) | ({"error"} if ends_in_error else set())
        kept: list[_Step] = []
        for step in reversed(self._steps):
            if live & (step.made | step.written):
                if step.lines is None:
                    raise literals.Unwritable("a call")
                live = (live - {"error"}) | step.used
                kept.append(step)
        return [line for step in reversed(kept) for line in step.lines or []]

    def _name_of(self, tensor: torch.Tensor) -> str:
        if id(tensor) not in self._names:
            name, lines = self._add(tensor, "x"), None
            with contextlib.suppress(literals.Unwritable):
                lines = literals.assignments(
                    name, tensor, is_moved=id(tensor) not in self.mover.kept
                )
            self._steps.append(_Step(lines, {name}))
        return self._names[id(tensor)][1]

    def _add(self, tensor: torch.Tensor, letter: str) -> str:
        if id(tensor) not in self._names:
            self._names[id(tensor)] = (tensor, f"{letter}_{len(self._names)}_")
        return self._names[id(tensor)][1]

    def _call_source(self, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> str:
        name = name_of_function(call)
        if call is torch.autograd.grad:  # It is handed all of its options.
            kwargs = {"grad_outputs": kwargs["grad_outputs"], "allow_unused": True}
        parts = [
            *map(self.source_of, args),
            *(f"{k}={self.source_of(v)}" for k, v in kwargs.items()),
        ]
        if not name.startswith("torch.Tensor."):
            return f"{name}({', '.join(parts)})"
        method = name.removeprefix("torch.Tensor.")
        if method.endswith(".__get__"):
            return f"{parts[0]}.{method.removesuffix('.__get__')}"
        if method.endswith(".__set__"):
            return f"{parts[0]}.{method.removesuffix('.__set__')} = {parts[1]}"
        return f"{parts[0]}.{method}({', '.join(parts[1:])})"


def name_of_function(call: Callable[..., Any]) -> str:
    """Raises Unwritable."""
    if isinstance(call, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return f"torch.ops.{call}"
    name = getattr(call, "__name__", "")
    for home in ("torch", "torch.Tensor", "torch.nn.functional", "torch.autograd"):
        if getattr(eval(home), name, None) is call:
            return f"{home}.{name}"
    if known := resolve_name(call):
        return str(known)
    for home in ("torch._C._nn", "torch._C._VariableFunctions", "torch._C.TensorBase"):
        if getattr(eval(home), name, None) is call:
            return f"{home}.{name}"
    raise literals.Unwritable(name)


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


class _Mover(Mover):
    """What it makes are inputs, so its own calls are not traced."""

    is_traced = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.kept: set[int] = set()

    def __call__(self, tree: Any) -> Any:
        with _untraced():
            return super().__call__(tree)

    def module(self, module: torch.nn.Module) -> torch.nn.Module:
        with _untraced():
            return super().module(module)

    def _kept(self, tensor: torch.Tensor) -> torch.Tensor:
        self.kept.add(id(tensor))
        return tensor


@contextlib.contextmanager
def _untraced() -> Iterator[None]:
    with torch.overrides._pop_mode_temporarily():
        yield
