"""Chooses a launch for the checks that need any kernel at all."""

import contextlib

from torch_mydev._tools.porting.driver_check.driver import Absent, Driver
from torch_mydev._tools.porting.driver_check.kernels import offered
from torch_mydev._tools.porting.driver_check.kernels.case import Declined, NoCase
from torch_mydev._tools.porting.driver_check.kernels.launch import Bench, Launch
from torch_mydev._tools.porting.driver_check.kernels.trial import Plan, prepare


def sample_launch(
    d: Driver, *, large: bool = False, failing: bool = False, device: int = 0
) -> Launch:
    """It has a stream and buffers of its own. The table starts with the simplest kernels."""
    bench = Bench(d, device)
    for name, dtype in offered.offered_kernels(d):
        if entry := offered.all_entries().get(name):
            cases = entry.cases
            for arguments in (
                cases.out_of_range if failing else cases.large if large else cases.small
            ):
                with contextlib.suppress(Declined, NoCase):
                    return prepare(bench, entry, dtype, Plan(arguments, "contiguous", 0))
    raise Absent("no kernel that can fail" if failing else "no kernel that takes a case")
