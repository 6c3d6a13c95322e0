"""Memory-efficient attention. Its rules are those of ATen/native/transformers/cuda/attention.cu."""

from typing import Any

import torch
from torch import Tensor

from torch_mydev._tools.as_cuda.kernels.attention.formula import Problem, attend, attend_backward
from torch_mydev._tools.as_cuda.kernels.attention.operands import (
    HALVES,
    check,
    heads_first,
    new_seed,
)
from torch_mydev._tools.as_cuda.kernels.host import implement, is_at_least, require
from torch_mydev._tools.as_cuda.rules import scratch

_CAUSAL_FROM_END = 2  # Of CustomMaskType, in which 0 is no mask and 1 is causal from the start.


def install() -> None:
    implement("_efficient_attention_forward.default", _forward)
    implement("_efficient_attention_backward.default", _backward)
    implement("_scaled_dot_product_efficient_attention.default", _dense)
    implement("_scaled_dot_product_efficient_attention_backward.default", _dense_backward)


def _problem(
    operands: tuple[Tensor, Tensor, Tensor],
    bias: Tensor | None,
    starts: tuple[Tensor | None, Tensor | None],
    seed: Tensor,
    dropout: float,
    mask_type: int,
    *,
    scale: float | None = None,
    seqlen_k: Tensor | None = None,
    window_size: int | None = None,
    num_splits_key: int | None = None,
    shared_storage_dqdkdv: bool = False,
) -> Problem:
    query, key, value = map(heads_first, operands)
    return Problem(
        *(query, key, value, bias, seed if dropout else None, dropout, scale),
        *((window_size or 0) - 1, 0 if mask_type else -1, mask_type == _CAUSAL_FROM_END),
        *(*starts, seqlen_k),
    )


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    max_queries: int | None,
    max_keys: int | None,
    dropout: float,
    mask_type: int,
    wants_lse: bool = False,
    **options: Any,
) -> tuple[Any, ...]:
    dtypes = (torch.float32, *HALVES[: 1 + is_at_least((8, 0))])
    require(query.dtype in dtypes, "cutlassF: no kernel found to launch!")
    seed, starts = new_seed(query, dropout), (query_starts, key_starts)
    problem = _problem((query, key, value), bias, starts, seed, dropout, mask_type, **options)
    check(problem)
    batch, queries, heads, _ = query.shape
    if bias is not None:
        require(bias.dtype == query.dtype, "invalid dtype for bias - should match query's dtype")
        require(bias.shape == (batch, heads, queries, key.size(1)), "attn_bias: wrong shape")
        require(query_starts is None, "cu seqlen + bias not supported")
    out = query.new_empty(batch, queries, heads, value.size(3))
    if query_starts is not None:
        require(max_queries is not None, "max_seqlen_q is required when passing cu_seqlens_q")
        batch, queries = len(query_starts) - 1, max_queries or 0
    lse = query.new_empty(batch, heads, (queries + -queries % 32) * wants_lse, dtype=torch.float32)
    attend(heads_first(out), lse, *problem)
    return out, lse, seed, seed.new_empty(()), queries, max_keys or key.size(1)


def _backward(
    grad: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    out: Tensor,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    max_queries: int,
    max_keys: int,
    lse: Tensor,
    dropout: float,
    seed: Tensor,
    offset: Tensor,
    mask_type: int,
    wants_grad_bias: bool,
    grads: tuple[Tensor, ...] = (),
    **options: Any,
) -> tuple[Tensor | None, ...]:
    if grad is None:
        return None, None, None, None
    require(lse.size(2) >= max_queries, "LSE is not correctly aligned (strideH)")
    operands, starts = (query, key, value), (query_starts, key_starts)
    problem = _problem(operands, bias, starts, seed, dropout, mask_type, **options)
    grads, grad_bias = grads or tuple(map(torch.empty_like, operands)), None
    if bias is not None and wants_grad_bias:
        *rows, keys = bias.shape
        grad_bias = bias.new_empty(*rows, keys + -keys % 16)[..., :keys]
    _use_scratch_of_backward(problem, grad)
    attend_backward(
        *map(heads_first, grads), grad_bias, heads_first(grad), heads_first(out), lse, *problem
    )
    return *grads, grad_bias


def _use_scratch_of_backward(problem: Problem, grad: Tensor) -> None:
    """From kernel_backward.h. It sums the queries' gradient in float32, in tiles."""
    batch, heads, queries, size = problem.query.shape
    widest, is_half = max(size, problem.value.size(3)), grad.dtype in HALVES
    if not is_half:  # The rows' sums come from a whole product.
        scratch.use(grad, [scratch.copy_of(grad), grad.nbytes])
    high, wide = (64, 64) if widest <= 64 else (128, 128 if is_half and widest <= 128 else 64)
    floats = -(-queries // high) * -(-size // wide) * (high * wide + 4)
    if is_half and widest > 128:  # Those of the keys and values too.
        splits = max(1, min(-(-problem.key.size(2) // wide), 200 // max(1, batch * heads)))
        floats += 2 * splits * wide * scratch.round_up(widest, high)
    rows = 4 * batch * heads
    scratch.use(grad, [scratch.copy_of(grad), rows * queries, rows * floats])


def _dense(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    wants_lse: bool,
    dropout: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    out, *rest, _, _ = _forward(
        query, key, value, bias, None, None, None, None, dropout, is_causal, wants_lse, scale=scale
    )
    return out.transpose(1, 2), *rest


def _dense_backward(
    grad: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    out: Tensor,
    lse: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout: float,
    wanted: list[bool],
    is_causal: bool = False,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    if grad is None:
        return None, None, None, None
    grad, query, key, value, out = (x.transpose(1, 2) for x in (grad, query, key, value, out))
    grads = tuple(x.new_empty(x.shape) for x in (query, key, value))
    *_, grad_bias = _backward(
        *(grad, query, key, value, bias, out, None, None, query.size(1), key.size(1)),
        *(lse, dropout, seed, offset, is_causal, wanted[3], grads),
        scale=scale,
    )
    return *(x.transpose(1, 2) for x in grads), grad_bias
