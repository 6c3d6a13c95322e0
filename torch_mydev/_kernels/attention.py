"""Attention in terms of products. Unlike a fused kernel, it holds all the scores at once."""

from typing import Any

import torch
from torch import Tensor

from torch_mydev._kernels.table import aten, decomposes


def _per_head(query: Tensor, *others: Tensor) -> list[Tensor]:
    """All in float32 or wider, with a key and a value for each head of the query."""
    wide = torch.promote_types(query.dtype, torch.float32)
    return [
        x.to(wide).unsqueeze(2).expand(-1, -1, query.shape[1] // x.shape[1], -1, -1).flatten(1, 2)
        for x in (query, *others)
    ]


def _scores(
    query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None, scale: float
) -> Tensor:
    scores = (query @ key.mT).mul_(scale)
    if mask is not None:
        scores += mask
    if is_causal:
        rows, columns = (torch.arange(size, device=query.device) for size in scores.shape[-2:])
        scores = torch.where(columns > rows[:, None], -torch.inf, scores)
    return scores


def _is_valid(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, mask: Tensor | None
) -> bool:
    return (
        dropout == 0
        and query.is_floating_point()
        and query.dtype == key.dtype == value.dtype
        and query.dim() == key.dim() == 4
        and key.shape == value.shape
        and query.shape[0] == key.shape[0]
        and query.shape[3] == key.shape[3]
        and key.numel() != 0
        and query.shape[1] % key.shape[1] == 0
        and (mask is None or (mask.dtype in (query.dtype, torch.float32) and mask.dim() in (2, 4)))
    )


@decomposes(aten._scaled_dot_product_flash_attention_for_cpu.default)
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None,
    scale: float | None,
) -> Any:
    if not _is_valid(query, key, value, dropout, attn_mask):
        return NotImplemented
    q, k, v = _per_head(query, key, value)
    scores = _scores(q, k, is_causal, attn_mask, q.shape[3] ** -0.5 if scale is None else scale)
    top = scores.amax(-1, keepdim=True)
    # A query that sees no key gets zeros.
    is_blind = top == -torch.inf
    top = torch.where(is_blind, 0, top)
    weights = scores.sub_(top).exp_()
    total = torch.where(is_blind, 1, weights.sum(-1, keepdim=True))
    return (weights @ v).div_(total), (top + total.log()).squeeze(-1)


@decomposes(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def _backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None,
    scale: float | None,
) -> Any:
    if not _is_valid(query, key, value, dropout, attn_mask):
        return NotImplemented
    q, k, v, grad, output = _per_head(query, key, value, grad, output)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    weights = _scores(q, k, is_causal, attn_mask, scale).sub_(logsumexp.unsqueeze(-1)).exp_()
    grad_scores = (
        (grad @ v.mT).sub_((grad * output).sum(-1, keepdim=True)).mul_(weights).mul_(scale)
    )

    def per_key(x: Tensor) -> Tensor:
        return x if x.shape == key.shape else x.unflatten(1, (key.shape[1], -1)).sum(2)

    return grad_scores @ k, per_key(grad_scores.mT @ q), per_key(weights.mT @ grad)
