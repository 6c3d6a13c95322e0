"""A worker process. It reads requests and writes answers, each a line of JSON.

It also keeps its place in a file, which is all that the parent has if it dies.
"""

import contextlib
import faulthandler
import functools
import gc
import hashlib
import json
import os
import re
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import Any
from unittest import SkipTest

import torch

from torch_mydev.conformance import _suites
from torch_mydev.conformance._explaining.programs import program_for, program_that_dies
from torch_mydev.conformance._explaining.shrinking import shrink
from torch_mydev.conformance._judging.lacking import lacking_on
from torch_mydev.conformance._judging.run import Declared, Run, first_line, verdict_of
from torch_mydev.conformance._results import Case

_LONGEST_MESSAGE = 4000
_SECONDS_BETWEEN_LOOKS = 0.25


class _Reached(BaseException):
    """No handler of errors stops it."""


class _Worker:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        signal.alarm(settings["timeout"])
        self._device = _find_device(settings["device"])
        signal.alarm(0)
        self._variables = _variables_of(self._device)
        self._files: set[str] = set()
        self._last_look: tuple[set[str], set[str]] | None = None
        self._suites: set[str] = set()

    def new_files(self) -> list[str]:
        """A backend may load code at any op, and a journal must know all that its results used."""
        libraries = _library_files(time.monotonic() // _SECONDS_BETWEEN_LOOKS)
        if (modules := _module_files(len(sys.modules)), libraries) == self._last_look:
            return []
        self._last_look = (modules, libraries)
        new = (modules | libraries) - self._files
        self._files |= new
        return sorted(new)

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        if "suites" in request:
            options = {"quick": self._settings["quick"], "huge": request["huge"]}
            cases = [_suites.cases_of(s, request["dtypes"], **options) for s in request["suites"]]
            return {
                "cases": [str(case) for suite in cases for case in suite],
                "device": str(self._device),
                "variables": self._variables,
            }
        if "program" in request:  # The parent waits to see whether this kills the worker.
            signal.alarm(self._settings["timeout"])
            with contextlib.suppress(Exception):
                exec(request["program"], {"torch": torch})
            signal.alarm(0)
            return {}
        case = Case.parse(request["case"])
        if case.suite not in self._suites:  # The import is not the case's time.
            _suites.entries_of(case.suite)
            self._suites.add(case.suite)
            gc.freeze()
        try:
            if "trials" in request:
                return {"program": self._program(case, request["sample"], request["trials"])}
            return self._judge(case)
        finally:
            signal.alarm(0)

    def _judge(self, case: Case) -> dict[str, Any]:
        run = Run(self._device, quick=self._settings["quick"], on_step=self._note_place)
        run.step("setup")
        start = time.perf_counter()
        try:
            _suites.check(case, run)
            answer: dict[str, Any] = {"verdict": "pass"}
            if run.missed:
                answer["message"] = f"some of it is left out, since {run.why_left_out}"
        except SkipTest as reason:
            verdict = "declared" if isinstance(reason, Declared) else "skipped"
            answer = {"verdict": verdict, "message": str(reason)}
        except Exception as error:
            answer = _failure(error, run) | {"compared": run.compared}
            if self._device_works():
                answer |= self._explained(answer, error, run)
            answer["is_spent"] = not self._device_works()
        return {"compared": run.compared, "seconds": time.perf_counter() - start} | answer

    def _explained(self, answer: dict[str, Any], error: Exception, run: Run) -> dict[str, Any]:
        """Smaller inputs may kill the process, so the parent is told what stands already."""
        self._write_place(answer)
        run.on_step = lambda _: signal.alarm(self._settings["timeout"])
        error = shrink(run, error)
        return _failure(error, run) | {"program": program_for(run, error)}

    def _program(self, case: Case, sample: int | None, trials: int) -> str | None:
        """Of the trial in which another worker died."""

        def stop_there(run: Run) -> None:
            if run.trials == trials:
                raise _Reached

        signal.alarm(self._settings["timeout"])
        run = Run("cpu", only_sample=sample, on_step=stop_there)
        with contextlib.suppress(Exception):
            try:
                _suites.check(case, run)
            except _Reached:
                return program_that_dies(run, self._device)
        return None

    def _note_place(self, run: Run) -> None:
        # The alarm ends the process, also when no Python can run, and when the parent is gone.
        signal.alarm(self._settings["timeout"])
        self._write_place(_place(run) | {"trials": run.trials})

    def _write_place(self, place: dict[str, Any]) -> None:
        os.pwrite(self._settings["place"], json.dumps(place).encode() + b"\n", 0)

    def _device_works(self) -> bool:
        """On some devices, one failed kernel fails all that follow."""
        try:
            return _round_trip(self._device).tolist() == [1, 1]
        except Exception:
            return False


def main() -> None:
    settings = json.loads(sys.argv.pop())
    for channel in ("requests", "answers", "place"):
        os.set_inheritable(settings[channel], False)
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGALRM, all_threads=False, chain=True)
    worker = _Worker(settings)
    with open(settings["requests"]) as requests, open(settings["answers"], "w") as answers:
        for line in requests:
            answer = worker.answer(json.loads(line)) | {"files": worker.new_files()}
            print(json.dumps(answer), file=answers, flush=True)


def _find_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name) if name else torch.accelerator.current_accelerator()
        if device is None:
            sys.exit("the module registered no accelerator; name the device with --device")
        _round_trip(device)
    except Exception as error:
        hint = "name the package that registers it with --module"
        sys.exit(f"can't copy a tensor to the device and back ({first_line(error)}); {hint}")
    return Run(device).device


def _round_trip(device: torch.device) -> torch.Tensor:
    lacking = lacking_on(device)
    usual = (torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int8, torch.uint8)
    dtype = next((dtype for dtype in usual if dtype not in lacking), torch.float32)
    return torch.ones(2, dtype=dtype).to(device).cpu()


def _place(run: Run) -> dict[str, Any]:
    return {"check": run.check, "sample": run.sample, "arguments": run.description or None}


def _failure(error: Exception, run: Run) -> dict[str, Any]:
    verdict, message = verdict_of(error), str(error)
    if verdict == "unsupported":
        message = first_line(error)
    elif verdict == "error":
        message = "".join(traceback.format_exception_only(error)).strip()
    message = run.preface + message
    return {"verdict": verdict, "message": message[:_LONGEST_MESSAGE], **_place(run)}


@functools.lru_cache(maxsize=1)
def _module_files(count: int) -> set[str]:
    """The count is only the cache's key."""
    files = (vars(module).get("__file__") for module in list(sys.modules.values()) if module)
    return {file for file in files if isinstance(file, str)}


@functools.lru_cache(maxsize=1)
def _library_files(moment: float) -> set[str]:
    """A look takes longer than most cases do."""
    maps = Path("/proc/self/maps")
    text = os.fsdecode(maps.read_bytes()) if maps.exists() else ""
    return set(re.findall(r" r-xp [^/\n]*(/.*)", text))


def _variables_of(device: torch.device) -> str:
    words = ("TORCH", device.type.upper())
    variables = sorted(item for item in os.environ.items() if any(w in item[0] for w in words))
    return hashlib.sha256(repr(variables).encode()).hexdigest()
