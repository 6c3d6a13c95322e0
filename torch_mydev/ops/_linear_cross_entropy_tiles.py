"""The losses of a linear layer's rows and their gradients, a small tile of the logits at a time.

A pass over the classes, like flash attention's over keys, gives each row's loss and its gradient.
The other gradients need the finished log-sum-exps, so the exponentials of a group of rows wait for
a second pass. With no more rows than features, they wait where the matrix's gradient will be.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_mydev._toolkit.reading import can_be_read

MaybeTensor = Tensor | None

# The fewest and the most logits in a tile: for a CPU's cache, and to keep a GPU busy.
_ON_CPU, _ON_GPU = (1 << 17, 1 << 20), (1 << 22, 1 << 26)
_WIDEST = 1 << 14  # A float16 product over more classes could overflow.
_MOST_HALF_SUMS = 8


@dataclass
class Sweep:
    input: Tensor
    matrix: Tensor
    bias: MaybeTensor
    target: Tensor
    weight: MaybeTensor
    wanted: Sequence[bool]  # Of the gradients of those five.
    ignore_index: int
    smoothing: float
    dtype: torch.dtype  # Of the products.
    chunk: int  # If it is not 0, the most rows whose logits may exist at once.

    def __post_init__(self) -> None:
        self.wide = torch.promote_types(self.dtype, torch.float32)
        self.is_soft, self.classes = self.target.is_floating_point(), len(self.matrix)
        self.is_spread = self.is_soft or self.smoothing != 0
        self.places = None if self.is_soft else self._places_that_count()
        self.count = len(self.input if self.places is None else self.places)
        features = self.matrix.shape[1]
        self.is_in_place = self.wanted[1] and self.count <= features
        self.group = self.count
        if any(self.wanted[1:3]) and not self.is_in_place:
            self.group = _evenly(self.count, self.chunk or max(32, features * 7 // 8))

        # This stays under torch's own chunks, which have half as many logits as the input has
        # elements, and come with a second matrix if that is trained or in half precision.
        has_room = self.wanted[1] or self.dtype != self.wide
        least, most = _ON_GPU if self.input.is_cuda else _ON_CPU
        size = min(max(self.input.numel() // 2, self.matrix.numel() // 32 * has_room, least), most)
        if self.group < self.count and self.dtype == self.wide and not self.is_spread:
            size = 4 * most  # A tile is then made where it waits, and costs nothing.
        size = max(1, min(size, (self.chunk or self.count) * self.classes // 4))
        self.height = _evenly(self.group, math.isqrt(2 * size))
        self.width = min(size // self.height or 1, _WIDEST)
        self.width -= self.width % 32 if self.width > 32 else 0

    def _places_that_count(self) -> MaybeTensor:
        """None where that is nearly all, which it would not pay to gather."""
        if not can_be_read(self.target):
            return None
        places = (self.target != self.ignore_index).nonzero()[:, 0]
        for end in map(int, self.target[places].aminmax() if len(places) else ()):
            if not 0 <= end < self.classes:
                raise IndexError(f"Target {end} is out of bounds.")
        return places if len(places) < 0.9 * len(self.target) else None

    def columns(self) -> Iterator[slice]:
        return _slices(0, self.classes, self.width)

    def run(self, grad: Tensor) -> tuple[Tensor, list[Any]]:
        """Each row's loss, and the gradients for each row's `grad`; the input's is for a 1."""
        losses, grads = self.input.new_zeros(len(self.input), dtype=self.wide), self._new_grads()
        self._add_groups(losses, grads, grad)
        tensors: Any = self.input, self.matrix, self.bias, self.target, self.weight
        pairs = zip(grads, tensors, strict=True)
        return losses, [None if one is None else one.to(tensor) for one, tensor in pairs]

    def _add_groups(self, losses: Tensor, grads: list[Any], grad: Tensor) -> None:
        waiting = grads[1] if self.is_in_place else None
        if waiting is None and any(self.wanted[1:3]):
            waiting = self.input.new_empty(self.classes, self.group, dtype=self.dtype)
        for group in _slices(0, self.count, self.group):
            blocks = [
                _Block(self, part, part.start - group.start, waiting)
                for part in _slices(group.start, group.stop, self.height)
            ]
            for block in blocks:
                losses[block.rows] = block.first_pass(grads[0], grad)
            for columns in self.columns() if any(self.wanted[1:]) else ():
                self._second_pass(blocks, columns, grads)
            for block in blocks if waiting is not None and not self.is_soft else ():
                block.add_own_classes(grads)

    def _new_grads(self) -> list[Any]:
        # A half-precision sum of many groups would drift. On CUDA, torch's own chunks take that.
        is_long = self.count > _MOST_HALF_SUMS * self.group and not self.input.is_cuda
        tensors: Any = self.input, self.matrix, self.bias, self.target, self.weight
        grads = [None] * len(tensors)
        for i in (i for i, want in enumerate(self.wanted) if want):
            is_wide = i in (2, 4) or (i == 1 and is_long)
            dtype = torch.promote_types(tensors[i].dtype, self.wide) if is_wide else None
            is_written = i == 1 and self.is_in_place and self.count > 0
            new = tensors[i].new_empty if is_written else tensors[i].new_zeros
            grads[i] = new(tensors[i].shape, dtype=dtype)
        return grads

    def _second_pass(self, blocks: list["_Block"], columns: slice, grads: list[Any]) -> None:
        for block in blocks if any(self.wanted[3:]) else ():
            block.add_target_grads(columns, grads)
        if not any(self.wanted[1:3]):
            return
        # All the blocks' tiles are read before the gradient overwrites them.
        tiles = [block.gradient_of(columns) for block in blocks]
        for i, (block, (tile, factors)) in enumerate(zip(blocks, tiles, strict=True)):
            if grads[2] is not None:
                grads[2][columns] += (factors.T @ tile.to(self.wide))[0]
            if grads[1] is not None:
                x = (block.x() * factors).to(self.dtype)
                self.add_product(grads[1][columns], tile.T, x, self.is_in_place and i == 0)

    def add_product(
        self, total: Tensor, left: Tensor, right: Tensor, is_first: bool = False
    ) -> None:
        if total.dtype == self.dtype:
            total.addmm_(left.to(self.dtype), right, beta=0 if is_first else 1)
        else:
            (total.copy_ if is_first else total.add_)(left.to(self.dtype) @ right)


