"""How close a device's values must be, for one kind of call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from torch_mydev.conformance._judging import values
from torch_mydev.conformance._judging.moving import is_inexact, widest
from torch_mydev.conformance._judging.tolerances import Tolerance
from torch_mydev.conformance._judging.values import Fault, References

_MASK_SIZE = 9000  # Attention masks add -1e4 or less, which says nothing of the other values' size.


@dataclass(frozen=True)
class Rules:
    dtype: torch.dtype
    override: Tolerance = field(default_factory=Tolerance)
    values_are_undefined: bool = False
    # For real workloads, whose gradients may lie wholly under torch's fixed absolute tolerance. If
    # set, that tolerance follows the largest value of a result, or this if it is larger.
    least_scale: float | None = None
    sums: bool = False  # See Note [Long sums].
    # The absolute tolerance shrinks with a result's largest value, down to this share of itself.
    least_share: float = 1
    at_limits: bool = False  # The inputs are extreme, so the CPU may be wrong too.
    is_given_nan: bool = False
    counts_digits: bool = False  # Of each element, however small.
    is_exact: bool = False  # In its values, though not in its gradients.
    keeps_denormals: bool = False
    keeps_signs: bool = False  # Of zeros.
    has_equal_weights: bool = False  # In its gradients' sums, whose roundings then don't cancel.

    def fault(
        self,
        actual: torch.Tensor,
        expected: torch.Tensor,
        dtype: torch.dtype,
        references: Callable[[], References],
        *,
        terms: int,
        gradients: Sequence[torch.Tensor] = (),
    ) -> Fault | None:
        """`dtype` is the least exact that the values have been in. If they are a gradient,
        `gradients` are all of that call's, since a small one may be a difference of large terms."""
        is_gradient = bool(gradients)
        if values.are_identical(actual, expected):
            return None
        if self.at_limits and is_gradient:  # Where it is not finite, formulas differ.
            actual = actual.where(values.comparable(expected).isfinite(), expected)
        tolerance = self._tolerance(expected, dtype, gradients)
        if self.is_exact and not is_gradient and is_inexact(dtype):
            return values.difference(actual, expected, Tolerance(0, self._least_gap(dtype))) or (
                self._sign_fault(actual, expected, references)
            )
        if self.sums and is_gradient and is_inexact(dtype):
            residue = self._residue(expected, gradients, terms)
            tolerance = Tolerance(tolerance.rtol, tolerance.atol + residue)
        terms = terms if self.sums else 0
        if terms and self.at_limits and not self.is_given_nan and expected.is_floating_point():
            # inf - inf in one order of summing is inf in another.
            actual = actual.where(~(expected.isnan() & actual.isinf()), expected)
        fault = values.difference(
            actual, expected, tolerance, references(), terms=terms, at_limits=self.at_limits
        )
        if fault or is_gradient or not is_inexact(expected.dtype):
            return fault
        if self.counts_digits:
            tight = Tolerance(tolerance.rtol, self._least_gap(dtype))
            fault = values.relative_difference(actual, expected, tight, references())
        return fault or self._sign_fault(actual, expected, references)

    def _sign_fault(
        self, actual: torch.Tensor, expected: torch.Tensor, references: Callable[[], References]
    ) -> Fault | None:
        return values.sign_difference(actual, expected, references()) if self.keeps_signs else None

    def _tolerance(
        self, expected: torch.Tensor, dtype: torch.dtype, beside: Sequence[torch.Tensor]
    ) -> Tolerance:
        rtol, atol = tolerance = self.override.for_dtype(dtype)
        if not rtol:
            return tolerance
        info = torch.finfo(dtype)
        if self.least_scale is not None:
            scale = max(_largest(expected, _MASK_SIZE), self.least_scale, info.tiny)
            return Tolerance(rtol, (2 if dtype.itemsize < 4 else 64) * info.eps * scale)
        if not self.at_limits and self.least_share == 1:
            return tolerance
        largest = max(map(_largest, beside or [expected]))
        if self.at_limits:
            # An exponent near its limit multiplies the rounding of the argument by some 100.
            rtol = max(rtol, 1e-5) if dtype.itemsize >= 4 else rtol
            if self.sums and widest(dtype) == dtype:  # No wider reference shows the terms' size.
                atol *= max(1, largest)
        if largest:
            atol = max(atol * min(1, max(largest, self.least_share)), self._least_gap(dtype))
        return Tolerance(rtol, atol)

    def _least_gap(self, dtype: torch.dtype) -> float:
        """float16's denormals are normal in the float32 that it is computed in."""
        info = torch.finfo(dtype)
        is_kept = self.keeps_denormals or dtype in (torch.float16, torch.complex32)
        return info.tiny * (2 * info.eps if is_kept else 1)

    def _residue(self, gradient: torch.Tensor, beside: Sequence[torch.Tensor], terms: int) -> float:
        """Some gradients are zero in theory for all inputs, as that of the keys' bias is. They are
        what is left of terms as large as the others."""
        step = torch.finfo(torch.float32).eps
        rounding = max(torch.finfo(gradient.dtype).eps, step * terms**0.5)
        size = max(map(_largest, beside)) or 1  # That of the gradient that comes in.
        residue = max(rounding * size, step * terms * self.has_equal_weights)
        return residue if gradient.itemsize < 8 and _largest(gradient) < residue else 0


def _largest(tensor: torch.Tensor, below: float = torch.inf) -> float:
    sizes = values.comparable(tensor).abs()
    return float(sizes.where(sizes < below, 0).max()) if sizes.numel() else 0
