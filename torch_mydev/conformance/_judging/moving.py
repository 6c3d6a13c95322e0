"""Copies of a sample for one side of a comparison."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_map

from torch_mydev._kernels.schemas import tensors_in

LayOut = Callable[[torch.Tensor], torch.Tensor]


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
        self._widen = widen
        self._nudges = None if nudge is None else torch.Generator().manual_seed(nudge)
        self._source = source
        self._tensors: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._made: set[int] = set()
        self._storages: dict[tuple[int, torch.dtype], torch.Tensor] = {}

    def __call__(self, tree: Any) -> Any:
        return tree_map(self._move, tree, is_leaf=lambda node: isinstance(node, PackedSequence))

    def dtype(self, dtype: torch.dtype) -> torch.dtype:
        self.dtypes.add(dtype)
        return widest(dtype) if self._widen else dtype

    def copies_in(self, tree: Any) -> list[torch.Tensor]:
        """Those of the tree's tensors that this mover made."""
        return [tensor for tensor in tensors_in(tree) if id(tensor) in self._made]

    def _move(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.device.type in ("cpu", self._source):
            if id(value) not in self._tensors:
                copy = self._copy(value.detach()).requires_grad_(value.requires_grad)
                self._tensors[id(value)] = (value, copy)  # The id is unique while the tensor lives.
                self._made.add(id(copy))
            return self._tensors[id(value)][1]
        if isinstance(value, PackedSequence):
            data, batch_sizes, *orders = value
            return PackedSequence(self(data), batch_sizes, *self(orders))
        if isinstance(value, str | torch.device) and str(value).split(":")[0] == self._source:
            return self.device
        return self.dtype(value) if isinstance(value, torch.dtype) else value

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
        if self._nudges and is_dense(tensor) and widest(tensor.dtype) != tensor.dtype:
            units = torch.empty_like(tensor, dtype=torch.float64).uniform_(
                -8, 8, generator=self._nudges
            )
            factors = 1 + units * torch.finfo(tensor.dtype).eps
            tensor = (tensor.to(widest(tensor.dtype)) * factors).to(tensor.dtype)
        return tensor.to(self.device, self.dtype(tensor.dtype), copy=True)


def layouts_for(tree: Any) -> list[LayOut]:
    """The other ways to lay out a tree's tensors. Each leaves alone those that it can't take."""
    dims = {tensor.dim() for tensor in tensors_in(tree) if is_dense(tensor)}
    fits = {with_gaps: dims, column_major: dims - {0, 1}, channels_last: dims & {4, 5}}
    return [lay_out for lay_out, tensors in fits.items() if tensors]


def with_gaps(tensor: torch.Tensor) -> torch.Tensor:
    """The same values at an offset, with a value that no kernel may read between each two."""
    if not is_dense(tensor):
        return tensor
    padded = garbage((*tensor.shape, 2), tensor.dtype)
    return _filled(padded[..., 1], tensor)


def column_major(tensor: torch.Tensor) -> torch.Tensor:
    """The same values with no gaps, and the dimensions in the reverse order in memory."""
    return _in_order(tensor, list(reversed(range(tensor.dim()))))


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return _in_order(tensor, [0, *range(2, tensor.dim()), 1]) if tensor.dim() > 3 else tensor


def _in_order(tensor: torch.Tensor, outermost_first: list[int]) -> torch.Tensor:
    if not is_dense(tensor):
        return tensor
    return _filled(torch.empty_permuted(tensor.shape, outermost_first, dtype=tensor.dtype), tensor)


def garbage(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Integers may be indices, so they get a value that a kernel survives reading by mistake."""
    return torch.full(shape, torch.nan if is_inexact(dtype) else 1).to(dtype)


def _filled(layout: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return layout.copy_(tensor.detach()).detach().requires_grad_(tensor.requires_grad)
