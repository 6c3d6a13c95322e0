"""Compares the values of two tensors.

Note [The wider reference]
The CPU rounds too. So an element that is not close to the CPU's is then held against the same call
in 64 bits. It may be as far from that as the tolerance allows, plus twice the most by which the CPU
itself exceeds the tolerance in that tensor. The CPU may be lucky, so its excess is also measured
on inputs that differ in their last bits. Where the CPU rounds well, none of this adds anything.
"""

from collections.abc import Iterable

import torch

from torch_mydev.conformance._judging.moving import is_inexact, widest
from torch_mydev.conformance._judging.tolerances import Tolerance

# The CPU's result in the dtype under test and in 64 bits: for the inputs, then for nearby ones.
References = Iterable[tuple[torch.Tensor, torch.Tensor]]


def difference(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance, references: References = ()
) -> str | None:
    """Describes how they differ, if they do. Both have one dtype and shape."""
    dtype = expected.dtype
    actual, expected = comparable(actual), comparable(expected)
    if torch.equal(actual, expected):
        return None
    wrong = ~_close(actual, expected, tolerance)
    exact = None
    for narrow, wide in references if wrong.any() and widest(dtype) != dtype else ():
        narrow, wide = comparable(narrow), comparable(wide)
        if exact is None:
            exact = wide
            wrong &= ~_close(actual, comparable(exact.to(dtype)), tolerance)  # It may overflow.
        excess = ((narrow - wide).abs() - tolerance.around(wide)).nan_to_num(0, 0, 0).max()
        allowed = Tolerance(tolerance.rtol, tolerance.atol + 2 * max(0, float(excess)))
        wrong &= ~_close(actual, exact, allowed)
        if not wrong.any():
            break
    if not wrong.any():
        return None

    gaps = (actual.to(torch.complex128) - expected.to(torch.complex128)).abs()
    worst = torch.where(wrong, gaps.nan_to_num(torch.inf), -1).argmax()
    index = tuple(map(int, torch.unravel_index(worst, wrong.shape))) if wrong.dim() else ()
    return (
        f"{int(wrong.sum())} of {wrong.numel()} elements differ; at {list(index)} the device has "
        f"{actual[index].item():.9g} and the CPU {expected[index].item():.9g} "
        f"(rtol {tolerance.rtol:g}, atol {tolerance.atol:g})"
    )


def comparable(values: torch.Tensor) -> torch.Tensor:
    """The same values in a dtype for which the CPU has every op."""
    values = values.resolve_conj().resolve_neg()
    return values.to(widest(values.dtype) if is_inexact(values.dtype) else torch.int64)


def _close(a: torch.Tensor, b: torch.Tensor, tolerance: Tolerance) -> torch.Tensor:
    if a.dtype == torch.int64:
        return a == b
    return torch.isclose(a, b, tolerance.rtol, tolerance.atol, equal_nan=True)
