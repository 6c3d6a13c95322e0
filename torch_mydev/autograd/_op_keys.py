"""The keys of `save_policy`, and which of them applies where a tensor is being saved."""

import difflib
import fnmatch
import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Generic, NamedTuple, TypeVar

import torch
from torch.nn import Module

Value = TypeVar("Value")
_SAME_OP = {"aten::_safe_softmax": "aten::softmax", "aten::_softmax": "aten::softmax"}
_CALL = Module._call_impl.__code__


class Call(NamedTuple):
    module: Module
    root: Module  # The outermost one that is being called, under which it has its name.


@dataclass(frozen=True)
class _Pattern:
    text: str

    def matches(self, name: str) -> bool:
        """All of the name, or what follows a dot, so that a wrapper changes nothing."""
        return bool(name) and any(
            fnmatch.fnmatchcase(name, start + self.text) for start in ("", "*.")
        )


@functools.cache
def _aten_names() -> frozenset[str]:
    names = (name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names())
    return frozenset(name.removeprefix("aten::") for name in names if name.startswith("aten::"))


def _target(key: object) -> tuple[object, str]:
    """What to look for (an op's full name, a Function's, or a function's code), and its label."""
    if isinstance(key, type) and issubclass(key, Module):
        return key, key.__name__
    if isinstance(key, Module):
        return id(key), type(key).__name__
    if isinstance(key, type) and issubclass(key, torch.autograd.Function):
        return key.__name__, key.__name__  # torch records a Function's call as an op of this name.
    if isinstance(key, torch._ops.OpOverload):
        key = key.overloadpacket
    if isinstance(key, torch._ops.OpOverloadPacket):
        key = key._qualified_op_name
    if isinstance(key, str):
        return _named(key)
    name, module = getattr(key, "__name__", ""), getattr(key, "__module__", None) or "torch"
    if not inspect.isroutine(key):
        raise TypeError(
            f"save_policy: a key must be an op's name, a function, a Function, a module, its "
            f"class or a pattern for its name, not {key!r}"
        )
    if module.partition(".")[0] == "torch" and name in _aten_names():
        return _named(name)
    if code := getattr(inspect.unwrap(key), "__code__", None):
        return code, name
    raise ValueError(f"save_policy: {name} is not an op of torch")


def _named(key: str) -> tuple[object, str]:
    if any(mark in key for mark in "*?["):
        return _Pattern(key.strip()), key.strip()
    space, _, name = key.strip().replace("aten.", "aten::").rpartition("::")
    name = name.partition(".")[0]
    if space not in ("", "aten") and hasattr(getattr(torch.ops, space), name):
        return f"{space}::{name}", f"{space}::{name}"
    if space in ("", "aten"):
        for spelling in (name, name.lower()):
            if spelling in _aten_names():
                return f"aten::{spelling}", spelling
        function = getattr(torch.nn.functional, name, None)
        if inspect.isfunction(function):
            return function.__code__, name
    if "." in key and not space:
        return _Pattern(key.strip()), key.strip()
    close = difflib.get_close_matches(name.lower(), _aten_names() | set(dir(torch.nn.functional)))
    hint = f"; did you mean {' or '.join(map(repr, close))}?" if close else ""
    hint += "" if space else f" For modules of that name, write '*{name}'."
    raise ValueError(f"save_policy: there is no op named {key!r}{hint}")


class OpKeys(Generic[Value]):
    def __init__(self, values: Mapping[object, Value]) -> None:
        self.by_target: dict[object, tuple[str, Value]] = {}
        self.unmatched: set[str] = set()  # The patterns that no module's name has met.
        self._kept = list(values)  # A module is known by its id.
        self._names: dict[int, tuple[Module, dict[int, str]]] = {}
        for key, value in values.items():
            target, label = _target(key)
            if target in self.by_target:
                raise ValueError(f"save_policy: two keys mean {label}")
            if isinstance(target, _Pattern):
                self.unmatched.add(label)
            elif (
                isinstance(key, Module)
                and sum(type(other) is type(key) or other is type(key) for other in values) > 1
            ):
                label += f" {self._kept.index(key)}"
            self.by_target[target] = label, value
            # A Python function may call other ops than the one of its name, as torch.norm does.
            # Those that a wrapper made all share one code object.
            if (
                inspect.isfunction(key)
                and "<locals>" not in key.__qualname__
                and not hasattr(key, "__wrapped__")
            ):
                self.by_target.setdefault(key.__code__, (label, value))

    def find(self, target: object) -> tuple[str, Value] | None:
        if isinstance(target, Call):
            return self._find_module(target)
        found = self.by_target.get(target)
        # A key covers its op's in-place form.
        if found is None and isinstance(target, str) and "::" in target:
            return self.by_target.get(_SAME_OP.get(target) or target.removesuffix("_"))
        return found

    def _find_module(self, call: Call) -> tuple[str, Value] | None:
        """The module itself goes before its name, and that before its classes."""
        patterns = [target for target in self.by_target if isinstance(target, _Pattern)]
        if patterns and id(call.root) not in self._names:
            names = {id(module): name for name, module in call.root.named_modules()}
            self._names[id(call.root)] = call.root, names
            self.unmatched -= {p.text for p in patterns if any(map(p.matches, names.values()))}
        name = self._names[id(call.root)][1].get(id(call.module), "") if patterns else ""
        targets = (
            id(call.module),
            *(p for p in patterns if p.matches(name)),
            *type(call.module).__mro__,
        )
        return next((self.by_target[t] for t in targets if t in self.by_target), None)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def modules_around() -> Iterator[Module]:
    """Those that this thread is calling, innermost first."""
    return (frame.f_locals["self"] for frame in _frames() if frame.f_code is _CALL)


def surroundings(ops: list[str], with_python: bool) -> Iterator[object]:
    """What this thread is in, innermost first. `ops` is the dispatcher's stack, outermost first."""
    yield from reversed(ops)
    modules = list(modules_around()) if with_python else []
    inner = iter(modules)
    for frame in _frames() if with_python else ():
        yield Call(next(inner), modules[-1]) if frame.f_code is _CALL else frame.f_code
