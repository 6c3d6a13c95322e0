"""The suites. Each module has `entries()`, which maps a name to an Entry."""

import contextlib
import functools
import importlib
import warnings
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from torch_mydev.conformance._judging.describing import dtype_name
from torch_mydev.conformance._judging.lacking import lacking_on
from torch_mydev.conformance._judging.run import Run
from torch_mydev.conformance._results import ANY_DTYPE, Case

_MAIN_DTYPES = (torch.float32, torch.int64, torch.complex64)


@dataclass(frozen=True)
class Entry:
    check: Callable[[Run, Any], None]  # It gets one of the dtypes, or None if there are none.
    dtypes: Iterable[torch.dtype] | None = None
    quick_dtypes: Iterable[torch.dtype] | None = None  # Those of them that a quick run takes.


def cases_of(
    suite: str, dtypes: list[str] | None, *, quick: bool, huge: bool = False
) -> list[Case]:
    cases = []
    for name, entry in entries_of(suite).items():
        names = _dtype_names(entry)
        if dtypes is not None:
            names = [dtype for dtype in names if dtype in (*dtypes, ANY_DTYPE)]
        elif quick and entry.quick_dtypes is not None:
            names = [dtype for dtype in names if getattr(torch, dtype) in entry.quick_dtypes]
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
    exact = _exact_cuda() if run.device.type == "cuda" else contextlib.nullcontext()
    with warnings.catch_warnings(), exact:
        warnings.simplefilter("ignore")
        entry.check(run, dtype)
    run.finish()


@contextlib.contextmanager
def _exact_cuda() -> Iterator[None]:
    """Unless told not to, cuDNN rounds float32 to TF32, and cuBLAS sums halves in halves."""
    cublas = torch.backends.cuda.matmul
    names = [f"allow_{half}_reduced_precision_reduction" for half in ("fp16", "bf16")]
    before = {name: getattr(cublas, name) for name in names}
    try:
        for name in names:
            setattr(cublas, name, False)
        with torch.backends.cudnn.flags(torch.backends.cudnn.enabled, allow_tf32=False):
            yield
    finally:
        for name, value in before.items():
            setattr(cublas, name, value)


@functools.cache
def entries_of(suite: str) -> dict[str, Entry]:
    # torch's databases take seconds to import, so only the suites in use are.
    entries: dict[str, Entry] = importlib.import_module(f"{__name__}.{suite}").entries()
    return entries


def _dtype_names(entry: Entry) -> list[str]:
    return [ANY_DTYPE] if entry.dtypes is None else sorted(map(dtype_name, set(entry.dtypes)))


def main_dtype(dtypes: Collection[torch.dtype]) -> torch.dtype:
    """The one that gets the most samples."""
    return next((dtype for dtype in _MAIN_DTYPES if dtype in dtypes), min(dtypes, key=str))


def with_two_quick_dtypes(
    name: str, check: Callable[[Run, Any], None], dtypes: Collection[torch.dtype]
) -> Entry:
    """float32 and one more, which differs from entry to entry, but not from run to run."""
    others = sorted(set(dtypes) - {torch.float32}, key=str)
    turn = zlib.crc32(name.encode()) % max(1, len(others))
    return Entry(check, dtypes, [torch.float32, *others[turn : turn + 1]])
