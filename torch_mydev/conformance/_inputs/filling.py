"""Values for a tensor that has grown, which keep what an op may ask of the small one's."""

import enum
import functools
import math
import zlib
from typing import NamedTuple

import torch

from torch_mydev.conformance._judging.moving import is_inexact


class Fill(enum.Enum):
    FREE = enum.auto()
    MATRICES = enum.auto()  # They are factored or solved with, so they must be well conditioned.
    FACTORS = enum.auto()  # They are multiplied together, and must not overflow.
    ONE_ZERO = enum.auto()
    ONE_NONZERO = enum.auto()


class Filler:
    """Integers hold values if they have `dtype`, and otherwise indices, counts or masks."""

    def __init__(self, fill: Fill, dtype: torch.dtype) -> None:
        self._fill, self._dtype = fill, dtype
        # A search for axes asks for the same few tensors again and again.
        self._small = functools.cache(self._grown)

    def __call__(
        self, tensor: torch.Tensor, shape: tuple[int, ...], bound: int | None
    ) -> torch.Tensor:
        return (self._small if math.prod(shape) < 4096 else self._grown)(tensor, shape, bound)

    def _grown(self, leaf: torch.Tensor, shape: tuple[int, ...], bound: int | None) -> torch.Tensor:
        fill, tensor = self._fill, leaf.detach()
        known = _survey(leaf)
        seed = known.seed + sum(shape)
        if fill == Fill.MATRICES:
            is_batch = tensor.shape[-2:] == shape[-2:] or not is_inexact(tensor.dtype)
            if is_batch or tensor.dim() < 2:
                return _slices(tensor, shape, 0)  # One seed, since pivots go with their factors.
            return _matrices(tensor, shape, seed)
        if bound is not None:
            values = _indices(shape, bound).to(tensor.dtype)
        elif tensor.dtype == torch.bool and fill == Fill.FREE:
            values = noise(shape, seed) < 0.5
        elif tensor.dtype != self._dtype and not is_inexact(tensor.dtype):
            values = _slices(tensor, shape, seed)
        elif tensor.is_complex():
            real, imaginary = (_values(fill, known, shape, seed + part) for part in (0, 7))
            values = torch.complex(real, imaginary * (fill == Fill.FREE)).to(tensor.dtype)
        else:
            values = _values(fill, known, shape, seed).to(tensor.dtype)
        if known.is_sorted and fill == Fill.FREE:
            values = values.sort().values
            if known.is_offsets:
                values[..., 0] = 0
        return values


class _Survey(NamedTuple):
    seed: int
    values: torch.Tensor  # In float32, and flat.
    low: float  # Of the finite ones.
    high: float
    is_whole: bool
    has_zero: bool
    has_marks: bool  # Zeros, NaN or infinities that are there on purpose.
    is_label: bool
    is_sorted: bool  # As boundaries and offsets are.
    is_offsets: bool


@functools.lru_cache(maxsize=64)
def _survey(tensor: torch.Tensor) -> _Survey:
    tensor = tensor.detach().real if tensor.is_complex() else tensor.detach()
    values = tensor.flatten().float()
    finite = values[values.isfinite()]
    low, high = map(float, finite.aminmax()) if finite.numel() else (0, 0)
    if low == high == 0:  # Zeros alone would hide most faults.
        values = finite = torch.tensor([0.0, 1.0])
    elif low == high and low not in (-1, 1):
        low, high = sorted((low / 2, high))
    is_whole, has_zero = not tensor.is_floating_point(), 0 in finite
    rows = torch.atleast_1d(tensor).float()
    is_offsets = tensor.dtype in (torch.int32, torch.int64) and bool((rows[..., 0] == 0).all())
    return _Survey(
        zlib.crc32(repr(values[:4].tolist()).encode()),
        values,
        low,
        high,
        is_whole,
        has_zero,
        has_marks=len(finite) < len(values) or (has_zero and not is_whole),
        is_label=bool(((finite.abs() == 1) | (finite == 0)).all()),
        is_sorted=rows.shape[-1] >= (2 if is_offsets else 4) and bool((rows.diff() >= 0).all()),
        is_offsets=is_offsets,
    )


