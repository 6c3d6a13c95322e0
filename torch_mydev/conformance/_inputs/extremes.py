"""Values at the edges of a dtype: lists of them, and ways to put them into a tensor."""

import math
import zlib
from collections.abc import Callable
from typing import Any

import torch

from torch_mydev.conformance._inputs.filling import noise

Change = Callable[[torch.Tensor], torch.Tensor]

NON_FINITE = (math.nan, math.inf, -math.inf)
# Where activations bend, where rounding ties, and where exp overflows or reaches 0 in each dtype.
_LANDMARKS = (0.5, 1, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 9, 10.5, 12, 17, 20, 26, 45, 60, 80, 88, 89, 104)
_LARGE = (200, 300, 709, 711, 1000.5, 2049, 1e4, 6e4, 1e6 + 0.5, 2**23 + 1, 2**24, 2**31, 2**32)
_HUGE = (1e12, 2**53, 2**63, 1e20, 1e30)
_TINY = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8, 1e-10, 1e-15, 1e-20, 1e-30)
_WHOLE = (0, 1, 2, 3, 7, 100, 255, 257, 2049, 46341, 2**16 + 1, 2**24 + 1, 2**31 + 1, 2**32 + 1)
_WIDE_WHOLE = (10**9 + 7, 3 * 10**9 + 19, 2**40 + 3, 2**53 + 1, 10**18 + 9, 2**62 + 1)


def finite_floats(dtype: torch.dtype, *, to_the_limits: bool) -> torch.Tensor:
    """Of both signs, and none denormal. `to_the_limits` adds the dtype's least and greatest."""
    info = torch.finfo(dtype)
    near = (1 - info.eps / 2, 1 + info.eps, 0.5 - info.eps / 4, 1 - 2**-7)
    limits = (info.tiny, info.tiny**0.5, info.max**0.5 * 2, info.max * 0.6, info.max)
    sizes = (*_LANDMARKS, *_LARGE, *_HUGE, *_TINY, *near, *(limits if to_the_limits else ()))
    values = torch.tensor([0, *(x for x in sizes if info.tiny <= x <= info.max)], dtype=dtype)
    return torch.cat([values, -values])


def beside(numbers: list[Any], dtype: torch.dtype) -> torch.Tensor:
    """Those that are real and that the dtype holds exactly, and values just beside them."""
    exact = [
        x for x in numbers if type(x) in (int, float) and torch.tensor(x, dtype=dtype).item() == x
    ]
    values = torch.tensor([*exact, 0], dtype=dtype)
    step = values.abs().clamp(min=1) * torch.finfo(dtype).eps * 2
    return torch.cat([values, values - step, values + step])


def denormals(dtype: torch.dtype) -> torch.Tensor:
    info = torch.finfo(dtype)
    values = [info.tiny / 2, info.tiny / 16, info.tiny * info.eps * 8, info.tiny * 1.5]
    return torch.tensor([*values, *(-x for x in values)], dtype=dtype)


def complex_numbers(dtype: torch.dtype) -> torch.Tensor:
    """Finite and off the axes, since C leaves much open on branch cuts and at infinity."""
    sizes = (1e-25, 1e-10, 1e-4, 0.75, 30, 1e10, 1e25)
    turns = (1 + 0.5j, -0.5 + 1j, -1 - 0.25j)
    return torch.tensor([size * turn for size in sizes for turn in turns], dtype=dtype)


def integers(dtype: torch.dtype) -> torch.Tensor:
    info = torch.iinfo(dtype)
    ends = (info.max // 2 + 1, info.max - 1, info.max, info.min + 1, info.min)
    both = (sign * n for n in (*_WHOLE, *_WIDE_WHOLE) for sign in (1, -1))
    return torch.tensor(
        [n for n in {*both, *ends} if info.min <= n <= info.max], dtype=dtype
    ).sort()[0]


def past_exact_floats(dtype: torch.dtype) -> list[int]:
    """Integers whose neighbours no float of the dtype's width, or of half of it, tells apart."""
    starts = (2**53 + 1, 2**31 + 2**24 + 1, 2**24 + 1, 2**11 + 1)
    return [n for n in starts if n < torch.iinfo(dtype).max // 2][:2] or [100]


def holding(*values: float, at: float = 0.6) -> Change:
    """Puts them side by side, at that share of the way through the tensor."""

    def change(tensor: torch.Tensor) -> torch.Tensor:
        flat = tensor.flatten().clone()
        start = max(0, min(int(at * len(flat)), len(flat) - len(values)))
        flat[start : start + len(values)] = torch.tensor(values[: len(flat)], dtype=flat.dtype)
        return flat.view(tensor.shape)

    return change


def starting_with(value: float) -> Change:
    """Along each dimension, some lines are all that value, and others are but for their end."""

    def change(tensor: torch.Tensor) -> torch.Tensor:
        changed = torch.full_like(tensor, value)
        corner = tuple(slice(size - max(1, size // 4), None) for size in tensor.shape)
        changed[corner] = tensor[corner]
        return changed

    return change


def scaled_to(largest: float) -> Change:
    def change(tensor: torch.Tensor) -> torch.Tensor:
        wide = tensor.to(torch.promote_types(tensor.dtype, torch.float64))
        size = float(wide.abs().nan_to_num(0, 0, 0).max()) or 1
        return (wide / size * largest).to(tensor.dtype)

    return change


def around(middle: float, spread: float) -> Change:
    def change(tensor: torch.Tensor) -> torch.Tensor:
        draws = noise(tuple(tensor.shape), tensor.numel()).double() * 2 - 1
        if tensor.is_floating_point() or tensor.is_complex():
            return (middle + draws * spread).to(tensor.dtype)
        return (int(middle) + (draws * spread).round().long()).to(tensor.dtype)

    return change


def cancelling(size: float) -> Change:
    """Along each dimension, the second half has the other sign than the first."""

    def change(tensor: torch.Tensor) -> torch.Tensor:
        changed = torch.full_like(tensor, size)
        for dim, length in enumerate(tensor.shape):
            changed.narrow(dim, 0, length // 2).neg_()
        return changed

    return change


def drawn_from(values: torch.Tensor) -> Change:
    def change(tensor: torch.Tensor) -> torch.Tensor:
        seed = zlib.crc32(repr(tensor.flatten()[:4].tolist()).encode())
        return values[(noise(tuple(tensor.shape), seed) * len(values)).long()].to(tensor.dtype)

    return change
