"""Compares the values of two tensors.

Note [The wider reference]
The CPU rounds too. So an element that is not close to the CPU's is then held against the same call
in 64 bits. It may be as far from that as the tolerance allows, plus twice the most by which the CPU
itself exceeds the tolerance in that tensor. The CPU may be lucky, so its excess is also measured
on inputs that differ in their last bits. Where the CPU rounds well, none of this adds anything.

Note [Long sums]
The CPU sums pairwise or in float64, and a device may add one float32 after another. The error of n
such additions is about sqrt(n) roundings of the terms. How large the terms are shows in how far the
64-bit result moves when the inputs do. So that much is allowed, and one rounding of the result's
typical size, for a value that is stored between two kernels. Summing in half precision is thousands
of times worse, and a lost term is larger until n is in the millions.
"""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from torch_mydev.conformance._judging.moving import NUDGE, is_inexact, widest
from torch_mydev.conformance._judging.tolerances import Tolerance

# The CPU's result in the dtype under test and in 64 bits: for the inputs, then for nearby ones.
References = Iterable[tuple[torch.Tensor, torch.Tensor]]

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Past this many times the allowance, further references would not save an element.
_HOPELESS, _FAIR_HEARING = 100, 4


@dataclass(frozen=True)
class Fault:
    text: str
    tolerance: Tolerance  # One that tells this result from a right one.
    is_in_signs: bool = False

    def __str__(self) -> str:
        return self.text


def difference(
    actual: torch.Tensor,
    expected: torch.Tensor,
    tolerance: Tolerance,
    references: References = (),
    *,
    terms: int = 0,
    at_limits: bool = False,
) -> Fault | None:
    """Both have one dtype and shape. `terms` is the most that an element may be the sum of.

    `at_limits` excuses the elements that the CPU itself gets grossly wrong, as when it overflows.
    """
    dtype = expected.dtype
    if are_identical(actual, expected):
        return None
    actual, expected = comparable(actual), comparable(expected)
    wrong = ~_close(actual, expected, tolerance)
    extra = torch.zeros((), dtype=torch.float64)
    exact = None
    has_wider = wrong.any() and widest(dtype) != dtype
    for number, (narrow, wide) in enumerate(references if has_wider else ()):
        narrow, wide = comparable(narrow), comparable(wide)
        if exact is None:
            exact, rounded = wide, comparable(wide.to(dtype))  # That may overflow.
            wrong &= ~_close(actual, rounded, tolerance)
            if at_limits:
                wrong &= ~(rounded.isinf() & exact.isfinite() & actual.isnan() & bool(terms))
                wrong &= _close(expected, rounded, Tolerance(0.25, tolerance.atol))
        excess = _finite((narrow - wide).abs() - tolerance.around(wide)).clamp(min=0)
        # Results of every magnitude lie side by side there, and say nothing of each other.
        allowed = 2 * (excess if at_limits and not terms else excess.max())
        extra = extra.maximum(allowed + _summing_error(exact, wide, dtype, terms))
        gaps = (actual - exact).abs() / (tolerance.around(exact) + extra)
        wrong &= ~(gaps <= 1)
        if not wrong.any() or (number >= _FAIR_HEARING and not (gaps[wrong] < _HOPELESS).any()):
            break
    return _fault(wrong, actual, expected, tolerance, float(extra.max()) if wrong.any() else 0)


def relative_difference(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance, references: References
) -> Fault | None:
    """Holds the device to a few correct digits, however small the value, where the CPU has all."""
    if are_identical(actual, expected):
        return None
    loose = Tolerance(max(4 * tolerance.rtol, 1e-3), tolerance.atol)
    actual, expected = comparable(actual), comparable(expected)
    wrong = ~_close(actual, expected, loose) & (expected != 0) & expected.isfinite()
    rounding = Tolerance(tolerance.rtol, tolerance.atol / 4)
    for narrow, wide in itertools.islice(references if wrong.any() else (), 3):
        wrong &= _close(comparable(narrow), comparable(wide), rounding)
    return _fault(wrong, actual, expected, loose)


def sign_difference(
    actual: torch.Tensor, expected: torch.Tensor, references: References
) -> Fault | None:
    """Of zeros, which compare equal."""
    if not expected.is_floating_point():
        return None
    actual, expected = comparable(actual), comparable(expected)
    wrong = (actual == 0) & (expected == 0) & (actual.signbit() != expected.signbit())
    for _, wide in itertools.islice(references if wrong.any() else (), 1):
        wrong &= wide.signbit() == expected.signbit()
    fault = _fault(wrong, actual, expected, Tolerance())
    return fault and Fault(fault.text, fault.tolerance, is_in_signs=True)


def are_identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    a, b = a.resolve_conj().resolve_neg(), b.resolve_conj().resolve_neg()
    bits = _BITS.get(a.itemsize, a.dtype)
    return torch.equal(a.view(bits), b.view(bits))


def comparable(values: torch.Tensor) -> torch.Tensor:
    """The same values in a dtype for which the CPU has every op."""
    values = values.resolve_conj().resolve_neg()
    return values.to(widest(values.dtype) if is_inexact(values.dtype) else torch.int64)


def _summing_error(
    exact: torch.Tensor, nearby: torch.Tensor, dtype: torch.dtype, terms: int
) -> torch.Tensor | float:
    """See Note [Long sums]."""
    if not terms:
        return 0
    stored, summed = torch.finfo(dtype).eps, torch.finfo(torch.float32).eps * math.sqrt(terms)
    size_of_terms = _finite((nearby - exact).abs()) / (NUDGE * stored)
    typical = _finite(exact.abs()).square().mean().sqrt()
    return summed * (size_of_terms + typical + _finite(exact.abs())) + stored * typical


def _finite(values: torch.Tensor) -> torch.Tensor:
    return values.nan_to_num(0, 0, 0)


def _close(a: torch.Tensor, b: torch.Tensor, tolerance: Tolerance) -> torch.Tensor:
    if a.dtype == torch.int64:
        return a == b
    return torch.isclose(a, b, tolerance.rtol, tolerance.atol, equal_nan=True)


def _fault(
    wrong: torch.Tensor,
    actual: torch.Tensor,
    expected: torch.Tensor,
    tolerance: Tolerance,
    extra: float = 0,
) -> Fault | None:
    if not wrong.any():
        return None
    gaps = (actual.to(torch.complex128) - expected.to(torch.complex128)).abs()
    worst = torch.where(wrong, gaps.nan_to_num(torch.inf), -1).argmax()
    index = tuple(map(int, torch.unravel_index(worst, wrong.shape))) if wrong.dim() else ()
    form = "d" if actual.dtype == torch.int64 else ".9g"
    text = (
        f"{int(wrong.sum())} of {wrong.numel()} elements differ; at {list(index)} the device has "
        f"{actual[index].item():{form}} and the CPU {expected[index].item():{form}} "
        f"(rtol {tolerance.rtol:g}, atol {tolerance.atol:g})"
    )
    room = float(gaps[index] - tolerance.around(expected[index])) / 2
    return Fault(text, Tolerance(tolerance.rtol, tolerance.atol + max(0, min(extra, room))))
