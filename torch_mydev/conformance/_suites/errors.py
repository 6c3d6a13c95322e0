"""Inputs that must raise."""

import re
from collections.abc import Callable
from typing import Any

import torch

from torch_mydev.conformance._judging.moving import Mover
from torch_mydev.conformance._judging.run import Run


def check_error(run: Run, error: Any, given: tuple[Any, ...], call: Callable[..., Any]) -> None:
    """`error` is a database's, with a type and a pattern. It counts only if the CPU raises it."""
    run.step("errors")
    on_cpu = Mover(torch.device("cpu"), source=run.device.type)(given)
    run.why_nothing_compared = "the CPU does not raise the errors that the database expects"
    run.step("cpu")
    try:
        call(*on_cpu)
    except Exception as raised:
        if isinstance(raised, error.error_type) and re.search(error.error_regex, str(raised)):
            run.step("errors")
            with run.expect_error("it", error.error_type, error.error_regex):
                call(*given)
