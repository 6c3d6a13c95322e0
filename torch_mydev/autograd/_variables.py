"""The Python variables that a step of `iterate` can reach, and so may assign tensors to."""

import contextlib
import functools
import inspect
import operator
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves

_DEPTH = 4
_Place = tuple[Any, Any]  # A dict and a key, a list and an index, or an object and an attribute.


class Variables:
    """Those in the step's closure and globals, and in the objects, dicts and lists there."""

    def __init__(self, step: object) -> None:
        self.modules: dict[int, Module] = {}
        self._step = step
        self._before: dict[_Place, Tensor] = {}
        self._assigned: list[_Place] = []
        self._lengths: dict[int, tuple[list[Any], int]] = {}  # Of the lists, when last seen.
        self._collections: list[list[Any]] = []  # The lists to which the steps add tensors.

    def start(self) -> None:
        self._before = {(id(owner), key): value for owner, key, value in self._tensors()}

    def finish(self) -> None:
        """Called after the last step."""
        before, self._before = self._before, {}
        lengths, self._lengths = self._lengths, {}
        self._assigned = [
            (owner, key)
            for owner, key, value in self._tensors()
            if before.get((id(owner), key)) is not value
        ]
        self._collections = [
            items
            for key, (items, _) in self._lengths.items()
            if any(
                isinstance(x, Tensor) for x in tree_leaves(items[lengths.get(key, (0, 0))[1] :][:1])
            )
        ]
        self._lengths = {}
        grown = set(map(id, self._collections))
        self._assigned = [place for place in self._assigned if id(place[0]) not in grown]

    @contextlib.contextmanager
    def collecting_nothing(self) -> Iterator[None]:
        """Drops, at its end, what a step that runs again has appended. Forward knows of none."""
        lengths = list(map(len, self._collections))
        try:
            yield
        finally:
            for items, length in zip(self._collections, lengths, strict=True):
                del items[length:]

    def values(self) -> list[tuple[_Place, object]]:
        """Of those that the steps have assigned to, and that are still there."""
        owners = {id(owner): owner for owner, _ in self._assigned}
        entries_of = {key: dict(_entries(owner)) for key, owner in owners.items()}
        found = ((place, entries_of[id(place[0])]) for place in self._assigned)
        return [(place, entries[place[1]]) for place, entries in found if place[1] in entries]

    def restore(self, values: list[tuple[_Place, object]]) -> None:
        for (owner, key), value in values:
            (operator.setitem if isinstance(owner, dict | list) else setattr)(owner, key, value)

    def _tensors(self) -> Iterator[tuple[Any, Any, Tensor]]:
        seen: dict[int, object] = {}
        level = [self._step]
        for _ in range(_DEPTH):
            level, things = [], level
            for thing in things:
                if id(thing) in seen:
                    continue
                seen[id(thing)] = thing
                if type(thing) is list:
                    self._lengths[id(thing)] = thing, len(thing)
                if issubclass(type(thing), Module):
                    self.modules.update((id(module), module) for module in thing.modules())  # type: ignore[attr-defined]
                for owner, key, value in _members(thing):
                    if not issubclass(type(value), Tensor):
                        level.append(value)
                    elif owner is not None:
                        yield owner, key, value


def _entries(owner: Any) -> Iterator[tuple[Any, Any]]:
    """Those of a dict, a list or a class, and of any other object its slots, as a cell has one."""
    kind = type(owner)
    if issubclass(kind, dict | list):
        yield from list(owner.items() if isinstance(owner, dict) else enumerate(owner))
    elif issubclass(kind, type):
        yield from (
            (key, value) for key, value in vars(owner).items() if issubclass(type(value), Tensor)
        )
    else:
        for name in ["cell_contents"] if kind is types.CellType else _slots(kind):
            with contextlib.suppress(AttributeError, ValueError):  # It may be empty.
                yield name, object.__getattribute__(owner, name)


def _slots(kind: type) -> list[str]:
    members = (vars(base).items() for base in kind.__mro__ if "__slots__" in vars(base))
    return [name for items in members for name, x in items if type(x) is types.MemberDescriptorType]


def _members(thing: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Each with its owner and key, where it can be assigned."""
    kind = type(thing)
    owners: list[Any] = []
    fixed: tuple[Any, ...] = ()
    if issubclass(kind, dict | list | type):
        owners = [thing]
    elif issubclass(kind, tuple):
        fixed = thing
    elif kind is functools.partial:
        fixed = thing.func, *thing.args, *thing.keywords.values()
    elif kind is types.MethodType:
        fixed = thing.__self__, thing.__func__
    elif kind is types.FunctionType:
        owners, fixed, scope = (
            list(thing.__closure__ or ()),
            thing.__defaults__ or (),
            thing.__globals__,
        )
        yield from ((scope, name, scope[name]) for name in thing.__code__.co_names if name in scope)
    elif kind.__module__ != "builtins" and not issubclass(kind, types.ModuleType):
        owners = [thing, kind]
        with contextlib.suppress(AttributeError):
            owners.append(object.__getattribute__(thing, "__dict__"))
        fixed = tuple(inspect.getattr_static(kind, name, None) for name in ("forward", "__call__"))
    yield from ((None, None, value) for value in fixed)
    yield from ((owner, key, value) for owner in owners for key, value in _entries(owner))
