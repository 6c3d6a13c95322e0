"""Random ops, in terms of uniform and normal numbers."""

from typing import Any

import torch
from torch import Generator, Tensor

from torch_mydev._kernels.table import aten, decomposes


def _wide_like(x: Tensor) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.float64 if x.dtype == torch.float64 else torch.float32)


@decomposes(aten.uniform_.default)
def _uniform(x: Tensor, low: float, high: float, *, generator: Generator | None) -> Any:
    if not x.is_floating_point() or not max(high, -low, high - low) <= torch.finfo(x.dtype).max:
        return NotImplemented
    numbers = _wide_like(x).uniform_(low, high, generator=generator).to(x.dtype)
    return x.copy_(numbers.masked_fill(numbers == high, low))  # Some may have been rounded up.


@decomposes(aten.normal_.default)
def _normal(x: Tensor, mean: float, std: float, *, generator: Generator | None) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    return x.copy_(_wide_like(x).normal_(mean, std, generator=generator))


@decomposes(aten.bernoulli_.float)
def _bernoulli(x: Tensor, p: float, *, generator: Generator | None) -> Any:
    if not 0 <= p <= 1 or x.is_complex():
        return NotImplemented
    return x.copy_(_wide_like(x).uniform_(generator=generator) < p)


@decomposes(getattr(aten.random_, "from"))
def _integers(x: Tensor, low: int, high: int | None, *, generator: Generator | None) -> Any:
    if x.dtype != torch.int32 or high is None or not -(2**31) <= low < high <= 2**31:
        return NotImplemented
    return x.copy_(x.new_empty(x.shape, dtype=torch.int64).random_(low, high, generator=generator))


@decomposes(aten.exponential_.default)
def _exponential(x: Tensor, rate: float, *, generator: Generator | None) -> Any:
    if not rate > 0 or not x.is_floating_point():
        return NotImplemented
    numbers = _wide_like(x).uniform_(generator=generator).neg().log1p() / -rate
    return x.copy_(numbers.clamp_min(torch.finfo(x.dtype).tiny))  # Samplers divide by them.


@decomposes(aten.randperm.generator_out)
def _randperm(count: int, *, generator: Generator | None, out: Tensor) -> Any:
    if out.dtype != torch.int64 or (out.shape != (count,) and out.numel() != 0):
        return NotImplemented
    order = out.new_empty(count).random_(0, 2**62, generator=generator).argsort(stable=True)
    return out.resize_(count).copy_(order)


@decomposes(aten.multinomial.default)
def _multinomial(
    weights: Tensor, count: int, replaces: bool, *, generator: Generator | None
) -> Any:
    if not weights.is_floating_point() or weights.dim() not in (1, 2) or (replaces and count != 1):
        return NotImplemented
    are_valid = ((weights >= 0) & (weights < torch.inf)).all() & (weights.sum(-1) > 0).all()
    if not 1 <= count <= weights.shape[-1] or not are_valid:
        return NotImplemented
    # Each class has a clock that runs as fast as its weight, and the first to ring are drawn.
    speeds = weights / _wide_like(weights).exponential_(generator=generator)
    return speeds.argmax(-1, keepdim=True) if count == 1 else speeds.topk(count).indices
