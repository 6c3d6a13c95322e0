"""Grades a torch backend against the CPU. `python -m torch_mydev conformance` runs it.

It reaches a device through torch's public interface alone, and needs nothing of mydev compiled.
"""

import torch

__all__ = ["reproduce"]


def reproduce(case: str, device: str | torch.device, sample: int | None = None) -> None:
    """Runs one case of a report, such as "ops/add/float32", in this process.

    `sample` narrows it to one input. Raises what the device raises, AssertionError if the device is
    wrong, and unittest.SkipTest if nothing could be compared, as when the device lacks the dtype.
    """
    from torch_mydev.conformance import _suites
    from torch_mydev.conformance._judging.run import Run
    from torch_mydev.conformance._results import Case

    _suites.check(Case.parse(case), Run(device, only_sample=sample))
