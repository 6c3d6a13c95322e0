"""Inputs that must raise."""

import contextlib
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torch_mydev.conformance._judging.lacking import CpuStandIns, dtypes_made_by, excuses
from torch_mydev.conformance._judging.moving import Mover
from torch_mydev.conformance._judging.run import Run, Wrong
from torch_mydev.conformance._judging.trials import Outcomes


def made_for_device(run: Run, make: Callable[[], Iterable[Any]]) -> list[Any]:
    with CpuStandIns(run) if run.lacking else contextlib.nullcontext():
        return list(make())


def check_error(run: Run, error: Any, given: tuple[Any, ...], call: Callable[..., Any]) -> None:
    """`error` is a database's, with a type and a pattern. It counts only if the CPU raises it."""
    run.step("errors")
    move = Mover(torch.device("cpu"), source=run.device.type)
    on_cpu = move(given)
    if run.leaves_out(*move.dtypes):
        return
    run.why_nothing_compared = "the CPU does not raise the errors that the database expects"
    run.step("cpu")
    try:
        call(*on_cpu)
    except Exception as raised:
        if not (isinstance(raised, error.error_type) and re.search(error.error_regex, str(raised))):
            return
    else:
        return

    def trial(move: Mover) -> Outcomes:
        yield "values", call(*move(on_cpu))

    run.trial, run.outcome = trial, "errors"
    run.step("errors")
    try:
        with run.expect_error("it", error.error_type, error.error_regex):
            call(*given)
    except Exception as fault:
        cause = (fault.__context__ if isinstance(fault, Wrong) else None) or fault
        if not excuses(run, cause, lambda: dtypes_made_by(lambda: call(*on_cpu))):
            raise
