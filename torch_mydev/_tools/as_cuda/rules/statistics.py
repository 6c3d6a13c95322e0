"""CUDA's norms keep float32 statistics for halves, and batch norm keeps them in eval too."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from torch_mydev._tools.as_cuda.dtypes import HALVES
from torch_mydev._tools.as_cuda.rules.intercept import (
    Rule,
    by_name,
    intercept,
    on_host,
    run_on_host,
)

aten = torch.ops.aten


def install() -> None:
    run_on_host(aten.native_layer_norm.default, _layer_norm, HALVES)
    intercept(aten.native_batch_norm.default, _batch_norm)
    for op in (aten.native_layer_norm_backward, aten.native_batch_norm_backward):
        run_on_host(op.default, _backward, HALVES)


def _wide(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALVES else value


def _layer_norm(op: OpOverload, input: Tensor, shape: Any, *rest: Any) -> tuple[Tensor, ...]:
    for parameter in rest[:2]:
        if parameter is not None and parameter.dtype != input.dtype:
            return op(input, shape, *rest)  # type: ignore[no-any-return]
    output, *statistics = op(input.float(), shape, *map(_wide, rest))
    return output.to(input.dtype), *statistics


def _batch_norm(proceed: Rule, input: Tensor, *rest: Any) -> Any:
    """The device's own kernel does so in training, unless all that it is given is in halves."""
    dtypes = {vector.dtype for vector in rest[:4] if vector is not None}
    is_all_half = input.dtype in HALVES and dtypes <= {input.dtype}
    is_eval = not rest[4] and rest[2] is not None and rest[3] is not None
    return (_normalize_batch if is_all_half or is_eval else proceed)(input, *rest)


@on_host(
    "(Tensor input, Tensor? weight, Tensor? bias, Tensor(a!)? mean, Tensor(b!)? variance, "
    "bool training, float momentum, float eps) -> (Tensor, Tensor, Tensor)"
)
def _normalize_batch(input: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *vectors, training, _, eps = wide = list(map(_wide, rest))
    is_all_half = not any(v is not None and v.dtype != input.dtype for v in rest[:4])
    output, *statistics = torch.native_batch_norm(_wide(input) if is_all_half else input, *wide)
    if not training:
        return output.to(input.dtype), vectors[2].clone(), (vectors[3] + eps).rsqrt()
    for running, updated in zip(rest[2:4], vectors[2:], strict=True):
        if running is not updated:
            running.copy_(updated)
    return output.to(input.dtype), *statistics


def _backward(op: OpOverload, *args: Any) -> tuple[Tensor | None, ...]:
    given = by_name(op, args, {})
    input, weight = given["input"], given["weight"]
    likes = (input, *[input if weight is None else weight] * 2)
    grads = zip(op(*map(_wide, args)), likes, strict=True)
    return tuple(None if grad is None else grad.to(like.dtype) for grad, like in grads)
