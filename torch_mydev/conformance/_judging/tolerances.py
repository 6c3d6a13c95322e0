"""torch's tolerances: the defaults of `assert_close`, and its databases' overrides."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.testing._comparison import default_tolerances

from torch_mydev.conformance._judging.moving import is_inexact

# The test classes that compare a device with a reference, in eager mode.
_COMPARING_TESTS = (None, "TestCommon", "TestModule", "TestOptimRenewed")


class Tolerance(NamedTuple):
    rtol: float = 0
    atol: float = 0

    def around(self, reference: torch.Tensor) -> torch.Tensor:
        return self.atol + self.rtol * reference.abs()

    def for_dtype(self, dtype: torch.dtype) -> "Tolerance":
        """The looser of this override and the dtype's default. Integers are exact."""
        if not is_inexact(dtype):
            return Tolerance()
        rtol, atol = default_tolerances(dtype)
        return Tolerance(max(rtol, self.rtol), max(atol, self.atol))


def override_in(decorators: Iterable[Any], device_type: str, dtype: torch.dtype) -> Tolerance:
    """The loosest that an entry's decorators give to this device and dtype."""
    rtol = atol = 0.0
    for decorator in decorators:
        applied = [decorator]
        if hasattr(decorator, "decorators"):
            is_active = (
                decorator.active_if
                and decorator.cls_name in _COMPARING_TESTS
                and decorator.device_type in (None, device_type)
                and (decorator.dtypes is None or dtype in decorator.dtypes)
            )
            applied = decorator.decorators if is_active else []
        for override in applied:
            kind = type(override).__name__
            if kind == "precisionOverride":
                atol = max(atol, override.d.get(dtype, 0))
            elif kind == "toleranceOverride" and dtype in override.d:
                rtol, atol = max(rtol, override.d[dtype].rtol), max(atol, override.d[dtype].atol)
    return Tolerance(rtol, atol)
