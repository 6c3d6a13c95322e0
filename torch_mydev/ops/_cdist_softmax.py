"""softmax(scale * cdist(a, b, p)), with no N x M matrix saved."""

import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from torch_mydev._autocast import no_autocast
from torch_mydev.ops._distances import Distances, Tile


def cdist_softmax(
    a: torch.Tensor, b: torch.Tensor, p: float = 2.0, scale: float = 1.0
) -> torch.Tensor:
    """`softmax(scale * cdist(a, b, p), -1)`, for `a` of [..., N, D] and `b` of [..., M, D]."""
    batch, dtype, (a, b) = _prepare("cdist_softmax", p, scale, a=a, b=b)
    result: torch.Tensor = _Softmax.apply(a, b, float(p), float(scale), dtype)
    return result.view(*batch, *result.shape[1:])


def cdist_softmax_matmul(
    a: torch.Tensor, b: torch.Tensor, v: torch.Tensor, p: float = 2.0, scale: float = 1.0
) -> torch.Tensor:
    """`cdist_softmax(a, b, p, scale) @ v`, for `v` of [..., M, E]."""
    batch, dtype, (a, b, v) = _prepare("cdist_softmax_matmul", p, scale, a=a, b=b, v=v)
    if v.shape[1] != b.shape[1]:
        raise ValueError(f"cdist_softmax_matmul: v has {v.shape[1]} rows, but b has {b.shape[1]}")
    result: torch.Tensor = _Matmul.apply(a, b, float(p), float(scale), v)
    return result.view(*batch, *result.shape[1:]).to(dtype)


def cdist_softmax_topk(
    a: torch.Tensor, b: torch.Tensor, k: int, p: float = 2.0, scale: float = 1.0
) -> tuple[torch.Tensor, torch.Tensor]:
    """`cdist_softmax(a, b, p, scale).topk(k)`: each row's k largest values, and their columns."""
    batch, dtype, (a, b) = _prepare("cdist_softmax_topk", p, scale, a=a, b=b)
    if not isinstance(k, numbers.Integral) or not 0 <= k <= b.shape[1]:
        raise ValueError(
            f"cdist_softmax_topk: k must be an integer from 0 to {b.shape[1]}, not {k!r}"
        )
    values, indices = _TopK.apply(a, b, float(p), float(scale), int(k))
    shape = (*batch, *values.shape[1:])
    return values.view(shape).to(dtype), indices.view(shape)


def _prepare(
    op: str, p: float, scale: float, **tensors: torch.Tensor
) -> tuple[torch.Size, torch.dtype, list[torch.Tensor]]:
    """Gives the batch shape, the result's dtype, and the tensors as [B, rows, columns]."""
    for name, number in (("p", p), ("scale", scale)):
        if not isinstance(number, numbers.Real):
            raise TypeError(f"{op}: {name} must be a number, not {type(number).__name__}")
    if not p >= 0:
        raise ValueError(f"{op}: p must be 0 or more, not {p}")
    if not math.isfinite(scale):
        raise ValueError(f"{op}: scale must be finite, not {scale}")

    a = tensors["a"]
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point():
            raise TypeError(f"{op}: {name} must be a floating-point tensor")
        if tensor.dim() < 2:
            raise ValueError(f"{op}: {name} needs 2 or more dimensions, but has {tensor.dim()}")
        if tensor.device != a.device:
            raise RuntimeError(
                f"{op}: Expected all tensors to be on the same device, but a is on {a.device} "
                f"and {name} on {tensor.device}"
            )
    if a.shape[-1] != tensors["b"].shape[-1]:
        raise ValueError(f"{op}: a has {a.shape[-1]} features, but b has {tensors['b'].shape[-1]}")
    try:
        batch = torch.broadcast_shapes(*(tensor.shape[:-2] for tensor in tensors.values()))
    except RuntimeError:
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(f"{op}: the batch dimensions do not broadcast: {shapes}") from None

    # Autocast runs cdist and softmax in float32.
    autocast = torch.is_autocast_enabled(a.device.type)
    wide = {name: torch.promote_types(t.dtype, torch.float32) for name, t in tensors.items()}
    dtypes = wide if autocast else {name: tensor.dtype for name, tensor in tensors.items()}
    if len(set(dtypes.values())) > 1:
        raise TypeError(f"{op}: the tensors must have one dtype, but have {dtypes}")
    flat = [
        t.to(wide["a"]).expand(*batch, -1, -1).reshape(batch.numel(), *t.shape[-2:])
        for t in tensors.values()
    ]
    return batch, dtypes["a"], flat


