"""The keys of `save_policy`, and which of them applies where a tensor is being saved."""

import difflib
import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar

import torch

Value = TypeVar("Value")
_SAME_OP = {"aten::_safe_softmax": "aten::softmax", "aten::_softmax": "aten::softmax"}


@functools.cache
def _aten_names() -> frozenset[str]:
    names = (name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names())
    return frozenset(name.removeprefix("aten::") for name in names if name.startswith("aten::"))


def _target(key: object) -> tuple[object, str]:
    """What to look for (an op's full name, a Function's, or a function's code), and its label."""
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
            f"save_policy: a key must be an op's name, a function or a Function, not {key!r}"
        )
    if module.partition(".")[0] == "torch" and name in _aten_names():
        return _named(name)
    if code := getattr(inspect.unwrap(key), "__code__", None):
        return code, name
    raise ValueError(f"save_policy: {name} is not an op of torch")


def _named(key: str) -> tuple[object, str]:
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
    close = difflib.get_close_matches(name.lower(), _aten_names() | set(dir(torch.nn.functional)))
    hint = f"; did you mean {' or '.join(map(repr, close))}?" if close else ""
    raise ValueError(f"save_policy: there is no op named {key!r}{hint}")


class OpKeys(Generic[Value]):
    def __init__(self, values: Mapping[object, Value]) -> None:
        self.by_target: dict[object, tuple[str, Value]] = {}
        for key, value in values.items():
            target, label = _target(key)
            if target in self.by_target:
                raise ValueError(f"save_policy: two keys mean {label}")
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
        found = self.by_target.get(target)
        # A key covers its op's in-place form.
        if found is None and isinstance(target, str) and "::" in target:
            return self.by_target.get(_SAME_OP.get(target) or target.removesuffix("_"))
        return found


def surroundings(ops: list[str], with_python: bool) -> Iterator[object]:
    """What this thread is in, innermost first. `ops` is the dispatcher's stack, outermost first."""
    yield from reversed(ops)
    frame = sys._getframe(1) if with_python else None
    while frame is not None:
        yield frame.f_code
        frame = frame.f_back
