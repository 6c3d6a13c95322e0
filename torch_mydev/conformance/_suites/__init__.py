"""The suites. Each module has `entries()`, which maps a name to an Entry."""

import contextlib
import functools
import importlib
import warnings
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from torch_mydev.conformance._judging.describing import dtype_name
from torch_mydev.conformance._judging.lacking import lacking_on
from torch_mydev.conformance._judging.run import Run
from torch_mydev.conformance._results import ANY_DTYPE, Case

# Long sums fail in half precision, limits there and in int64, and alignment in narrow elements.
_QUICK_EXTRAS = {
    "large": ("float16",),
    "extreme": ("float16", "int64"),
    "layouts": ("float16", "bool"),
}


@dataclass(frozen=True)
class Entry:
    check: Callable[[Run, Any], None]  # It gets one of the dtypes, or None if there are none.
    dtypes: Iterable[torch.dtype] | None = None


def cases_of(
    suite: str, dtypes: list[str] | None, *, quick: bool, huge: bool = False
) -> list[Case]:
    cases = []
    for name, entry in entries_of(suite).items():
        names = _dtype_names(entry)
        if dtypes is not None:
            names = [dtype for dtype in names if dtype in (*dtypes, ANY_DTYPE)]
        elif quick and suite not in ("models", "runtime"):
            names = _quick_dtypes(name, names)
        cases += [Case(suite, name, dtype) for dtype in names]
    return [case for case in cases if huge or not case.is_huge]


def check(case: Case, run: Run) -> None:
    """Returns if the case passes."""
    entry = entries_of(case.suite).get(case.name)
    if entry is None or case.dtype not in _dtype_names(entry):
        raise ValueError(f"there is no case {case} in torch {torch.__version__}")
    run.lacking = lacking_on(run.device)
    dtype = None
    if entry.dtypes is not None:
        dtype = getattr(torch, case.dtype)
        run.require(dtype)
    torch.manual_seed(0)
    # cuDNN rounds float32 to TF32 unless it is told not to.
    exact = torch.backends.cudnn.flags(torch.backends.cudnn.enabled, allow_tf32=False)
    with (
        warnings.catch_warnings(),
        exact if run.device.type == "cuda" else contextlib.nullcontext(),
    ):
        warnings.simplefilter("ignore")
        entry.check(run, dtype)
    run.finish()


@functools.cache
def entries_of(suite: str) -> dict[str, Entry]:
    # torch's databases take seconds to import, so only the suites in use are.
    entries: dict[str, Entry] = importlib.import_module(f"{__name__}.{suite}").entries()
    return entries


def _dtype_names(entry: Entry) -> list[str]:
    return [ANY_DTYPE] if entry.dtypes is None else sorted(map(dtype_name, set(entry.dtypes)))


def _quick_dtypes(name: str, dtypes: list[str]) -> list[str]:
    """float32, and others that differ from entry to entry, but not from run to run."""
    base, _, kind = name.partition("@")
    turn = zlib.crc32(base.encode())
    others = [dtype for dtype in dtypes if dtype != "float32"]
    if kind in _QUICK_EXTRAS and "float32" in dtypes:
        others = [dtype for dtype in _QUICK_EXTRAS[kind] if dtype in dtypes]
        return [dtype for dtype in dtypes if dtype in ("float32", *others)]
    if kind and "float32" in dtypes:
        return ["float32"]
    other = others[turn % len(others)] if others else None
    return [dtype for dtype in dtypes if dtype in ("float32", other)]
