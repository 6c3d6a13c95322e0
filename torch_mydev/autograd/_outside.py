"""What the steps of `iterate` use besides their state.

A replay must find it as the first run did, and leave it as the last step did.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from torch_mydev.autograd._assignments import Assignments, Values

Storages = weakref.WeakKeyDictionary[UntypedStorage, UntypedStorage]


@dataclass(eq=False)
class Snapshot:
    generators: list[Tensor]
    storages: Storages
    assigned: Values

    def is_same_as(self, other: "Snapshot") -> bool:
        return (
            not (self.storages or self.assigned or other.storages or other.assigned)
            and len(self.generators) == len(other.generators)
            and all(map(torch.equal, self.generators, other.generators))
        )


class Outside(TorchDispatchMode):
    """Sees every op of a step, also those that TorchScript and C++ call."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Which would import the compiler.

    def __init__(self, devices: list[torch.device], step: object) -> None:
        super().__init__()
        self._devices = devices
        self._own: set[int] = set()  # The memory of the running step's state and results.
        self._scratch: set[int] = set()  # The part of that which may hold unwritten bytes.
        self._versions = WeakIdKeyDictionary()
        self._watched: list[tuple[Tensor, int]] = []
        self._read: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._written: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        # What the steps change, as it was before they first did.
        self._generators: dict[torch.Generator, Tensor] = {}
        self._storages: Storages = weakref.WeakKeyDictionary()
        self._assignments = Assignments(self.owns, step)
        self._replayed_writes: dict[object, _Write] | None = None

    @contextlib.contextmanager
    def watching(self, state: list[Tensor]) -> Iterator[None]:
        """The context for one step."""
        self._own, self._scratch = set(map(_memory, state)), set()
        with self._assignments.watching(), self:
            yield
        self._assignments.finds_modules = False  # That is slow, and later steps run the same ones.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # The subclass goes first, and calls ops on plain tensors.
        if op is torch.ops.aten.lift_fresh.default:
            self._own.add(_memory(args[0]))
        elif op._schema.name in ("aten::set_", "aten::resize_") and not self.owns(args[0]):
            self._assignments.note((args[0], "data"), args[1] if len(args) == 2 else None)
        others = set()
        for value, is_read, is_written in _operands(op, args, kwargs):
            if isinstance(value, torch.Generator) and value not in self._generators:
                self._generators[value] = value.get_state()
            elif isinstance(value, UntypedStorage):
                others.add(value._cdata)
            elif isinstance(value, Tensor) and not self.owns(value):
                others.add(_memory(value))
                self._note(value, is_read, is_written)
        result = op(*args, **kwargs)
        made = [_memory(t) for t in _items(result) if isinstance(t, Tensor)]
        self._own.update(set(made) - others)
        if not (op.is_view or op._schema.is_mutable):
            self._scratch.difference_update(made)  # An address may be used again.
            # An op's further results are often workspaces, such as ctc_loss's and an RNN's.
            self._scratch.update(made if "empty" in op._schema.name else made[1:])
        return result

    def owns(self, tensor: Tensor) -> bool:
        """Whether it is part of the running step's state, or was made by that step."""
        return _memory(tensor) in self._own

    def is_scratch(self, tensor: Tensor) -> bool:
        return _memory(tensor) in self._scratch

    def is_written(self, tensor: Tensor) -> bool:
        return _has_storage(tensor) and tensor.untyped_storage() in self._written

    def _note(self, tensor: Tensor, is_read: bool, is_written: bool) -> None:
        if tensor.is_inference():
            return
        if self._replayed_writes is None:
            self._versions.setdefault(tensor, tensor._version)
        if not _has_storage(tensor):
            return
        storage = tensor.untyped_storage()
        if is_read:
            self._read.add(storage)
        if is_written and self._replayed_writes is not None:
            place = storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
            if place not in self._replayed_writes:
                self._replayed_writes[place] = _Write(tensor)
        elif is_written and storage not in self._written:
            self._written.add(storage)
            self._storages[storage] = storage.clone()

    def start(self) -> None:
        self._assignments.variables.start()

    def finish(self) -> None:
        """Called after the last step."""
        self._assignments.variables.finish()
        unchanged = ((t, v) for t, v in self._versions.items() if t._version == v)
        # Views, such as each step's part of an input, share their base's version.
        bases = {
            id(t if t._base is None else t._base): (t, v)
            for t, v in unchanged
            if not self.is_written(t)
        }
        self._watched = list(bases.values())
        self._versions.clear()
        for storage in set(self._storages) - set(self._read):
            del self._storages[storage]

    def check(self) -> None:
        if any(tensor._version != version for tensor, version in self._watched):
            raise RuntimeError(
                "iterate: a tensor that step uses was modified by an inplace operation before "
                "backward"
            )

    def snapshot(self) -> Snapshot:
        """Of what steps both change and read. A log or a running statistic needs none."""
        on_devices = (torch.get_device_module(d).get_rng_state(d) for d in self._devices)
        own = (generator.get_state() for generator in self._generators)
        return Snapshot(
            [torch.get_rng_state(), *on_devices, *own],
            weakref.WeakKeyDictionary({s: s.clone() for s in self._storages if s in self._read}),
            self._assignments.values(),
        )

    def restore(self, snapshot: Snapshot) -> None:
        """What no step had changed by the time of the snapshot is set as it was found."""
        states = iter(snapshot.generators)
        torch.set_rng_state(next(states))
        for device in self._devices:
            torch.get_device_module(device).set_rng_state(next(states), device)
        for generator, state in self._generators.items():
            generator.set_state(next(states, state))
        for storage, first in self._storages.items():
            if (old := snapshot.storages.get(storage, first)).nbytes() == storage.nbytes():
                storage.copy_(old)
        self._assignments.restore(snapshot.assigned)

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """Undoes, at its end, all that steps and restore() change within it."""
        now, self._replayed_writes = self.snapshot(), {}
        try:
            with self._assignments.replaying():
                yield
        finally:
            writes, self._replayed_writes = self._replayed_writes, None
            for write in reversed(writes.values()):
                write.undo()
            self.restore(now)


