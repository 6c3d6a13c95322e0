"""What all of CUDA's fused attention kernels compute, in float32 on the host."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_mydev._tools.as_cuda.rules.intercept import on_host

_BLOCK_SCORES = 1 << 22  # About how many scores exist at a time.


class Problem(NamedTuple):
    query: Tensor  # (batch, heads, length, size), as are the next two.
    key: Tensor
    value: Tensor
    bias: Tensor | None = None  # (batch, heads, queries, keys)
    seed: Tensor | None = None  # Backward draws the dropout mask from it again.
    dropout: float = 0.0
    scale: float | None = None
    # How far before and after its diagonal a query sees, if not negative.
    left: int = -1
    right: int = -1
    from_end: bool = False  # Whether the diagonal ends in the last key, or starts in the first.
    # With these, the batch has one entry, in which the sequences follow one another.
    query_starts: Tensor | None = None
    key_starts: Tensor | None = None
    key_counts: Tensor | None = None
    pages: Tensor | None = None  # For each sequence, the entries of the key's batch that hold it.
    slopes: Tensor | None = None  # Of ALiBi, for each head, or each sequence and head.


_PROBLEM = (
    "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? seed, float dropout, "
    "float? scale, int left, int right, bool from_end, Tensor? query_starts, Tensor? key_starts, "
    "Tensor? key_counts, Tensor? pages, Tensor? slopes"
)


class _Part(NamedTuple):
    """A dense float32 problem, and where it lies in the whole."""

    problem: Problem
    rows: slice
    columns: slice
    lse: Tensor


@on_host(f"(Tensor(a!) out, Tensor(b!) lse, {_PROBLEM}) -> ()")
def attend(out: Tensor, lse: Tensor, *fields: Any) -> None:
    """`lse` gets each row's log-sum-exp, unless it is empty."""
    whole = Problem(*fields)
    generator = _generator(whole)
    lse.zero_()
    if whole.query_starts is not None:
        out.zero_()
    for problem, rows, _, sums in _parts(whole, lse):
        if _suits_the_cpus_kernel(problem):
            result, logs = torch._scaled_dot_product_flash_attention_for_cpu(
                *problem[:3], 0.0, problem.right == 0, attn_mask=problem.bias, scale=problem.scale
            )
        else:
            result, logs = _forward(_ungrouped(problem), generator)
        out[:, :, rows] = result
        if lse.numel():
            sums.copy_(logs)


@on_host(
    "(Tensor(a!) grad_query, Tensor(b!) grad_key, Tensor(c!) grad_value, Tensor(d!)? grad_bias, "
    f"Tensor grad, Tensor out, Tensor lse, {_PROBLEM}) -> ()"
)
def attend_backward(
    grad_query: Tensor,
    grad_key: Tensor,
    grad_value: Tensor,
    grad_bias: Tensor | None,
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    *fields: Any,
) -> None:
    whole = Problem(*fields)
    generator = _generator(whole)
    if whole.query_starts is not None:
        for gradient in (grad_query, grad_key, grad_value):
            gradient.zero_()
    for problem, rows, columns, sums in _parts(whole, lse):
        given, result = grad[:, :, rows].float(), out[:, :, rows].float()
        if grad_bias is None and _suits_the_cpus_kernel(problem):
            grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
                *(given, *problem[:3], result, sums, 0.0, problem.right == 0),
                attn_mask=problem.bias,
                scale=problem.scale,
            )
        else:
            grads = _backward(_ungrouped(problem), generator, given, result, sums, grad_bias)
        grad_query[:, :, rows] = grads[0]
        for gradient, part in ((grad_key, grads[1]), (grad_value, grads[2])):
            if part.size(1) != gradient.size(1):
                part = part.unflatten(1, (gradient.size(1), -1)).sum(2)
            gradient[:, :, columns] = part


def _generator(problem: Problem) -> torch.Generator | None:
    if problem.seed is None:
        return None
    return torch.Generator("cpu").manual_seed(int(problem.seed.flatten()[0].item()))


def _parts(whole: Problem, lse: Tensor) -> Iterator[_Part]:
    whole = whole._replace(
        query=whole.query.float(),
        bias=None if whole.bias is None else whole.bias.float(),
        scale=1 / math.sqrt(whole.query.size(3)) if whole.scale is None else whole.scale,
    )
    if whole.query_starts is None:
        dense = whole._replace(key=whole.key.float(), value=whole.value.float())
        yield _Part(dense, slice(None), slice(None), lse[..., : whole.query.size(2)])
        return
    for i, (top, bottom) in enumerate(itertools.pairwise(whole.query_starts.tolist())):
        columns, key, value = _keys_of(whole, i)
        rows, slopes = slice(top, bottom), whole.slopes
        if slopes is not None and slopes.dim() == 2:
            slopes = slopes[i]
        problem = whole._replace(
            query=whole.query[:, :, rows], key=key.float(), value=value.float(), slopes=slopes
        )
        # The flash kernel lays out the sums as the queries are. The efficient one has a batch.
        sums = lse[..., rows] if len(lse) == 1 else lse[i : i + 1, :, : bottom - top]
        if bottom > top and key.size(2):
            yield _Part(problem, rows, columns, sums)


