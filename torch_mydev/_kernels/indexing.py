"""Ops that move or number elements, in terms of copies, gathers and scatters."""

import math
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from torch_mydev._kernels.schemas import overlaps_itself, share_storage
from torch_mydev._kernels.table import aten, decomposes

_MASKS = (torch.bool, torch.uint8)


@decomposes(aten.cat.default)
def _cat(tensors: list[Tensor], dim: int) -> Tensor:
    like = torch.cat([x.to("meta") for x in tensors], dim)
    result, start = torch.empty_like(like, device=tensors[0].device), 0
    for x in tensors:
        if x.shape != (0,):  # torch lets this one shape join any other.
            result.narrow(dim, start, x.shape[dim]).copy_(x)
            start += x.shape[dim]
    return result


@decomposes(aten.fill_.Scalar, aten.zero_.default, aten.fill_.Tensor)
def _fill(x: Tensor, value: Any = 0) -> Any:
    if not isinstance(value, Tensor):
        value = x.new_full((), value) if x.numel() else x.new_empty(())
    if value.dim() != 0 or overlaps_itself(x) or share_storage(x, value):
        return NotImplemented
    return x.copy_(value)


@decomposes(aten.arange.start_out)
def _arange(start: Any, end: Any, step: Any, *, out: Tensor) -> Any:
    numbers = (start, end, step)
    are_whole = all(type(number) is int for number in numbers)
    if not (are_whole or out.is_floating_point()) or out.dtype == torch.bool or out.is_complex():
        return NotImplemented
    count = len(torch.arange(*numbers, dtype=out.dtype, device="meta"))
    if out.shape != (count,) and out.numel() != 0:
        return NotImplemented
    if count:
        numbered = out.new_ones(count, dtype=torch.int64).cumsum(0) - 1
        # As on the CPU, a fractional step is added up in float64.
        values = (numbered if are_whole else numbered.double()) * step + start
        out.resize_(count).copy_(values)
    return out


@decomposes(aten.flip.default)
def _flip(x: Tensor, dims: list[int]) -> Tensor:
    for dim in dims if x.dim() else ():
        x = x.index_select(dim, torch.arange(x.shape[dim] - 1, -1, -1, device=x.device))
    return x


@decomposes(aten.scatter.src, aten.scatter.value)
def _scatter(x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    if not isinstance(source, Tensor):
        source = x.new_full((), source).expand(index.shape)
    return x.clone().scatter_(dim, index, source)


@decomposes(aten.scatter_add.default)
def _scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    if x.dtype != source.dtype:
        return NotImplemented
    dtype = torch.promote_types(x.dtype, torch.float32) if x.is_floating_point() else x.dtype
    return x.to(dtype, copy=True).scatter_add_(dim, index, source.to(dtype))


def _as_scatter_index(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor | None:
    """For an op that moves whole slices. None if the shapes do not fit."""
    shape, along = list(x.shape), [1] * x.dim()
    if x.dim() == 0 or index.dim() > 1:
        return None
    shape[dim] = along[dim] = index.numel()
    return index.reshape(along).expand(shape) if list(source.shape) == shape else None


@decomposes(aten.index_add.default)
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any) -> Any:
    places = _as_scatter_index(x, dim, index, source)
    return NotImplemented if places is None else x.scatter_add(dim, places, source * alpha)


@decomposes(aten.index_copy.default)
def _index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    places = _as_scatter_index(x, dim, index, source) if index.dtype == torch.int64 else None
    return NotImplemented if places is None else x.scatter(dim, places, source)


@decomposes(aten.nonzero.default)
def _nonzero(x: Tensor) -> Any:
    if x.dim() == 0 or x.numel() == 0:
        return NotImplemented
    is_set = x.reshape(-1).to(torch.bool)
    rows = is_set.cumsum(0)
    count = int(rows[-1])
    # The first row gets all the elements that are zero.
    places, rows = rows.new_empty(x.dim(), count + 1), rows * is_set
    for dim, size in enumerate(x.shape):
        numbers = torch.arange(size, device=x.device).view([size] + [1] * (x.dim() - dim - 1))
        places[dim].scatter_(0, rows, numbers.expand(x.shape).reshape(-1))
    return places[:, 1:].T.clone(memory_format=torch.contiguous_format)


def _without_masks(x: Tensor, indices: list[Tensor | None]) -> list[Tensor | None] | None:
    """None if there is no mask, or one that does not fit."""
    plain: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in _MASKS:
            plain.append(index)
        elif (
            index.dtype == torch.bool
            and index.dim()
            and x.shape[len(plain) :][: index.dim()] == index.shape
        ):
            plain += index.nonzero().unbind(1)
        else:
            return None
    return plain if any(index is not None and index.dtype in _MASKS for index in indices) else None


@decomposes(aten.index.Tensor)
def _index(x: Tensor, indices: list[Tensor | None]) -> Any:
    plain = _without_masks(x, indices)
    return NotImplemented if plain is None else aten.index(x, plain)


@decomposes(aten.masked_select.default)
def _masked_select(x: Tensor, mask: Tensor) -> Any:
    if mask.dtype != torch.bool:
        return NotImplemented
    x, mask = torch.broadcast_tensors(torch.atleast_1d(x), mask)
    return x[mask].contiguous()


@decomposes(aten._index_put_impl_.default)
def _index_put(
    x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool, unsafe: bool
) -> Any:
    if values.dtype != x.dtype:
        return NotImplemented
    mask = indices[0] if len(indices) == 1 else None
    is_mask = mask is not None and mask.dtype == torch.bool and mask.device == x.device
    # As on CUDA, this form needs no count of the mask, and so no wait.
    if (
        mask is not None
        and is_mask
        and mask.shape == x.shape[: mask.dim()]
        and values.dim() == 0
        and not accumulate
    ):
        return x.copy_(
            torch.where(mask.view(*mask.shape, *[1] * (x.dim() - mask.dim())), values, x)
        )
    if (plain := _without_masks(x, indices)) is not None:
        return aten.index_put_(x, plain, values, accumulate)
    if accumulate and x.is_floating_point() and x.itemsize == 2:
        return x.copy_(aten.index_put_(x.float(), indices, values.float(), True))
    return NotImplemented


@decomposes(aten.max_pool2d_with_indices.default)
def _max_pool(x: Tensor, *options: Any) -> Any:
    if x.is_contiguous():
        return NotImplemented
    results = aten.max_pool2d_with_indices(x.contiguous(), *options)
    return tuple(t.contiguous(memory_format=suggest_memory_format(x)) for t in results)


@decomposes(aten.max_pool2d_with_indices_backward.default)
def _max_pool_backward(grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    planes = grad.new_zeros(*x.shape[:-2], math.prod(x.shape[-2:]))
    return planes.scatter_add(-1, options[-1].flatten(-2), grad.flatten(-2)).view(x.shape)
