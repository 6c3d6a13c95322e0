"""What one thread has saved under a `save_policy`. A tensor that is saved twice is held once."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from torch_mydev._toolkit.autocast import no_autocast
from torch_mydev.autograd._layout import Layout
from torch_mydev.autograd._policies import Packed, Policy
from torch_mydev.autograd._saturation import with_care

Unpack = Callable[[], torch.Tensor]


@dataclass(eq=False)
class Shared:
    packed: Packed | None
    is_delicate: bool = False

    def unpack(self) -> torch.Tensor:
        assert self.packed is not None
        return self.packed.unpack()


class Holdings:
    """`foreign` hooks get what is kept as it is. `count` gets a label, a tensor and bytes."""

    def __init__(
        self,
        outer: "Holdings | None",
        foreign: Any,
        count: Callable[[str, torch.Tensor, int], None],
    ) -> None:
        self.foreign, self._count = foreign, count
        self.shared: weakref.WeakValueDictionary[object, Shared] = (
            outer.shared if outer else weakref.WeakValueDictionary()
        )

    def find(self, tensor: torch.Tensor, policy: Policy | None) -> Shared | None:
        if not is_plain(tensor) or not (layout := Layout(tensor)).is_dense:
            return None
        return self.shared.get(_key(tensor, layout, policy))

    def add(
        self, tensor: torch.Tensor, label: str, policy: Policy | None, is_delicate: bool = False
    ) -> Unpack:
        if not is_plain(tensor) or (layout := Layout(tensor)).overlaps:
            return self.kept(tensor)

        key = _key(tensor, layout, policy)
        shared = self.shared.get(key)
        if shared is None:
            with torch.no_grad(), no_autocast(tensor):
                shared = self.shared[key] = Shared(
                    with_care(policy, tensor)._pack(layout.flat(tensor.detach()))
                    if policy
                    else None
                )
            self._count(label, tensor, shared.packed.nbytes if shared.packed else tensor.nbytes)

        shared.is_delicate |= is_delicate
        if shared.packed is None:
            kept = self.kept(tensor)
            # The entry lives while the save does, so that the report counts the tensor once.
            return functools.partial(lambda entry: kept(), shared)
        return checked_for_writes(lambda: layout.restored(shared.unpack()), tensor)

    def kept(self, tensor: torch.Tensor) -> Unpack:
        if self.foreign:
            packed, unpack = self.foreign[0](tensor), self.foreign[1]
            return lambda: unpack(packed)
        kept = tensor.detach()  # A saved output would otherwise keep its own node alive.
        return checked_for_writes(lambda: kept, tensor)


def _key(tensor: torch.Tensor, layout: Layout, policy: Policy | None) -> object:
    storage = StorageWeakRef(tensor.untyped_storage())
    return storage, tensor.storage_offset(), layout.key, tensor.dtype, tensor._version, policy


def is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_meta or tensor.is_conj() or tensor.is_neg())
        and tensor.dim() > 0
        and tensor.numel() > 0
    )


def checked_for_writes(unpack: Unpack, tensor: torch.Tensor) -> Unpack:
    """Brings back autograd's check for in-place changes, which it skips under hooks."""
    # This shares the tensor's version counter, and none of its memory.
    witness, version = tensor.detach(), tensor._version
    if (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not tensor.is_nested
    ):
        witness.data = tensor.new_empty(0)

    def checked() -> torch.Tensor:
        if witness._version != version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: it is at version {witness._version}; expected {version}"
            )
        return unpack()

    return checked
