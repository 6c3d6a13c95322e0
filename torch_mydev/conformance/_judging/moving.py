"""Copies of a sample for one side of a comparison."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from torch_mydev.conformance._judging.trees import mapped, tensors_in

LayOut = Callable[[torch.Tensor], torch.Tensor]

NUDGE = 8  # Units in the last place.


@dataclass(frozen=True)
class OnCpu:
    """An argument that stays on the CPU, as a 0-d operand may."""

    tensor: torch.Tensor


def dtypes_in(tree: Any) -> set[torch.dtype]:
    """Of its tensors. Sparse and nested ones count for int64 too, for their indices."""
    tensors = tensors_in(tree)
    return {t.dtype for t in tensors} | {torch.int64 for t in tensors if not is_dense(t)}


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def compressed_indices(sparse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The compressed indices and the plain ones, whether it is stored by rows or by columns."""
    if sparse.layout in (torch.sparse_csr, torch.sparse_bsr):
        return sparse.crow_indices(), sparse.col_indices()
    return sparse.ccol_indices(), sparse.row_indices()


def widest(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


class Mover:
    """Copies the tensors of a tree to a device, as leaves, and renames the devices in it.

    Unlike `.to()`, it keeps strides and offsets, and tensors that shared memory still do. With
    `widen`, floating-point tensors and dtypes become 64 bits wide. With a seed as `nudge`, each
    value first moves by a few units in its last place.
    """

    is_traced = False

    def __init__(
        self,
        device: torch.device,
        *,
        widen: bool = False,
        nudge: int | None = None,
        source: str = "cpu",
    ) -> None:
        self.device = device
        self.dtypes: set[torch.dtype] = set()  # Of all that it has moved.
        self.largest = 1  # The most elements that one of them has.
        self.is_for_reference = widen or nudge is not None
        self._widen = widen
        self._nudge = nudge
        self._source = source
        self._tensors: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._made: set[int] = set()
        self._storages: dict[tuple[int, torch.dtype], torch.Tensor] = {}

    def __call__(self, tree: Any) -> Any:
        return mapped(self._move, tree)

    def dtype(self, dtype: torch.dtype) -> torch.dtype:
        self.dtypes.add(dtype)
        return widest(dtype) if self._widen else dtype

    def module(self, module: torch.nn.Module) -> torch.nn.Module:
        """As Module.to(), which has no way to widen real and complex parameters alike."""
        moved: torch.nn.Module = copy.deepcopy(module)._apply(self._to)
        return moved

    def copies_in(self, tree: Any) -> list[torch.Tensor]:
        """Those of the tree's tensors that this mover made."""
        return [tensor for tensor in tensors_in(tree) if id(tensor) in self._made]

    def _move(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.device.type in ("cpu", self._source):
            if id(value) not in self._tensors:
                made = self._copy(value.detach()).requires_grad_(value.requires_grad)
                self._tensors[id(value)] = (value, made)  # The id is unique while the tensor lives.
                self._made.add(id(made))
            return self._tensors[id(value)][1]
        if isinstance(value, OnCpu):
            return self._kept(value.tensor)
        if isinstance(value, PackedSequence):
            data, batch_sizes, *orders = value
            return PackedSequence(self(data), self._kept(batch_sizes), *self(orders))
        if isinstance(value, str | torch.device) and str(value).split(":")[0] == self._source:
            return self.device
        if self._widen and isinstance(getattr(value, "acc_dtype", None), torch.dtype):
            return replace(value, acc_dtype=None)  # The options of linear_cross_entropy.
        return self.dtype(value) if isinstance(value, torch.dtype) else value

    def _kept(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if not is_dense(tensor):
            self.dtypes |= dtypes_in(tensor)
            return self._to(tensor)
        if tensor.is_conj():
            return self._copy(tensor.conj()).conj().detach()
        if tensor.is_neg():
            return torch._neg_view(self._copy(torch._neg_view(tensor))).detach()

        storage = tensor.untyped_storage()
        key = (storage._cdata, tensor.dtype)
        length = storage.nbytes() // tensor.itemsize
        if key not in self._storages:
            # A young backend has copies before it has views, so a plain tensor needs none.
            is_plain = tensor.numel() == length and tensor.is_contiguous()
            whole = self._to(tensor if is_plain else tensor.as_strided((length,), (1,), 0))
            self._storages[key] = whole
            if is_plain and whole.stride() == tensor.stride():
                return whole
        geometry = (tensor.shape, tensor.stride(), tensor.storage_offset())
        return self._storages[key].detach().as_strided(*geometry).detach()

    def _to(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._nudge is not None and is_dense(tensor) and widest(tensor.dtype) != tensor.dtype:
            tensor = _nudged(tensor, self._nudge)
        self.largest = max(self.largest, tensor.numel() if is_dense(tensor) else 1)
        return tensor.to(self.device, self.dtype(tensor.dtype), copy=True)


def _nudged(tensor: torch.Tensor, seed: int) -> torch.Tensor:
    """Equal values stay equal. An odd seed moves each the other way than the one before."""
    wide = tensor.to(widest(tensor.dtype))
    units = (wide.abs().frexp().mantissa * 1e6 * (seed // 2 + 1)).sin().nan_to_num(0, 0, 0)
    step = (-1) ** seed * NUDGE * torch.finfo(tensor.dtype).eps
    return wide.mul(1 + units * step).to(tensor.dtype)
