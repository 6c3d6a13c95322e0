"""Runs the same code on the CPU and on the device, and compares what it yields."""

import enum
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from torch_mydev.conformance._judging import lacking, randomness, snapshots
from torch_mydev.conformance._judging.moving import Mover
from torch_mydev.conformance._judging.run import Run, Wrong
from torch_mydev.conformance._judging.snapshots import Snapshot
from torch_mydev.conformance._judging.tolerances import Tolerance
from torch_mydev.conformance._judging.values import References, comparable, difference

# A trial takes its inputs through the mover, and yields outcomes with their names. Those that the
# CPU gives before it raises are compared, so an op with no backward has its values judged.
Outcomes = Iterator[tuple[str, Any]]
Trial = Callable[[Mover], Outcomes]

Taken = dict[str, list[Snapshot]]

_CPU = torch.device("cpu")
_NEARBY_INPUTS = 8
_MASK_SIZE = 9000  # Attention masks add -1e4 or less, which says nothing of the other values' size.


@dataclass(frozen=True)
class Rules:
    dtype: torch.dtype
    override: Tolerance = field(default_factory=Tolerance)
    values_are_undefined: bool = False
    # For real workloads, whose gradients may lie wholly under torch's fixed absolute tolerance. If
    # set, that tolerance follows the largest value of a result, or this if it is larger.
    least_scale: float | None = None

    def tolerance_for(self, expected: Snapshot) -> Tolerance:
        # A Python float is only as exact as the tensors that it came from.
        dtype = expected.traits.get("dtype", self.dtype)
        tolerance = self.override.for_dtype(dtype)
        if self.least_scale is None or not tolerance.rtol or expected.values is None:
            return tolerance
        sizes = comparable(expected.values).abs()
        sizes = sizes[sizes < _MASK_SIZE]
        info = torch.finfo(dtype)
        scale = max(float(sizes.max()) if sizes.numel() else 0, self.least_scale, info.tiny)
        return Tolerance(tolerance.rtol, (2 if dtype.itemsize < 4 else 64) * info.eps * scale)


class Kind(enum.Enum):
    """What a trial turned out to be, on the CPU."""

    REFUSED = enum.auto()
    DECLARED = enum.auto()  # It needs a dtype that the device lacks.
    RANDOM = enum.auto()
    DETERMINED = enum.auto()


def compare(run: Run, trial: Trial, rules: Rules, variant: str | None = None) -> Kind:
    """Raises Wrong, or what the device raises.

    A failure is named after the variant, or else after the outcome.
    """
    run.step("cpu")
    state = torch.get_rng_state()
    move = Mover(_CPU)
    expected = _taken(trial(move), on_error=run.cpu_refused)
    if not expected:
        return Kind.REFUSED
    results = [s.traits["dtype"] for taken in expected.values() for s in taken if s.device]
    if run.leaves_out(*move.dtypes, *results):
        return Kind.DECLARED
    is_random = not torch.equal(state, torch.get_rng_state())

    outcomes, references = trial(Mover(run.device)), _References(trial, expected)
    done = 0
    for name, theirs in expected.items():
        run.step(variant or name)
        try:
            ours = snapshots.take(next(outcomes)[1])
        except Exception as error:
            if not lacking.excuses(run, error, functools.partial(_dtypes_made, trial, done)):
                raise
            if done == 0:
                return Kind.DECLARED
            break
        fault = _trait_fault(ours, theirs, run.device)
        if not fault and not is_random and not rules.values_are_undefined:
            fault = _value_fault(ours, theirs, rules, functools.partial(references.of, name))
        if fault:
            raise Wrong(f"{name}: {fault}" if variant else fault)
        run.compared += bool(theirs)
        done += 1
    if not is_random:
        return Kind.DETERMINED

    on_device = functools.partial(_draw, trial, run.device, done)
    on_cpu = functools.partial(_draw, trial, _CPU, done)
    run.step(variant or "seeding")
    if fault := randomness.seeding_fault(on_device, rules.override):
        raise Wrong(fault)
    run.step(variant or "distribution")
    if fault := randomness.distribution_fault(on_device, on_cpu, rules.override):
        raise Wrong(fault)
    return Kind.RANDOM


