"""A worker process. It reads requests and writes answers, each a line of JSON.

It also keeps its place in a file, which is all that the parent has if it dies.
"""

import faulthandler
import hashlib
import json
import os
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import Any
from unittest import SkipTest

import torch

from torch_mydev.conformance import _suites
from torch_mydev.conformance._judging.run import Run, Wrong, first_line, means_unsupported
from torch_mydev.conformance._results import Case

_LONGEST_MESSAGE = 4000


class _Worker:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._device = _find_device(settings["device"])
        self._environment = _fingerprint(self._device)

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        if "suites" in request:
            quick = self._settings["quick"]
            cases = [_suites.cases_of(s, request["dtypes"], quick) for s in request["suites"]]
            return {
                "cases": [str(case) for suite in cases for case in suite],
                "device": str(self._device),
                "environment": self._environment,
            }
        case = Case.parse(request["case"])
        _suites.cases_of(case.suite, None, False)  # The import is not the case's time.
        try:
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
        except SkipTest as reason:
            answer = {"verdict": "skipped", "message": str(reason)}
        except Exception as error:
            verdict, message = _verdict_of(error)
            answer = {"verdict": verdict, "message": message[:_LONGEST_MESSAGE], **_place(run)}
            answer["is_spent"] = not self._device_works()
        return answer | {"compared": run.compared, "seconds": time.perf_counter() - start}

    def _note_place(self, run: Run) -> None:
        # The alarm ends the process, also when no Python can run, and when the parent is gone.
        signal.alarm(self._settings["timeout"])
        os.pwrite(self._settings["place"], json.dumps(_place(run)).encode() + b"\n", 0)

    def _device_works(self) -> bool:
        """On some devices, one failed kernel fails all that follow."""
        try:
            return torch.ones(2).to(self._device).cpu().tolist() == [1, 1]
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
            print(json.dumps(worker.answer(json.loads(line))), file=answers, flush=True)


def _find_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name) if name else torch.accelerator.current_accelerator()
        if device is None:
            sys.exit("the module registered no accelerator; name the device with --device")
        torch.zeros(1).to(device).cpu()
    except Exception as error:
        hint = "name the package that registers it with --module"
        sys.exit(f"can't copy a tensor to the device and back ({first_line(error)}); {hint}")
    return Run(device).device


def _place(run: Run) -> dict[str, Any]:
    return {"check": run.check, "sample": run.sample, "arguments": run.description or None}


def _verdict_of(error: Exception) -> tuple[str, str]:
    if isinstance(error, Wrong):
        return "wrong", str(error)
    if means_unsupported(error):
        return "unsupported", first_line(error)
    return "error", "".join(traceback.format_exception_only(error)).strip()


def _fingerprint(device: torch.device) -> str:
    """Changes with the code that the process has loaded, and with the device's variables."""
    files = {vars(module).get("__file__") for module in list(sys.modules.values()) if module}
    maps = Path("/proc/self/maps")
    if maps.exists():
        mappings = [line.split(maxsplit=5) for line in os.fsdecode(maps.read_bytes()).splitlines()]
        files |= {fields[5] for fields in mappings if len(fields) == 6 and "x" in fields[1]}
    stamps = [
        (file, os.path.getsize(file), os.path.getmtime(file))
        for file in sorted(file for file in files if isinstance(file, str) and os.path.isfile(file))
    ]
    words = ("TORCH", device.type.upper())
    variables = sorted(item for item in os.environ.items() if any(w in item[0] for w in words))
    return hashlib.sha256(repr((stamps, variables)).encode()).hexdigest()
