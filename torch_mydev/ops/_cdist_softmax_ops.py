"""The ops behind cdist_softmax and its kin."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_mydev._toolkit.autocast import no_autocast
from torch_mydev.ops._distances import Distances, Tile
from torch_mydev.ops._library import define

MaybeTensor = Tensor | None


class Call(NamedTuple):
    a: Tensor  # [B, N, D]
    b: Tensor  # [B, M, D]
    v: Any  # [B, M, E], or None.
    scales: Any  # [B, N, 1], or None.
    masks: Any  # [any, M or 1], or None.
    mask_rows: Any  # [B, N]: which of those each row has.
    form: str
    p: float
    scale: float
    squared: bool
    is_causal: bool
    exclude_self: bool
    period: int  # A row's place is its index modulo this.
    k: int
    dtype: torch.dtype  # Of the result.

    @property
    def is_masked(self) -> bool:
        return self.masks is not None or self.is_causal or self.exclude_self

    def factor(self, tile: Tile) -> Tensor | float:
        return self.scale if self.scales is None else self.scales[tile]

    def terms(self, tile: Tile) -> tuple[MaybeTensor, MaybeTensor]:
        """What is added to a tile's scores, and where they do not count."""
        added = hidden = None
        if self.masks is not None:
            mask = self.masks if len(self.masks) == 1 else self.masks[self.mask_rows[tile]]
            added, hidden = (mask, None) if mask.is_floating_point() else (None, ~mask)
        if self.is_causal or self.exclude_self:
            places = (
                torch.arange(self.a.shape[1], device=self.a.device)[tile[1], None] % self.period
            )
            columns = torch.arange(self.b.shape[1], device=self.a.device)
            beyond = (
                columns >= places + (not self.exclude_self) if self.is_causal else columns == places
            )
            hidden = beyond if hidden is None else hidden | beyond
        return added, hidden

    def scores(self, tile: Tile, distances: Tensor) -> Tensor:
        factor = self.factor(tile)
        scores = distances.square().mul_(factor) if self.squared else distances * factor
        added, hidden = self.terms(tile)
        scores = scores if added is None else scores.add_(added)
        return scores if hidden is None else scores.masked_fill_(hidden, -math.inf)

    def probabilities(self, scores: Tensor) -> Tensor:
        """A row in which nothing counts has zeros."""
        if not self.is_masked:
            return scores.softmax(2)
        return scores.softmax(2).masked_fill_(scores.amax(2, keepdim=True) == -math.inf, 0)

    def new_results(self) -> tuple[Tensor, Tensor]:
        width = {"softmax": self.b.shape[1], "softmax_topk": self.k, "logsumexp": 1}.get(self.form)
        values = self.a.new_empty(
            *self.a.shape[:2], self.v.shape[2] if width is None else width, dtype=self.dtype
        )
        return values, self.a.new_empty(*self.a.shape[:2], self.k, dtype=torch.int64)


def _cdist_softmax(
    a: Tensor,
    b: Tensor,
    v: MaybeTensor,
    scales: MaybeTensor,
    masks: MaybeTensor,
    mask_rows: MaybeTensor,
    form: str,
    p: float,
    scale: float,
    squared: bool,
    is_causal: bool,
    exclude_self: bool,
    period: int,
    k: int,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    call = Call(**locals())
    values, indices = call.new_results()
    if b.shape[1] == 0:
        return values.fill_(-math.inf if form == "logsumexp" else 0), indices
    with no_autocast(a):
        distances = Distances(a, b, p)
        for tile in distances.tiles():
            scores = call.scores(tile, distances.compute(tile)[0])
            if form == "logsumexp":
                values[tile] = scores.logsumexp(2, keepdim=True)
            elif form == "softmax_topk":
                # By score, since probabilities that underflow to 0 would tie.
                indices[tile] = scores.topk(k).indices
                values[tile] = call.probabilities(scores).gather(2, indices[tile])
            elif form == "softmax_matmul":
                values[tile] = call.probabilities(scores) @ call.v[tile[0]]
            else:
                values[tile] = call.probabilities(scores)
            del scores
    return values, indices


def _cdist_softmax_backward(
    a: Tensor,
    b: Tensor,
    v: MaybeTensor,
    scales: MaybeTensor,
    masks: MaybeTensor,
    mask_rows: MaybeTensor,
    form: str,
    p: float,
    scale: float,
    squared: bool,
    is_causal: bool,
    exclude_self: bool,
    period: int,
    k: int,
    dtype: torch.dtype,
    indices: Tensor,
    grad: Tensor,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the first five; an empty one where it is not wanted."""
    given = locals()
    call = Call(*(given[name] for name in Call._fields))
    grad_v, grad_scales, grad_masks = (
        a.new_zeros(tensor.shape if want else 0)
        for tensor, want in zip(call[2:5], wanted[2:], strict=True)
    )
    with no_autocast(a):
        distances = Distances(a, b, p, wanted[:2])
        for tile in distances.tiles():
            values, method = distances.compute(tile)
            probabilities, given_grad = (
                call.probabilities(call.scores(tile, values)),
                grad[tile].to(a.dtype),
            )
            if wanted[2]:
                grad_v[tile[0]].baddbmm_(probabilities.mT, given_grad)
            slopes = _grad_of_scores(call, tile, probabilities, given_grad, indices)
            if wanted[4]:
                rows = slopes.sum_to_size(*slopes.shape[:2], call.masks.shape[1]).flatten(0, 1)
                grad_masks.index_add_(0, call.mask_rows[tile].flatten(), rows)
            if wanted[3]:
                # A distance may be infinite where its slope is 0.
                grad_scales[tile] = (
                    (values.square() if squared else values.clone())
                    .mul_(slopes)
                    .masked_fill_(slopes == 0, 0)
                    .sum(2, keepdim=True)
                )
            if any(wanted[:2]):
                slopes.mul_(call.factor(tile) * (2 if squared else 1))
                distances.add_gradient(
                    tile, method, values, slopes.mul_(values) if squared else slopes
                )
            del values, probabilities, slopes
    grad_a, grad_b = distances.gradients
    return grad_a, grad_b, grad_v, grad_scales, grad_masks.to(call.masks if wanted[4] else a)


def _grad_of_scores(
    call: Call, tile: Tile, probabilities: Tensor, grad: Tensor, indices: Tensor
) -> Tensor:
    """It may overwrite the probabilities."""
    if call.form == "logsumexp":
        return probabilities.mul_(grad)
    if call.form == "softmax_topk":
        products = probabilities.gather(2, indices[tile]).mul_(grad)
        return probabilities.mul_(-products.sum(2, keepdim=True)).scatter_add_(
            2, indices[tile], products
        )
    if call.form == "softmax_matmul":
        grad = torch.bmm(grad, call.v[tile[0]].mT)
    return torch._softmax_backward_data(grad, probabilities, 2, probabilities.dtype)


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    pairs = zip(arguments, arguments[-1], strict=False)
    return tuple(t.new_empty(t.shape) if want else arguments[0].new_empty(0) for t, want in pairs)


forward_op = define(_cdist_softmax, lambda *arguments: Call(*arguments).new_results())
backward_op = define(_cdist_softmax_backward, _fake_backward)
