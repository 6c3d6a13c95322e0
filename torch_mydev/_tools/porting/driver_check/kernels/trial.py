"""Runs all the cases of one kernel and dtype."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_mydev._tools.porting.driver_check.driver import Absent, Driver, Fault
from torch_mydev._tools.porting.driver_check.huge_buffer import huge_buffer
from torch_mydev._tools.porting.driver_check.kernels import offered
from torch_mydev._tools.porting.driver_check.kernels.case import (
    DENSE_LAYOUTS,
    LAYOUTS,
    Case,
    Declined,
    Draw,
    NoCase,
    label_of,
)
from torch_mydev._tools.porting.driver_check.kernels.entry import Entry
from torch_mydev._tools.porting.driver_check.kernels.launch import Bench, Launch


class Tally(NamedTuple):
    right: int
    declined: int


class Plan(NamedTuple):
    arguments: tuple[Any, ...]
    layout: str
    turn: int


def plans(entry: Entry) -> Iterator[Plan]:
    layouts = DENSE_LAYOUTS if entry.is_contiguous else LAYOUTS
    cases = entry.cases
    pairs = [(arguments, layout) for arguments in cases.small for layout in layouts]
    # A large case is slow, so it gets the usual layout and one other.
    others = layouts[2:] or layouts[1:]
    for i, arguments in enumerate([*cases.large, *cases.out_of_range]):
        pairs += [(arguments, layouts[0]), (arguments, others[i % len(others)])]
    return (Plan(*pair, turn) for turn, pair in enumerate(pairs))


def prepare(
    bench: Bench, entry: Entry, dtype: torch.dtype, plan: Plan, far: tuple[int, int] | None = None
) -> Launch:
    """Raises Declined or NoCase."""
    d = bench.d

    def run(name: str, case: Case) -> list[Tensor]:
        launch = Launch(bench, offered.all_entries()[name], dtype, case)
        return launch.outputs(launch.run())

    def dtypes_of(name: str | None) -> list[torch.dtype]:
        return offered.dtypes_of(d, name, bench.device)

    draw = Draw(dtype, plan.layout, plan.turn, d.table.abi_minor, dtypes_of, run)
    case = entry.cases.make(draw, *plan.arguments)
    shift = 0 if plan.layout == "contiguous" else 1 + plan.turn // 2 % 3
    return Launch(bench, entry, dtype, case, shift, far)


class KernelTrials:
    """Keeps a process's buffers from one kernel to the next."""

    def __init__(self, has_large_offsets: bool) -> None:
        self._has_large_offsets = has_large_offsets
        self._bench: Bench | None = None
        self._far: tuple[int, int] | None = None

    def run(self, name: str, dtype: torch.dtype, d: Driver) -> Tally:
        entry = offered.all_entries().get(name)
        if entry is None:
            raise Absent(offered.why_unchecked(name))
        label = label_of(name, dtype)
        d.on_subject(label)
        if self._bench is None:
            self._bench = Bench(d)
            with contextlib.suppress(Absent):
                self._far = huge_buffer(d, self._bench.stream) if self._has_large_offsets else None
        try:
            return self._run_cases(self._bench, entry, dtype)
        except Fault as fault:
            if fault.slot == label:
                raise
            raise Fault(label, str(fault)) from None

    def _run_cases(self, bench: Bench, entry: Entry, dtype: torch.dtype) -> Tally:
        right, declined, reason = list[Plan](), 0, ""
        for plan in plans(entry):
            try:
                _expect_right(prepare(bench, entry, dtype, plan))
                right.append(plan)
            except Declined:
                declined += 1
            except NoCase as why:
                reason = reason or str(why)
        if not any(plan.arguments not in entry.cases.out_of_range for plan in right):
            raise Absent("it declines every case" if declined else reason)

        # The same call again, so that only the circumstances can be the cause.
        launch = prepare(bench, entry, dtype, right[0])
        bench.d.keep_busy(bench.stream, milliseconds=3)
        cause = "it overtakes earlier work, or uses the launch's arrays after the call: "
        _expect_right(launch, f"on a busy stream {cause}")
        repeats = 1
        if self._far:
            with contextlib.suppress(NoCase):
                launch = prepare(bench, entry, dtype, right[0], self._far)
                _expect_right(launch, f"with operands past offset {self._far[1]}, ")
                repeats += 1
        return Tally(len(right) + repeats, declined)


def _expect_right(launch: Launch, circumstances: str = "") -> None:
    if problem := launch.problem(launch.run()):
        raise Fault(launch.label, f"{circumstances}{problem}, for {launch.call}")