def noise(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    """Uniform in [0, 1). It is a view of a table, and must not be written to."""
    count = math.prod(shape)
    start = seed % 4093
    return _table(max(18, (count + 4093).bit_length()))[start : start + count].view(shape)


@functools.lru_cache(maxsize=3)
def _table(bits: int) -> torch.Tensor:
    return torch.rand(1 << bits, generator=torch.Generator().manual_seed(0), dtype=torch.float32)


def _values(fill: Fill, known: _Survey, shape: tuple[int, ...], seed: int) -> torch.Tensor:
    """The least and the greatest come last, where a kernel that loses its tail misses them."""
    if fill in (Fill.ONE_ZERO, Fill.ONE_NONZERO):
        values = torch.full(shape, float(fill == Fill.ONE_ZERO))
        values.view(-1)[-1] = float(fill == Fill.ONE_NONZERO)
        return values
    draws, span = noise(shape, seed), known.high - known.low
    if fill == Fill.FACTORS and not known.is_whole:
        return _ending_in(1 + (draws - 0.5) * 4 / math.sqrt(max(16, draws.numel())), -1.25, 1.5)
    values = (draws * (span * 0.75)).add_(known.low + span * 0.125)
    if known.is_label or known.has_marks:
        resampled = known.values[(noise(shape, seed + 1) * len(known.values)).long()]
        if known.is_label:
            return resampled
        values = values.where(resampled.isfinite() & (resampled != 0), resampled)
    values = _ending_in(values, known.low, known.high)
    if not known.is_whole:
        return values
    return values.round() if known.has_zero else values.sign() * values.abs().ceil()


def _ending_in(values: torch.Tensor, second_last: float, last: float) -> torch.Tensor:
    if values.numel() > 2:
        along = values.movedim(max(range(values.dim()), key=values.size), -1)
        corner = (-1,) * (values.dim() - 1)
        along[(*corner, -2)], along[(*corner, -1)] = second_last, last
    return values


def _indices(shape: tuple[int, ...], bound: int) -> torch.Tensor:
    """They reach both ends, in no order, and repeat along no dimension that is short enough."""
    step = next(n for n in range(bound * 5 // 8, 2 * bound + 1) if math.gcd(n, bound) == 1)
    places = torch.zeros(shape, dtype=torch.int64)
    for dim, size in enumerate(shape):
        places += torch.arange(size).view(-1, *[1] * (len(shape) - dim - 1))
    return (bound - 1 - places * step) % bound


def _slices(tensor: torch.Tensor, shape: tuple[int, ...], seed: int) -> torch.Tensor:
    for dim, (old, new) in enumerate(zip(tensor.shape, shape, strict=True)):
        if old != new:
            tensor = tensor.index_select(dim, (noise((new,), seed + dim) * old).long())
    return tensor


def _matrices(tensor: torch.Tensor, shape: tuple[int, ...], seed: int) -> torch.Tensor:
    """A scaled identity and a little noise, symmetric or triangular as the small ones are."""
    *_, rows, columns = shape
    values = (noise(shape, seed) - 0.5).to(tensor.dtype) / math.sqrt(max(rows, columns))
    if tensor.is_complex():
        values = values + 0.5j * values.flip(-1)
    is_square = tensor.shape[-1] == tensor.shape[-2] > 1 and rows == columns
    # Near 1, so that no determinant overflows, and apart, so that no two eigenvalues meet.
    values.diagonal(0, -2, -1).add_(2 ** torch.linspace(-0.4, 0.4, min(rows, columns)))
    if is_square and torch.allclose(tensor, tensor.mH, atol=1e-5):
        return (values + values.mH) / 2
    for part in (torch.tril, torch.triu):
        if is_square and torch.equal(tensor, part(tensor)):
            return part(values)
    return values