class _Write:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor, tensor._version
        self.memory, self.old = tensor.data, tensor.detach().clone()
        self.base = tensor if tensor._base is None else tensor._base

    def undo(self) -> None:
        self.memory.copy_(self.old)
        torch._C._autograd._unsafe_set_version_counter((self.tensor,), (self.version,))
        if self.base.grad_fn is not None:  # Autograd has recorded the write, for good.
            self.base.grad_fn.register_prehook(_refuse_another_backward)


def _refuse_another_backward(grads: object) -> None:
    raise RuntimeError(
        "iterate: step writes in place to a tensor outside its state, so only one backward can "
        "go through that tensor; make it part of x"
    )


def _has_storage(tensor: Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not is_wrapper and torch._C._has_storage(tensor)


def _memory(tensor: Tensor) -> int:
    with torch._C.DisableTorchFunction():  # A lazy module's parameters refuse this method.
        return tensor.untyped_storage()._cdata if _has_storage(tensor) else id(tensor)


def _items(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value,)


@functools.cache
def _writes(op: torch._ops.OpOverload) -> dict[str, bool]:
    return {argument.name: argument.is_write for argument in op._schema.arguments}


@functools.cache
def _leaves_values_alone(op: torch._ops.OpOverload) -> bool:
    name = op._schema.name
    return op.is_view or torch.Tag.inplace_view in op.tags or name == "aten::record_stream"


def _operands(
    op: torch._ops.OpOverload, args: Any, kwargs: Any
) -> Iterator[tuple[Any, bool, bool]]:
    """Each, with whether its values can reach other memory, and whether it is written."""
    writes = _writes(op)
    values = dict(zip(writes, args, strict=False)) | kwargs
    is_in_place = op._schema.name.endswith("_") and isinstance(values.get("self"), Tensor)
    target = _memory(values["self"]) if is_in_place else None
    for name, value in values.items():
        for item in _items(value):
            if not isinstance(item, Tensor) or _leaves_values_alone(op):
                yield item, False, False
            elif name in ("running_mean", "running_var") and values.get("training", True):
                yield item, False, True  # Batch norm's schemas do not say that it writes these.
            else:
                yield item, _memory(item) != target, writes[name]