def _forward(
    ctx: Any, a: torch.Tensor, b: torch.Tensor, p: float, scale: float
) -> Iterator[tuple[Tile, torch.Tensor]]:
    """Each tile, with its probabilities."""
    ctx.p, ctx.scale = p, scale
    distances = Distances(a, b, p)
    for tile in distances.tiles():
        yield tile, distances.compute(tile)[0].mul_(scale).softmax(2)


def _backward(
    ctx: Any,
    a: torch.Tensor,
    b: torch.Tensor,
    grad_of: Callable[[Tile, torch.Tensor], torch.Tensor],
) -> tuple[torch.Tensor, torch.Tensor]:
    """`grad_of` takes a tile and its probabilities, and returns their gradient."""
    with no_autocast(a):
        distances = Distances(a, b, ctx.p)
        for tile in distances.tiles():
            values, method = distances.compute(tile)
            probabilities = (values * ctx.scale).softmax(2)
            grad = torch._softmax_backward_data(
                grad_of(tile, probabilities), probabilities, 2, a.dtype
            )
            del probabilities
            if any(ctx.needs_input_grad[:2]):
                distances.add_gradient(tile, method, values, grad)
        grad_a, grad_b = distances.gradients()
        return grad_a.mul_(ctx.scale), grad_b.mul_(ctx.scale)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, a: torch.Tensor, b: torch.Tensor, p: float, scale: float, dtype: torch.dtype
    ) -> torch.Tensor:
        ctx.save_for_backward(a, b)
        result = a.new_empty(*a.shape[:2], b.shape[1], dtype=dtype)
        with no_autocast(a):
            for tile, probabilities in _forward(ctx, a, b, p, scale):
                result[tile] = probabilities
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        a, b = ctx.saved_tensors
        return *_backward(ctx, a, b, lambda tile, _: grad[tile].to(a.dtype)), None, None, None


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, a: torch.Tensor, b: torch.Tensor, p: float, scale: float, v: torch.Tensor
    ) -> torch.Tensor:
        ctx.save_for_backward(a, b, v)
        result = a.new_zeros(*a.shape[:2], v.shape[2])
        with no_autocast(a):
            for tile, probabilities in _forward(ctx, a, b, p, scale):
                result[tile] = probabilities @ v[tile[0]]
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        a, b, v = ctx.saved_tensors
        grad = grad.contiguous()
        grad_v = v.new_zeros(v.shape) if ctx.needs_input_grad[4] else None

        def grad_of(tile: Tile, probabilities: torch.Tensor) -> torch.Tensor:
            if grad_v is not None:
                grad_v[tile[0]].baddbmm_(probabilities.mT, grad[tile])
            return torch.bmm(grad[tile], v[tile[0]].mT)

        return *_backward(ctx, a, b, grad_of), None, None, grad_v


class _TopK(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, a: torch.Tensor, b: torch.Tensor, p: float, scale: float, k: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        values = a.new_empty(*a.shape[:2], k)
        indices = torch.empty_like(values, dtype=torch.int64)
        with no_autocast(a):
            for tile, probabilities in _forward(ctx, a, b, p, scale):
                values[tile], indices[tile] = probabilities.topk(k)
        ctx.save_for_backward(a, b, indices)
        ctx.mark_non_differentiable(indices)
        return values, indices

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        a, b, indices = ctx.saved_tensors

        def grad_of(tile: Tile, probabilities: torch.Tensor) -> torch.Tensor:
            return torch.zeros_like(probabilities).scatter_(2, indices[tile], grad[tile])

        return *_backward(ctx, a, b, grad_of), None, None, None