def compare_non_contiguous(
    run: Run, strided: Trial, plain: Trial, rules: Rules, variant: str = "non-contiguous"
) -> None:
    """The two trials have the same values in other layouts.

    A few CPU kernels misread strides. A device need not copy that, so it also passes if it gives
    for the strided inputs what the CPU gives for the plain ones. Where the CPU's two results are
    far apart, torch does not take that layout for the op, and no device is held to it.
    """
    try:
        compare(run, strided, rules, variant)
    except Wrong as fault:
        try:
            compare(run, _either(plain, strided), rules, variant)
        except Wrong:
            if not _cpu_misreads(strided, plain):
                raise fault from None


def _cpu_misreads(strided: Trial, plain: Trial) -> bool:
    state = torch.get_rng_state()
    results = [_on_cpu(trial).get("values", []) for trial in (strided, plain)]
    return torch.equal(state, torch.get_rng_state()) and any(
        a.values is not None
        and b.values is not None
        and a.traits == b.traits
        and difference(a.values, b.values, Tolerance(0.25, 0.25))
        for a, b in zip(*results, strict=False)
    )


def _either(on_cpu: Trial, on_device: Trial) -> Trial:
    return lambda move: (on_cpu if move.device == _CPU else on_device)(move)


class _References:
    """See Note [The wider reference]. Each is computed only when it is needed."""

    def __init__(self, trial: Trial, expected: Taken) -> None:
        self._expected = expected
        self._run = functools.cache(functools.partial(_on_cpu, trial))

    def of(self, name: str, index: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        def values_in(taken: Taken) -> torch.Tensor | None:
            found, like = taken.get(name, []), self._expected[name]
            fits = len(found) == len(like) and found[index].shape == like[index].shape
            return found[index].values if fits else None

        for nudge in (None, *range(_NEARBY_INPUTS)):
            narrow = values_in(self._expected if nudge is None else self._run(nudge=nudge))
            wide = values_in(self._run(nudge=nudge, widen=True))
            if narrow is not None and wide is not None:
                yield narrow, wide
            elif nudge is None:
                return


def _dtypes_made(trial: Trial, index: int) -> set[torch.dtype]:
    """By the CPU, between the outcome of that index and the one before."""
    outcomes = trial(Mover(_CPU))
    for _ in range(index):
        next(outcomes)
    return lacking.dtypes_made_by(lambda: next(outcomes))


def _on_cpu(trial: Trial, **options: Any) -> Taken:
    return _taken(trial(Mover(_CPU, **options)))


def _taken(outcomes: Outcomes, on_error: Callable[[Exception], None] | None = None) -> Taken:
    taken = {}
    try:
        for name, outcome in outcomes:
            taken[name] = snapshots.take(outcome)
    except Exception as error:
        if on_error is not None:
            on_error(error)
    return taken


def _draw(trial: Trial, device: torch.device, count: int, seed: int | None) -> list[torch.Tensor]:
    if seed is not None:
        randomness.manual_seed(device, seed)
    return [
        snapshot.values
        for _, outcome in itertools.islice(trial(Mover(device)), count)
        for snapshot in snapshots.take(outcome)
        if snapshot.values is not None
    ]


def _trait_fault(ours: list[Snapshot], theirs: list[Snapshot], device: torch.device) -> str | None:
    if len(ours) != len(theirs):
        return f"there are {len(ours)} values, and on the CPU {len(theirs)}"
    for index, (actual, expected) in enumerate(zip(ours, theirs, strict=True)):
        for trait, value in expected.traits.items():
            if actual.traits.get(trait) != value:
                subject = "it" if trait == "value" else f"the {trait}"
                found = f"{subject} is {actual.traits.get(trait, 'not so')}, and on the CPU {value}"
                return _place(index, theirs) + found
        if actual.device not in (None, device):
            return _place(index, theirs) + f"it is on {actual.device}, and should be on {device}"
    return None


def _value_fault(
    ours: list[Snapshot],
    theirs: list[Snapshot],
    rules: Rules,
    references: Callable[[int], References],
) -> str | None:
    for index, (actual, expected) in enumerate(zip(ours, theirs, strict=True)):
        if actual.values is None or expected.values is None:
            continue
        tolerance = rules.tolerance_for(expected)
        if fault := difference(actual.values, expected.values, tolerance, references(index)):
            return _place(index, theirs) + fault
    return None


def _place(index: int, among: list[Snapshot]) -> str:
    return f"in value {index} of {len(among)}, " if len(among) > 1 else ""
