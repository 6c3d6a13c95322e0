"""cdist(a, b, p) and its gradient, a few rows at a time. `a` is [B, N, D], and `b` is [B, M, D]."""

import functools
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

# A few float32 tiles of this size stay in a CPU's last cache.
_TILE_ELEMENTS = 1 << 20

Tile = tuple[slice, slice]  # Batches, and rows of `a`.


class Method(Protocol):
    def add_gradient(
        self, tile: Tile, distances: Tensor, grad: Tensor, totals: list[Tensor]
    ) -> None:
        """Takes the gradient of a tile's distances, which it may overwrite, to those of the points.

        One of `totals` is empty if it is not wanted.
        """


class _Differences:
    """Subtracts every pair of points. It takes any p, and loses nothing to cancellation."""

    def __init__(self, a: Tensor, b: Tensor, p: float) -> None:
        self.a, self.b, self.p = a.contiguous(), b.contiguous(), p

    def distances(self, tile: Tile) -> Tensor:
        return torch.cdist(self.a[tile], self.b[tile[0]], self.p, "donot_use_mm_for_euclid_dist")

    def add_gradient(
        self, tile: Tile, distances: Tensor, grad: Tensor, totals: list[Tensor]
    ) -> None:
        a, b, backward = self.a[tile], self.b[tile[0]], torch.ops.aten._cdist_backward
        if totals[0].numel():
            totals[0][tile] = backward(grad, a, b, self.p, distances)
        for part in _parts(b, a.shape[1]) if totals[1].numel() else ():
            turned = (t[..., part].mT.contiguous() for t in (grad, distances))
            totals[1][tile[0], part] += backward(next(turned), b[:, part], a, self.p, next(turned))


