"""Tests a driver against the ABI's contract, through ctypes, with no part of the runtime."""

import itertools
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch_mydev._tools.porting.driver_check import checks
from torch_mydev._tools.porting.driver_check.checks.extents import large_offsets
from torch_mydev._tools.porting.driver_check.isolation import Result, run_jobs
from torch_mydev._tools.porting.driver_check.kernels import offered
from torch_mydev._tools.porting.driver_check.kernels.case import label_of
from torch_mydev._tools.porting.driver_check.kernels.trial import KernelTrials

_NAME_WIDTH = 29


class Outcome(NamedTuple):
    check: str
    # "ok", "FAILED", "absent" if the driver lacks it, or "skipped" if it has it, unchecked
    verdict: str
    message: str = ""


def check_driver(path: Path, timeout: int, only: list[str] | None = None) -> Iterator[Outcome]:
    """`only` chooses kernels by globs on "name/dtype" or "name". The slots are always checked."""
    has_large_offsets = False
    for check in checks.BASIC + checks.OTHERS:
        yield (outcome := check_slots(check, path, timeout))
        if outcome.verdict == "FAILED" and check in checks.BASIC:
            return
        has_large_offsets |= check is large_offsets and outcome.verdict == "ok"
    yield from check_kernels(path, timeout, only, has_large_offsets)


def check_slots(check: checks.Check, path: Path, timeout: float) -> Outcome:
    (result,) = run_jobs(path, [check], timeout)
    return Outcome(check.__name__.replace("_", " "), result.verdict, result.value or "")


def check_kernels(
    path: Path, timeout: float, only: list[str] | None, has_large_offsets: bool
) -> Iterator[Outcome]:
    offered.all_entries()  # Once, for all children.
    (found,) = run_jobs(path, [offered.offered_kernels], timeout)
    if found.verdict == "FAILED" or (found.verdict == "absent" and not only):
        yield Outcome("kernels", *found)
        return
    kernels = found.value if found.verdict == "ok" else []
    for glob in only or ():
        if not any(_matches(label_of(*kernel), [glob]) for kernel in kernels):
            yield Outcome("kernels", "FAILED", f'{glob}: it matches no "name/dtype" of the driver')
    kernels = [kernel for kernel in kernels if _matches(label_of(*kernel), only or ["*"])]

    trials = KernelTrials(has_large_offsets)
    results = run_jobs(path, [partial(trials.run, *kernel) for kernel in kernels], timeout)
    labelled = zip((label_of(*kernel).rsplit("/", 1) for kernel in kernels), results, strict=True)
    for name, group in itertools.groupby(labelled, lambda pair: pair[0][0]):
        yield from _outcomes(name, ((dtype, result) for (_, dtype), result in group))


def _matches(label: str, globs: list[str]) -> bool:
    return any(fnmatchcase(label, glob if "/" in glob else f"{glob}/*") for glob in globs)


def _outcomes(name: str, results: Iterable[tuple[str, Result]]) -> Iterator[Outcome]:
    """One for each dtype that fails, and one for all that have the same other verdict."""
    check = name[:_NAME_WIDTH]
    prefix = "" if check == name else f"{name}: "
    passed, skipped, right, declined = [], dict[str, list[str]](), 0, 0
    for dtype, (verdict, value) in results:
        if verdict == "FAILED":
            yield Outcome(check, verdict, value)
        elif verdict == "absent":
            skipped.setdefault(value, []).append(dtype)
        else:
            passed.append(dtype)
            right, declined = right + value.right, declined + value.declined
    if passed:
        calls = f"{right} calls" + f", and {declined} declined" * bool(declined)
        yield Outcome(check, "ok", f"{prefix}{' '.join(passed)}: {calls}")
    for reason, dtypes in skipped.items():
        yield Outcome(check, "skipped", f"{prefix}{' '.join(dtypes)}: not checked, since {reason}")
