"""Flash attention, by the rules of ATen/native/transformers/cuda/flash_attn/flash_api.cpp."""

from typing import Any

import torch
from torch import Tensor

from torch_mydev._tools.as_cuda import card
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
    implement("_flash_attention_forward.default", _forward)
    implement("_flash_attention_forward_no_dropout_inplace.default", _forward_in_place)
    implement("_flash_attention_backward.default", _backward)
    implement("_scaled_dot_product_flash_attention.default", _dense)
    implement("_scaled_dot_product_flash_attention_backward.default", _dense_backward)


def _problem(
    operands: tuple[Tensor, Tensor, Tensor],
    starts: tuple[Tensor | None, Tensor | None],
    seed: Tensor,
    dropout: float,
    is_causal: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Problem:
    query, key, value = map(heads_first, operands)
    left, right = (-1 if side is None else side for side in (window_size_left, window_size_right))
    return Problem(
        *(query, key, value, None, seed if dropout else None, dropout, scale),
        *(left, 0 if is_causal else right, True),
        *(*starts, seqused_k, block_table, alibi_slopes),
    )


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    max_queries: int,
    max_keys: int,
    dropout: float,
    is_causal: bool,
    wants_debug_mask: bool,
    *,
    out: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, ...]:
    require(is_at_least((8, 0)), "FlashAttention only supports Ampere GPUs or newer.")
    require(query.dtype in HALVES, "FlashAttention only support fp16 and bf16 data type")
    size = query.size(-1)
    require(size <= 256, "FlashAttention forward only supports head dimension at most 256")
    require(size % 8 == 0, "head_size should be a multiple of 8")
    require(key.shape == value.shape, "key and value must have the same shape")
    require(
        query.stride(-1) == key.stride(-1) == value.stride(-1) == 1,
        "Input tensor must have contiguous last dimension",
    )
    seed = new_seed(query, dropout, (2,)).view(torch.uint64)
    starts = query_starts, key_starts
    problem = _problem((query, key, value), starts, seed, dropout, is_causal, **options)
    check(problem, wants_debug_mask)
    out = torch.empty_like(query) if out is None else out
    lse = query.new_empty(problem.query.shape[:3], dtype=torch.float32)
    attend(heads_first(out), lse, *problem)
    return out, lse if query_starts is None else lse[0], seed, seed.new_empty(()), out.new_empty(0)


def _forward_in_place(out: Tensor, query: Tensor, *args: Any, **options: Any) -> Tensor:
    require((out.shape, out.dtype) == (query.shape, query.dtype), "out must be like the query")
    return _forward(query, *args, out=out, **options)[1]


def _backward(
    grad: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    max_queries: int,
    max_keys: int,
    dropout: float,
    is_causal: bool,
    seed: Tensor,
    unused: Tensor,
    **options: Any,
) -> tuple[Tensor | None, ...]:
    if grad is None:
        return None, None, None
    operands = query, key, value
    problem = _problem(operands, (query_starts, key_starts), seed, dropout, is_causal, **options)
    if card.gpu:
        grad, out = grad.contiguous(), out.contiguous()
    grads = tuple(map(torch.empty_like, operands))
    batch, heads, queries, size = problem.query.shape
    rows = 4 * batch * heads * scratch.round_up(queries, 128)  # Bytes, for a float32 in each.
    sums = rows * scratch.round_up(size, 32 if size <= 128 else 64)  # The queries' gradient.
    scratch.use(query, [rows, sums, *for_each_head(problem)])
    lse = lse[None] if lse.dim() == 2 else lse
    attend_backward(
        *map(heads_first, grads), None, heads_first(grad), heads_first(out), lse, *problem
    )
    return grads


def _dense(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    is_causal: bool = False,
    wants_debug_mask: bool = False,
    scale: float | None = None,
) -> tuple[Any, ...]:
    lengths = query.size(2), key.size(2)
    operands: Any = (x.transpose(1, 2) for x in (query, key, value))
    arguments: Any = (*operands, None, None, *lengths, dropout, is_causal, wants_debug_mask)
    out = torch.empty_like(query)
    _, lse, *rest = _forward(*arguments, out=out.transpose(1, 2), scale=scale)
    return out, lse, None, None, *lengths, *rest


def _dense_backward(grad: Tensor | None, *args: Any, scale: float | None = None) -> Any:
    if grad is None:
        return None, None, None
    query, key, value, out, lse, _, _, *rest = args
    swapped = (x.transpose(1, 2) for x in (grad, query, key, value, out))
    arguments: Any = (*swapped, lse, None, None, *rest)
    grads: Any = _backward(*arguments, scale=scale)
    return tuple(x.transpose(1, 2) for x in grads)