def _keys_of(whole: Problem, i: int) -> tuple[slice, Tensor, Tensor]:
    key, value, starts = whole.key, whole.value, whole.key_starts
    first, last = (0, 0) if starts is None else starts[i : i + 2].tolist()
    count = last - first if whole.key_counts is None else int(whole.key_counts[i])
    if whole.pages is not None:
        first, pages = 0, whole.pages[i, : math.ceil(count / key.size(2))]
        key, value = (x[pages].transpose(0, 1).flatten(1, 2)[None] for x in (key, value))
    columns = slice(first, first + count)
    return columns, key[:, :, columns], value[:, :, columns]


def _suits_the_cpus_kernel(problem: Problem) -> bool:
    query, key, value = problem[:3]
    is_shifted = problem.from_end and query.size(2) != key.size(2)
    return (
        not problem.dropout
        and problem.slopes is None
        and problem.left < 0
        and (problem.right < 0 or (problem.right == 0 and not is_shifted))
        and key.shape == value.shape
        and query.stride(3) == key.stride(3) == value.stride(3) == 1
    )


def _ungrouped(problem: Problem) -> Problem:
    heads = problem.query.size(1)
    key, value = (
        x if x.size(1) == heads else x.repeat_interleave(heads // x.size(1), 1)
        for x in problem[1:3]
    )
    return problem._replace(
        query=problem.query.contiguous(), key=key.contiguous(), value=value.contiguous()
    )


def _blocks(
    problem: Problem, generator: torch.Generator | None
) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
    """Some rows, their scores, and the factors by which dropout multiplies their weights."""
    (batch, heads, queries, _), keys = problem.query.shape, problem.key.size(2)
    height = max(64, _BLOCK_SCORES // (batch * heads * keys))
    for top in range(0, queries, height):
        rows = slice(top, top + height)
        scores = (problem.query[:, :, rows] @ problem.key.mT).mul_(problem.scale or 0)
        if problem.bias is not None:
            scores += problem.bias[:, :, rows]
        if max(problem.left, problem.right) >= 0 or problem.slopes is not None:
            diagonal = torch.arange(queries, device="cpu")[rows, None]
            ahead = (
                torch.arange(keys, device="cpu") - diagonal - (keys - queries) * problem.from_end
            )
            if problem.slopes is not None:
                scores -= problem.slopes[..., None, None] * ahead.abs()
            for limit, distance in ((problem.left, -ahead), (problem.right, ahead)):
                if limit >= 0:
                    scores += torch.where(distance > limit, -math.inf, 0.0)
        yield rows, scores, _kept(scores, problem.dropout, generator) if generator else None


def _kept(scores: Tensor, dropout: float, generator: torch.Generator) -> Tensor:
    # Four 16-bit numbers per draw are several times as fast as bernoulli_().
    draws = scores.new_empty((scores.numel() + 3) // 4, dtype=torch.int64)
    draws.random_(-(1 << 63), None, generator=generator)
    numbers = draws.view(torch.int16)[: scores.numel()].view_as(scores).float()
    return numbers.ge_(dropout * 65536 - 32768).mul_(1 / (1 - dropout) if dropout < 1 else 0)


def _forward(problem: Problem, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
    outs, sums = [], []
    for _, scores, kept in _blocks(problem, generator):
        # A row that sees no key gives zeros.
        largest = scores.amax(-1, keepdim=True)
        largest.masked_fill_(largest.isneginf(), 0)
        weights = scores.sub_(largest).exp_()
        total = weights.sum(-1, keepdim=True).clamp_min_(1)
        outs.append((weights if kept is None else weights.mul_(kept)) @ problem.value / total)
        sums.append(total.log_().add_(largest).squeeze(-1))
    return torch.cat(outs, 2), torch.cat(sums, 2)


def _backward(
    problem: Problem,
    generator: torch.Generator | None,
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_bias: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = problem[:3]
    grad_query, grad_key, grad_value = map(torch.zeros_like, (query, key, value))
    grad = grad.contiguous()
    expected = (grad * out).sum(-1, keepdim=True)
    for rows, scores, kept in _blocks(problem, generator):
        weights = scores.sub_(lse[:, :, rows, None]).exp_()
        grad_weights = grad[:, :, rows] @ value.mT
        if kept is not None:
            grad_weights *= kept
        grad_value += (weights if kept is None else kept.mul_(weights)).mT @ grad[:, :, rows]
        grad_scores = grad_weights.sub_(expected[:, :, rows]).mul_(weights)
        if grad_bias is not None:
            grad_bias[:, :, rows] = grad_scores
        grad_query[:, :, rows] = grad_scores @ key
        grad_key += grad_scores.mT @ query[:, :, rows]
    return grad_query.mul_(problem.scale or 0), grad_key.mul_(problem.scale or 0), grad_value