class _Block:
    """The rows of a tile. What is known of each is a column vector."""

    def __init__(self, sweep: Sweep, part: slice, start: int, waiting: MaybeTensor) -> None:
        self.sweep, self.count = sweep, part.stop - part.start
        self.rows = part if sweep.places is None else sweep.places[part]
        self._start, self._waiting = start, waiting
        self._tops: dict[int, Tensor] = {}  # What was taken from each tile's logits.
        if not sweep.is_soft:
            self.counts = sweep.target[self.rows, None] != sweep.ignore_index
            self.classes = sweep.target[self.rows, None] * self.counts
            self._within = self.classes % sweep.width
            self._lefts = self.classes - self._within

    def x(self) -> Tensor:
        return self.sweep.input[self.rows].to(self.sweep.dtype)

    def _logits(self, x: Tensor, matrix: Tensor, columns: slice, out: MaybeTensor = None) -> Tensor:
        if self.sweep.bias is None:
            return torch.mm(x, matrix.T, out=out)
        return torch.addmm(self.sweep.bias[columns].to(x.dtype), x, matrix.T, out=out)

    def _place(self, columns: slice) -> Tensor:
        """Where a tile waits."""
        assert self._waiting is not None
        width = columns.stop - columns.start
        memory = self._waiting[columns].view(-1)[self._start * width :]
        return memory[: self.count * width].view(self.count, width)

    def _spread(self, columns: slice, is_weighted: bool = True) -> Tensor:
        """The weights in the loss that come from smoothing and from probabilities."""
        sweep, shape = self.sweep, (1, columns.stop - columns.start)
        spread = sweep.input.new_full(shape, sweep.smoothing / sweep.classes, dtype=sweep.wide)
        if sweep.is_soft:
            spread = spread.add(sweep.target[self.rows, columns], alpha=1 - sweep.smoothing)
        if is_weighted and sweep.weight is not None:
            spread = spread * sweep.weight[columns]
        return spread.to(sweep.wide)

    def _take_own(self, tile: Tensor, columns: slice, others: Tensor) -> Tensor:
        """The logits of the rows' own classes, or `others` if not in the tile, which keeps -inf."""
        last = tile.shape[1] - 1
        places = self._within.clamp_max(last) if last + 1 < self.sweep.width else self._within
        is_here, old = self._lefts == columns.start, tile.gather(1, places)
        tile.scatter_(1, places, old.masked_fill(is_here, -math.inf))
        return torch.where(is_here, old, others)

    def first_pass(self, grad_input: MaybeTensor, grad: Tensor) -> Tensor:
        sweep, x = self.sweep, self.x()
        # The sum of the classes' vectors, each times its probability.
        mixed = None if grad_input is None else grad_input[self.rows].to(sweep.wide)
        top = x.new_full((self.count, 1), torch.finfo(sweep.wide).min, dtype=sweep.wide)
        total, mass, spread_logits = (torch.zeros_like(top) for _ in range(3))
        own = torch.full_like(top, -math.inf)
        for columns in sweep.columns():
            matrix = sweep.matrix[columns].to(sweep.dtype)
            place = None if self._waiting is None else self._place(columns)
            is_there = place is not None and place.dtype == sweep.dtype == sweep.wide
            tile = self._logits(x, matrix, columns, place if is_there else None).to(sweep.wide)
            if sweep.is_spread:
                spread = self._spread(columns)
                mass += spread.sum(1, keepdim=True)
                spread_logits += (tile[:, None] @ spread[..., None])[:, 0]
            if not sweep.is_soft:
                # It is kept apart, or the loss and gradient of a row that is sure would cancel.
                own = self._take_own(tile, columns, own)
            last, top = top, tile.amax(1, keepdim=True).maximum(top)
            shrinking = (last - top).exp_()
            total = tile.sub_(top).exp_().sum(1, keepdim=True).addcmul_(total, shrinking)
            if place is not None:
                self._tops[columns.start], tile = top, tile if is_there else place.copy_(tile)
            if mixed is not None:
                sweep.add_product(mixed.mul_(shrinking), tile, matrix)
            del tile

        others = total.log() + top
        self.log_sums, self.own_slopes = others.logaddexp(own), torch.zeros_like(top)
        losses = mass * self.log_sums - spread_logits if sweep.is_spread else 0
        self.grad = grad.expand(len(sweep.input))[self.rows, None]
        if not sweep.is_soft:
            share: Any = 1 if sweep.weight is None else sweep.weight[self.classes].to(sweep.wide)
            share, surprise = (
                share * (1 - sweep.smoothing),
                (others - own).logaddexp(self.own_slopes),
            )
            losses = torch.where(self.counts, losses + share * surprise, 0)
            self.own_slopes = ((mass + share) * torch.expm1(-surprise) + mass) * self.counts
            # With no row that counts, the mean's gradient is infinite.
            mass, self.grad = (mass + share) * self.counts, self.grad.where(self.counts, 0)
        self.mass = mass
        if grad_input is not None and mixed is not None:
            self._subtract_targets(mixed.mul_(mass * (top - self.log_sums).exp()))
            grad_input[self.rows] = mixed.to(grad_input.dtype)
        return torch.as_tensor(losses)[:, 0]

    def _subtract_targets(self, grad: Tensor) -> None:
        sweep = self.sweep
        for columns in sweep.columns() if sweep.is_spread else ():
            pull = self._spread(columns) @ sweep.matrix[columns].to(sweep.dtype).to(sweep.wide)
            grad.sub_(pull) if sweep.is_soft else grad.addcmul_(pull, self.counts, value=-1)
        for part in _slices(0, self.count, self.count // 4 + 1) if not sweep.is_soft else ():
            vectors = sweep.matrix.index_select(0, self.classes[part, 0]).to(sweep.dtype)
            grad[part].addcmul_(vectors, self.own_slopes[part])

    def gradient_of(self, columns: slice) -> tuple[Tensor, Tensor]:
        """That of a tile but for the rows' own classes, as a tile and a factor for each row."""
        tile = self._place(columns)
        factors = (self._tops.pop(columns.start) - self.log_sums).exp_().mul_(self.mass)
        if self.sweep.is_spread:
            return (tile * factors).sub_(self._spread(columns)), self.grad
        factors.mul_(self.grad)
        if self.sweep.dtype == torch.float16:  # The scaled inputs could leave its range.
            return tile * factors, torch.ones_like(factors)
        return tile.clone() if self.sweep.is_in_place else tile, factors

    def add_own_classes(self, grads: list[Any]) -> None:
        slopes = self.own_slopes * self.grad
        if grads[1] is not None:
            terms, classes = self.x() * slopes, self.classes[:, 0]
            if grads[1].dtype != terms.dtype:
                # Half precision can't sum a class's rows one by one, so its first gets them all.
                firsts = (self.classes == classes).byte().argmax(1)
                terms = torch.zeros_like(terms).index_add_(0, firsts, terms).to(grads[1].dtype)
            grads[1].index_add_(0, classes, terms)
        if grads[2] is not None:
            grads[2].index_add_(0, self.classes[:, 0], slopes[:, 0].to(grads[2].dtype))

    def add_target_grads(self, columns: slice, grads: list[Any]) -> None:
        """Those of the probabilities, and of the classes' weights."""
        sweep = self.sweep
        logits = self._logits(self.x(), sweep.matrix[columns].to(sweep.dtype), columns)
        surprises = (self.log_sums - logits).mul_(self.grad)
        if grads[3] is not None:
            weight = 1 if sweep.weight is None else sweep.weight[columns]
            grads[3][self.rows, columns] = surprises * (1 - sweep.smoothing) * weight
        if grads[4] is not None:
            grads[4][columns] += (surprises * self._spread(columns, False)).sum(0)


def _slices(start: int, stop: int, step: int) -> Iterator[slice]:
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step or 1))


def _evenly(count: int, most: int) -> int:
    """The size of the fewest equal parts that have at most `most`."""
    return math.ceil(count / math.ceil(count / most)) if count else 1
