"""The same values, laid out otherwise in memory. Each leaves alone a tensor that it can't take."""

from typing import Any

import torch

from torch_mydev.conformance._judging.moving import LayOut, is_dense, is_inexact
from torch_mydev.conformance._judging.trees import tensors_in

_OFFSET = 3  # Elements. No dtype is then aligned to a vector.
_GUARD = 64


def layouts_for(tree: Any) -> list[LayOut]:
    """The other orders in which a tree's tensors can lie."""
    dims = {tensor.dim() for tensor in tensors_in(tree) if is_dense(tensor)}
    fits = {with_gaps: dims, column_major: dims - {0, 1}, channels_last: dims & {4, 5}}
    return [lay_out for lay_out, tensors in fits.items() if tensors]


def with_gaps(tensor: torch.Tensor) -> torch.Tensor:
    """At an offset, with a value that no kernel may read between each two."""
    if not is_dense(tensor):
        return tensor
    padded = garbage((*tensor.shape, 2), tensor.dtype)
    return _filled(padded[..., 1], tensor)


def with_padded_rows(tensor: torch.Tensor) -> torch.Tensor:
    """As a slice of a wider matrix, or one of three that were split from it."""
    if not is_dense(tensor) or tensor.dim() < 2:
        return at_offset(tensor)
    padded = garbage((*tensor.shape[:-1], tensor.shape[-1] + 2), tensor.dtype)
    return _filled(padded[..., 1:-1], tensor)


def with_padded_channels(tensor: torch.Tensor) -> torch.Tensor:
    """As some of the channels of a channels-last tensor."""
    if not is_dense(tensor) or tensor.dim() < 4:
        return tensor
    padded = with_padded_rows(tensor.detach().movedim(1, -1)).movedim(-1, 1)
    return padded.requires_grad_(tensor.requires_grad)


def with_idle_strides(tensor: torch.Tensor) -> torch.Tensor:
    """As one row of a batch: a size of 1 may have any stride in a contiguous tensor."""
    if not is_dense(tensor) or 1 not in tensor.shape:
        return tensor
    moved = at_offset(tensor.detach().contiguous())
    steps = zip(moved.shape, moved.stride(), strict=True)
    strides = [step if size > 1 else 2 * tensor.numel() + 1 for size, step in steps]
    return moved.as_strided(moved.shape, strides).requires_grad_(tensor.requires_grad)


def column_major(tensor: torch.Tensor) -> torch.Tensor:
    """With no gaps, and the dimensions in the reverse order in memory."""
    return _in_order(tensor, list(reversed(range(tensor.dim()))))


def transposed(tensor: torch.Tensor) -> torch.Tensor:
    """Each matrix of a batch by columns."""
    *batch, rows, columns = range(max(2, tensor.dim()))
    return _in_order(tensor, [*batch, columns, rows]) if tensor.dim() > 1 else tensor


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return _in_order(tensor, [0, *range(2, tensor.dim()), 1]) if tensor.dim() > 3 else tensor


def at_offset(tensor: torch.Tensor) -> torch.Tensor:
    """With its strides, in the middle of a longer storage. A dense tensor stays dense."""
    if not is_dense(tensor) or 0 in tensor.stride():
        return tensor
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    storage = garbage((max(0, span) + 2 * _OFFSET,), tensor.dtype)
    if tensor.dtype == torch.bool and tensor.all():
        storage.zero_()
    return _filled(storage.as_strided(tensor.shape, tensor.stride(), _OFFSET), tensor)


def conjugated(tensor: torch.Tensor) -> torch.Tensor:
    """Its memory holds the conjugates, and a flag says so."""
    if not is_dense(tensor) or not tensor.is_complex():
        return tensor
    lazy = tensor.detach().conj().resolve_conj().conj()
    return lazy.detach().requires_grad_(tensor.requires_grad)


def guarded(tensor: torch.Tensor) -> torch.Tensor:
    """With values after its end that show if a kernel reads its last block in full."""
    if not is_dense(tensor) or not tensor.is_contiguous() or not tensor.is_floating_point():
        return tensor
    storage = torch.cat([tensor.detach().view(-1), garbage((_GUARD,), tensor.dtype)])
    return storage[:-_GUARD].view(tensor.shape).detach().requires_grad_(tensor.requires_grad)


def repeated(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    """Other values, for `expanded`: the last slice along that dimension, again and again."""
    if not is_dense(tensor) or not tensor.dim() or not tensor.numel():
        return tensor
    values = tensor.detach().narrow(dim, -1, 1).expand(tensor.shape)
    return values.contiguous().requires_grad_(tensor.requires_grad)


def expanded(tensor: torch.Tensor) -> torch.Tensor:
    """With a stride of 0 on each dimension along which its values repeat."""
    if not is_dense(tensor) or not tensor.dim() or not tensor.numel():
        return tensor
    once = tensor.detach()
    for dim in range(tensor.dim()):
        if torch.equal(once, once.narrow(dim, 0, 1).expand(once.shape)):
            once = once.narrow(dim, 0, 1)
    return at_offset(once.contiguous()).expand(tensor.shape).requires_grad_(tensor.requires_grad)


def one_for_all(tensor: torch.Tensor) -> torch.Tensor:
    """Other values: one number with strides of 0, as the gradient of a sum is."""
    return at_offset(torch.tensor(1.5).to(tensor.dtype)).expand(tensor.shape)


def garbage(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Integers may be indices, so they get a value that a kernel survives reading by mistake."""
    return torch.full(shape, torch.nan if is_inexact(dtype) else 1).to(dtype)


def _in_order(tensor: torch.Tensor, outermost_first: list[int]) -> torch.Tensor:
    if not is_dense(tensor):
        return tensor
    return _filled(torch.empty_permuted(tensor.shape, outermost_first, dtype=tensor.dtype), tensor)


def _filled(layout: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return layout.copy_(tensor.detach()).detach().requires_grad_(tensor.requires_grad)
