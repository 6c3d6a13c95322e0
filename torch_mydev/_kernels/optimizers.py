"""Fused Adam and AdamW, which `transformers.Trainer` asks for, in terms of pointwise ops."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_mydev._kernels.table import aten, decomposes


def _adam(
    is_decoupled: bool,
    params: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    largest_squares: list[Tensor],
    steps: list[Tensor],
    *,
    lr: Any,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> Any:
    lists = (params, grads, means, squares, steps)
    if (
        amsgrad
        or grad_scale is not None
        or found_inf is not None
        or {len(one) for one in lists} != {len(params)}
    ):
        return NotImplemented
    if (
        not params
        or params[0].dtype not in (torch.float32, torch.float64)
        or not all(
            x.dtype == params[0].dtype
            and x.shape == tensors[0].shape
            and x.numel()
            and aten.is_non_overlapping_and_dense(x)
            for tensors in zip(*lists[:4], strict=True)
            for x in tensors
        )
    ):
        return NotImplemented
    updates = []
    for param, grad, mean, square, step in zip(*lists, strict=True):
        grad = -grad if maximize else grad
        decayed = param * (1 - lr * weight_decay) if is_decoupled else param
        if not is_decoupled:
            grad = grad.add(param, alpha=weight_decay)
        new_mean = mean.lerp(grad, 1 - beta1)
        new_square = (square * beta2).addcmul_(grad, grad, value=1 - beta2)
        # 1 - beta ** step, without the rounding of a beta that is near 1.
        first, second = (
            -(step.to(param.dtype) * math.log(max(beta, 1e-30))).expm1() for beta in (beta1, beta2)
        )
        change = new_mean * (lr / first) / (new_square.sqrt() / second.sqrt() + eps)
        for old, new in ((param, decayed - change), (mean, new_mean), (square, new_square)):
            updates.append(
                (old, new if new.stride() == old.stride() else torch.empty_like(old).copy_(new))
            )
    # These are copies of bytes, which need no kernel.
    for old, new in updates:
        old.copy_(new)
    return None


decomposes(aten._fused_adam_.default, aten._fused_adam_.tensor_lr)(partial(_adam, False))
decomposes(aten._fused_adamw_.default, aten._fused_adamw_.tensor_lr)(partial(_adam, True))
