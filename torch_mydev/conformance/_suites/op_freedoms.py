"""Ops that have more than one right answer, so that a device may differ from the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch.testing._internal.opinfo.core import OpInfo

from torch_mydev.conformance._judging.moving import Mover
from torch_mydev.conformance._judging.run import Run, Wrong
from torch_mydev.conformance._judging.trials import Outcomes, Rules, Trial, compare


def _singular(results: Any, call: dict[str, Any]) -> Any:
    return results


_INVARIANTS: dict[str, Callable[..., Any]] = {}


def up_to_freedom(op: OpInfo, trial: Trial, run: Run, rules: Rules, variant: str | None) -> bool:
    return compare(run, trial, rules, variant)
