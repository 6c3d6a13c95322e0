"""cuDNN's attention. Its ops take the heads before the length, unless the lengths vary."""

from typing import Any

import torch
from torch import Tensor

from torch_mydev._tools.as_cuda.kernels.attention.formula import Problem, attend, attend_backward
from torch_mydev._tools.as_cuda.kernels.attention.operands import (
    HALVES,
    check,
    for_each_head,
    heads_first,
    new_seed,
)
from torch_mydev._tools.as_cuda.kernels.host import implement, is_at_least, require
from torch_mydev._tools.as_cuda.rules import scratch


def install() -> None:
    implement("_cudnn_attention_forward.default", _forward)
    implement("_cudnn_attention_backward.default", _backward)
    implement("_scaled_dot_product_cudnn_attention.default", _dense)
    implement("_scaled_dot_product_cudnn_attention_backward.default", _backward)


def _as_batch(tensor: Tensor) -> Tensor:
    return heads_first(tensor) if tensor.dim() == 3 else tensor


def _problem(
    operands: tuple[Tensor, Tensor, Tensor],
    bias: Tensor | None,
    starts: tuple[Tensor | None, Tensor | None],
    seed: Tensor,
    dropout: float,
    is_causal: bool,
    scale: float | None,
) -> Problem:
    query, key, value = map(_as_batch, operands)
    bias = None if bias is None else bias.expand(*query.shape[:3], key.size(2))
    return Problem(
        *(query, key, value, bias, seed if dropout else None, dropout, scale),
        *(-1, 0 if is_causal else -1, False, *starts),
    )


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    max_queries: int,
    max_keys: int,
    wants_lse: bool,
    dropout: float = 0.0,
    is_causal: bool = False,
    wants_debug_mask: bool = False,
    scale: float | None = None,
) -> tuple[Any, ...]:
    # ATen/native/transformers/cuda/sdp_utils.cpp
    require(
        is_at_least((8, 0)) and query.dtype in HALVES,
        "cuDNN attention needs float16 or bfloat16, and compute capability 8.0 or higher",
    )
    seed, starts = new_seed(query, dropout), (query_starts, key_starts)
    problem = _problem((query, key, value), bias, starts, seed, dropout, is_causal, scale)
    check(problem, wants_debug_mask)
    if query.size(-1) == value.size(-1):
        out = torch.empty_like(query)
    else:
        order = sorted(range(query.dim()), key=query.stride, reverse=True)
        shape = (*query.shape[:-1], value.size(-1))
        out = torch.empty_permuted(shape, order, dtype=query.dtype, device=query.device)
    lse = query.new_empty(problem.query.shape[:3], dtype=torch.float32)
    attend(_as_batch(out), lse, *problem)
    lse = lse[..., None] if query_starts is None else lse[0]
    return out, lse, *starts, max_queries, max_keys, seed, seed.new_empty(()), None


def _dense(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, *args: Any, **options: Any
) -> tuple[Any, ...]:
    lengths = query.size(2), key.size(2)
    return _forward(query, key, value, bias, None, None, *lengths, *args, **options)


def _backward(
    grad: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    seed: Tensor,
    offset: Tensor,
    bias: Tensor | None,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    max_queries: int,
    max_keys: int,
    dropout: float,
    is_causal: bool,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    if grad is None:
        return None, None, None
    operands, starts = (query, key, value), (query_starts, key_starts)
    problem = _problem(operands, bias, starts, seed, dropout, is_causal, scale)
    grads = tuple(map(torch.empty_like, operands))
    # Its workspace has at least the queries' gradient and a sum for each row, in float32.
    scratch.use(query, [4 * (query.numel() + lse.numel()) + sum(for_each_head(problem))])
    lse = lse.reshape(problem.query.shape[:3])
    attend_backward(*map(_as_batch, grads), None, _as_batch(grad), _as_batch(out), lse, *problem)
    return grads
