"""Runs the conformance command, and makes reports without it."""

import json
import sys

from support import ROOT, run
from torch_mydev.conformance._results import Case, Report, Result

BACKENDS = ROOT / "tests/conformance/backends"
COMMAND = [sys.executable, "-m", "torch_mydev", "conformance"]


def conformance(folder, *arguments, **environment):
    """Returns the process, and the results by case. Its files and its journal go in `folder`."""
    report = folder / "report.json"
    report.unlink(missing_ok=True)
    search_path = f"{BACKENDS}:{ROOT}"
    environment = {"PYTHONPATH": search_path, "XDG_CACHE_HOME": folder / "cache"} | environment
    process = run([*COMMAND, "--json", report, *arguments], check=False, cwd=folder, **environment)
    results = json.loads(report.read_text())["results"] if report.exists() else []
    return process, {result["case"]: result for result in results}


MARKUP = "</script><!-- <img src=x onerror=\"document.title='changed'\"> & \x01 \ud800 é"


def example_report():
    def failure(case, verdict, message):
        return Result(Case.parse(case), verdict, 0, 0.5, "values", 2, "(x)", message, "print(1)\n")

    results = [
        Result(Case.parse("ops/add/float32"), "pass", 12),
        Result(Case.parse("ops/add/int64"), "pass", 9),
        failure("ops/add/bfloat16", "wrong", "3 of 5 elements differ"),
        failure("ops/mm/float32", "unsupported", "no mm"),
        failure("ops/sort/float32", "error", MARKUP),
        failure("modules/nn.LSTM/float32", "crash", "the worker got SIGSEGV"),
        failure("optim/Adam/float32", "timeout", "a step took longer than --timeout"),
        Result(Case.parse("runtime/devices.two_devices/any"), "skipped", message="needs two"),
        Result(Case.parse("ops/mm/float64"), "declared", message="toy:0 lacks float64"),
    ]
    return Report("toy:0", "toy", "2.13.0", False, 3.0, results)
