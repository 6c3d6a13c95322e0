"""Reductions and sorts, in terms of the few forms that kernels take."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_mydev._kernels.table import aten, decomposes

_Dims = list[int] | None


def _summed_dtype(x: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64)


def _wide(x: Tensor) -> Tensor:
    return x.to(
        torch.promote_types(x.dtype, torch.float32) if x.is_floating_point() else torch.int64
    )


def _in_dtype(
    reduce: Callable[..., Tensor], x: Tensor, *options: Any, dtype: torch.dtype | None = None
) -> Any:
    dtype = _summed_dtype(x, dtype)
    if x.is_complex() or dtype.is_complex:
        return NotImplemented
    return (x.to(dtype) if x.dim() == 0 else reduce(_wide(x.to(dtype)), *options)).to(dtype)


decomposes(aten.sum.dim_IntList)(partial(_in_dtype, aten.sum.dim_IntList))
decomposes(aten.mean.dim)(partial(_in_dtype, aten.mean.dim))
decomposes(aten.cumsum.default)(partial(_in_dtype, aten.cumsum.default))


def _spread_and_mean(
    takes_root: bool, x: Tensor, dims: _Dims, *, correction: float | None, keepdim: bool
) -> Any:
    count = math.prod(x.shape[dim] for dim in dims) if dims else x.numel()
    freedom = count - (1 if correction is None else correction)
    if not x.is_floating_point() or freedom <= 0 or (takes_root and not count):
        return NotImplemented
    mean = _wide(x).mean(dims, keepdim=True)
    centred = x - mean
    if takes_root:  # The squares may overflow where the root does not.
        scale = centred.abs().amax(dims or [], True).clamp(min=torch.finfo(mean.dtype).tiny)
        centred = centred / scale
    spread = (centred * centred).sum(dims, keepdim) / freedom
    if takes_root:
        spread = spread.sqrt() * scale.view(spread.shape)
    return spread.to(x.dtype), mean.view(spread.shape).to(x.dtype)


def _spread(takes_root: bool, x: Tensor, dims: _Dims, **options: Any) -> Any:
    both = _spread_and_mean(takes_root, x, dims, **options)
    return both if both is NotImplemented else both[0]


decomposes(aten.var_mean.correction)(partial(_spread_and_mean, False))
decomposes(aten.std_mean.correction)(partial(_spread_and_mean, True))
decomposes(aten.var.correction)(partial(_spread, False))
decomposes(aten.std.correction)(partial(_spread, True))


def _place_of_extreme(
    find: Callable[..., Tensor], x: Tensor, dim: int | None, keepdim: bool
) -> Any:
    if dim is not None:
        return NotImplemented
    return find(x.reshape(-1), 0).view([1] * x.dim() if keepdim else [])


def _extreme_with_place(find: Callable[..., Tensor], x: Tensor, dim: int, keepdim: bool) -> Any:
    places = find(x.view(torch.uint8) if x.dtype == torch.bool else x, dim, True)
    both = x.gather(dim, places), places
    return both if keepdim else tuple(one.squeeze(dim) for one in both)


def _extreme(reduce: Callable[..., Tensor], x: Tensor) -> Tensor:
    return reduce(x.reshape(-1), 0)


def _truth(
    reduce: Callable[..., Tensor], x: Tensor, dims: Any = None, keepdim: bool = False
) -> Any:
    truths = x.to(torch.bool)
    if dims != [] and x.dim() != 0:
        truths = reduce(truths, () if dims is None else dims, keepdim)
    return truths.to(torch.uint8) if x.dtype == torch.uint8 else truths


for _name, _reduce, _find, _any_or_all in (
    ("max", torch.amax, torch.argmax, aten.any),
    ("min", torch.amin, torch.argmin, aten.all),
):
    decomposes(getattr(aten, f"arg{_name}").default)(partial(_place_of_extreme, _find))
    decomposes(getattr(aten, _name).dim)(partial(_extreme_with_place, _find))
    decomposes(getattr(aten, _name).default)(partial(_extreme, _reduce))
    decomposes(_any_or_all.default, _any_or_all.dim, _any_or_all.dims)(partial(_truth, _reduce))


@decomposes(aten.equal.default)
def _equal(a: Tensor, b: Tensor) -> Any:
    return bool((a == b).all()) if a.shape == b.shape and a.device == b.device else NotImplemented


@decomposes(aten._assert_async.default, aten._assert_async.msg)
def _assert(holds: Tensor, *message: str) -> Any:
    return None if holds.numel() == 1 and holds.item() else NotImplemented


@decomposes(aten.topk.default)
def _topk(x: Tensor, k: int, dim: int, largest: bool, is_sorted: bool) -> Any:
    if x.dim() == 0 or x.dtype == torch.bool:
        return NotImplemented
    return tuple(one.narrow(dim, 0, k) for one in x.sort(dim=dim, descending=largest, stable=True))