class _Products:
    """For p = 2: |a - b|^2 = |a|^2 - 2 a.b + |b|^2, which is one matrix product.

    Its error grows with |a|^2, so the points are first moved to where the mean of `b` is 0.
    """

    def __init__(self, a: Tensor, b: Tensor, dtype: torch.dtype) -> None:
        self._a, self._b, self._dtype = a, b, dtype
        self._centre = b.mean(1, keepdim=True).to(dtype)
        # A copy of all of `b` in a wider dtype may be more than stock torch holds.
        is_kept = dtype == b.dtype or a.shape[1] > 2 * a.shape[2]
        self._kept = self._extended(b, slice(None)) if is_kept else None

    def _extended(self, points: Tensor, batches: slice) -> Tensor:
        """Each point, a 1, and its squared norm."""
        extended = points.new_ones(*points.shape[:2], points.shape[2] + 2, dtype=self._dtype)
        centred = extended[..., :-2].copy_(points).sub_(self._centre[batches])
        extended[..., -1] = torch.linalg.vector_norm(centred, dim=2).square()
        return extended

    def _bank(self, batches: slice) -> Iterator[tuple[slice, Tensor]]:
        if self._kept is not None:
            yield slice(None), self._kept[batches]
            return
        for part in _parts(self._b, self._a.shape[1] // 8):
            yield part, self._extended(self._b[batches, part], batches)

    def squares(self, tile: Tile) -> tuple[Tensor, Tensor]:
        """Also the squared norms of the rows, with which the error grows."""
        a = self._extended(self._a[tile], tile[0])
        norms = a[..., -1:].clone()
        a[..., :-2] *= -2
        a[..., -2:] = a[..., -2:].flip(2)
        parts = [a @ b.mT for _, b in self._bank(tile[0])]
        return torch.cat(parts, 2) if parts[1:] else parts[0], norms

    def add_gradient(
        self, tile: Tile, distances: Tensor, grad: Tensor, totals: list[Tensor]
    ) -> None:
        # With w = grad / distance, a_i gets sum_j w_ij (a_i - b_j); the column of ones sums w.
        a, weights = self._extended(self._a[tile], tile[0]), grad.div_(distances).to(self._dtype)
        for part, b in self._bank(tile[0]):
            if totals[0].numel():
                totals[0][tile] += _pull(a, weights[..., part], b)
            for piece in _parts(b, a.shape[1]) if totals[1].numel() else ():
                pull = _pull(b[:, piece], weights[..., part][..., piece].mT, a)
                totals[1][tile[0], part][:, piece] += pull


def _pull(points: Tensor, weights: Tensor, others: Tensor) -> Tensor:
    sums = weights @ others
    return sums[..., :-2].neg_().addcmul_(points[..., :-2], sums[..., -2:-1])


def _parts(bank: Tensor, rows: int) -> Iterator[slice]:
    """Each is about as large as so many rows of distances, so its temporaries are too."""
    _, count, features = bank.shape
    step = max(1, count // 64, count * rows // max(1, features))
    return (slice(start, start + step) for start in range(0, count, step))


class Distances:
    """Gives each tile's distances by the fastest method that is accurate for it."""

    def __init__(
        self, a: Tensor, b: Tensor, p: float, wanted: Sequence[bool] = (False, False)
    ) -> None:
        self.a, self.b, self.p = a, b, p
        self.gradients = [
            t.new_zeros(t.shape if want else 0) for t, want in zip((a, b), wanted, strict=True)
        ]

    def tiles(self) -> Iterator[Tile]:
        batches, rows, width = self.a.shape
        columns = self.b.shape[1]
        if columns == 0 or rows == 0:
            return
        # CUDA's cdist holds every difference in backward.
        cost = columns * (max(width, 1) if self.a.is_cuda and self.p != 2 else 1)
        # The few tiles that exist at once must stay under the matrices of stock torch.
        most = max(1, min(_TILE_ELEMENTS // cost, batches * rows // 4))
        row_step = min(rows, max(most, min(32, rows // 4) if self.p == 2 else 0))
        batch_step = max(1, most // row_step)
        for batch in range(0, batches, batch_step):
            for row in range(0, rows, row_step):
                yield slice(batch, batch + batch_step), slice(row, row + row_step)

    @functools.cached_property
    def _fast(self) -> _Products:
        return _Products(self.a, self.b, self.a.dtype)

    @functools.cached_property
    def _wide(self) -> _Products:
        return _Products(self.a, self.b, torch.float64)

    @functools.cached_property
    def _exact(self) -> _Differences:
        return _Differences(self.a, self.b, self.p)

    def compute(self, tile: Tile) -> tuple[Tensor, Method]:
        if self.p != 2:
            return self._exact.distances(tile), self._exact
        is_double = self.a.dtype == torch.float64
        squares, norms = self._fast.squares(tile)
        # Whether no squared distance is a small share of the terms that it came from, or NaN.
        if (squares.amin(2, keepdim=True) > norms * (2**-12 if is_double else 2**-5)).all():
            return squares.sqrt_(), self._fast
        del squares
        if not is_double and (wide := self._in_float64(tile)) is not None:
            return wide, self._wide
        return self._exact.distances(tile), self._exact

    def _in_float64(self, tile: Tile) -> Tensor | None:
        """None if that cancels too, for any points but those that coincide."""
        squares, norms = self._wide.squares(tile)
        doubtful = (squares > 2**-28 * norms).logical_not_()
        if int(doubtful.count_nonzero()) * self.a.shape[2] > _TILE_ELEMENTS:
            return None
        batch, row, column = doubtful.nonzero(as_tuple=True)
        if not torch.equal(self.a[tile][batch, row], self.b[tile[0]][batch, column]):
            return None
        return squares.float().masked_fill_(doubtful, 0).sqrt_()

    def add_gradient(self, tile: Tile, method: Method, distances: Tensor, grad: Tensor) -> None:
        if method is self.__dict__.get("_wide"):
            # Coincident points get no gradient, as in torch. The fast method never meets them.
            distances.masked_fill_(distances == 0, torch.inf)
        method.add_gradient(tile, distances, grad, self.gradients)


def differentiable_distances(a: Tensor, b: Tensor, p: float, squared: bool) -> Tensor:
    """All of cdist(a, b, p), which in torch has no second derivative and no forward mode.

    Every derivative is 0 for points that coincide, but those of a squared Euclidean distance.
    """
    exact = torch.cdist(a.detach(), b.detach(), p, "donot_use_mm_for_euclid_dist")
    coincide = exact == 0
    if p != 2 and a.shape[2] > 0:
        differences = (a[:, :, None] - b[:, None]).masked_fill(coincide[..., None], 1)
        norms: Tensor = torch.linalg.vector_norm(differences, p, 3)
        return norms.masked_fill(coincide, 0) ** (2 if squared else 1)
    # The product holds no N x M x D tensor, but it cancels, so only its derivatives are used.
    x, y = (points.double() - b.detach().mean(1, keepdim=True) for points in (a, b))
    products = x.square().sum(2)[..., None] - 2 * x @ y.mT + y.square().sum(2)[:, None]
    squares = exact.double().square() + (products - products.detach())
    if squared:
        return squares.to(a.dtype)
    return squares.masked_fill(coincide, 1).sqrt().masked_fill(coincide, 0).to(a.dtype)
