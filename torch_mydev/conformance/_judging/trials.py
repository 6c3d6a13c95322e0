"""Runs the same code on the CPU and on the device, and compares what it yields."""

import contextlib
import enum
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_mydev.conformance._judging import lacking, randomness, snapshots
from torch_mydev.conformance._judging.moving import Mover
from torch_mydev.conformance._judging.rules import Rules
from torch_mydev.conformance._judging.run import Run, Wrong
from torch_mydev.conformance._judging.snapshots import Snapshot
from torch_mydev.conformance._judging.tolerances import Tolerance
from torch_mydev.conformance._judging.values import difference

# A trial takes its inputs through the mover, and yields outcomes with their names. Those that the
# CPU gives before it raises are compared, so an op with no backward has its values judged.
Outcomes = Iterator[tuple[str, Any]]
Trial = Callable[[Mover], Outcomes]

Taken = dict[str, list[Snapshot]]

_CPU = torch.device("cpu")
_NEARBY_INPUTS = 8
_TOO_MANY_TO_KEEP = 1 << 22  # Elements, for so many results.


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
    run.trial, run.trials = trial, run.trials + 1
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

    outcomes, references = trial(Mover(run.device)), _References(trial, expected, move.largest)
    done = 0
    for name, theirs in expected.items():
        run.outcome = name
        run.step(variant or name)
        try:
            ours = snapshots.take(next(outcomes)[1])
        except Exception as error:
            if not lacking.excuses(run, error, functools.partial(_dtypes_made, trial, done)):
                raise
            if done == 0:
                return Kind.DECLARED
            break
        start = f"{name}: " if variant else ""
        if fault := _trait_fault(ours, theirs, run.device):
            raise Wrong(start + fault)
        has_values = not is_random and not rules.values_are_undefined
        for index, (actual, known) in enumerate(zip(ours, theirs, strict=True)):
            if has_values and actual.values is not None and known.values is not None:
                found = rules.fault(
                    actual.values,
                    known.values,
                    # A Python float is only as exact as the tensors that it came from.
                    known.traits.get("dtype", rules.dtype),
                    functools.partial(references.of, name, index),
                    terms=move.largest,
                    gradients=[
                        s.values for s in theirs if s.values is not None and name == "gradients"
                    ],
                )
                if found:
                    raise Wrong(f"{start}{_place(index, theirs)}{found}", found)
        run.compared += bool(theirs)
        done += 1
    if not is_random:
        return Kind.DETERMINED

    on_device = functools.partial(_draw, trial, run.device, done)
    on_cpu = functools.partial(_draw, trial, _CPU, done)
    run.outcome = "seeding"
    run.step(variant or run.outcome)
    if fault := randomness.seeding_fault(on_device, rules.override):
        raise Wrong(fault)
    run.outcome = "distribution"
    run.step(variant or run.outcome)
    if fault := randomness.distribution_fault(on_device, on_cpu, rules.override):
        raise Wrong(fault)
    return Kind.RANDOM


def compare_non_contiguous(
    run: Run,
    strided: Trial,
    plain: Trial,
    rules: Rules,
    variant: str = "non-contiguous",
    *,
    only_if_misread: bool = False,
) -> None:
    """The two trials have the same values in other layouts.

    A few CPU kernels misread strides. A device need not copy that, so it also passes if it gives
    for the strided inputs what the CPU gives for the plain ones. Where the CPU's two results are
    far apart, torch does not take that layout for the op, and no device is held to it.
    """
    try:
        compare(run, strided, rules, variant)
    except Wrong as fault:
        outcome = run.outcome
        with contextlib.suppress(Wrong):
            if not only_if_misread:
                compare(run, _either(plain, strided), rules, variant)
                return
        if not _cpu_misreads(strided, plain, outcome):
            run.trial, run.outcome = strided, outcome
            raise fault from None


def _cpu_misreads(strided: Trial, plain: Trial, outcome: str) -> bool:
    state = torch.get_rng_state()
    name = outcome if outcome == "gradients" else "values"
    results = [_on_cpu(trial).get(name, []) for trial in (strided, plain)]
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
    """See Note [The wider reference]. Each is computed only when it is needed.

    They do without oneDNN, which only some processors take for half precision, so that what passes
    on a processor without it passes on all.
    """

    def __init__(self, trial: Trial, expected: Taken, elements: int) -> None:
        self._nudges = range(_NEARBY_INPUTS if elements < _TOO_MANY_TO_KEEP else 0)
        self._expected = expected
        self._trial = trial
        self._run = functools.cache(self._compute)

    def _compute(self, **options: Any) -> Taken:
        with without_onednn():
            return _on_cpu(self._trial, **options)

    def of(self, name: str, index: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        def values_in(taken: Taken) -> torch.Tensor | None:
            found, like = taken.get(name, []), self._expected[name]
            fits = len(found) == len(like) and found[index].shape == like[index].shape
            return found[index].values if fits else None

        expected, exact = values_in(self._expected), values_in(self._run(widen=True))
        if expected is None or exact is None:
            return
        yield expected, exact
        for nudge in (*self._nudges, None):
            narrow = values_in(self._run(nudge=nudge))
            wide = exact if nudge is None else values_in(self._run(nudge=nudge, widen=True))
            if narrow is not None and wide is not None:
                yield narrow, wide


@contextlib.contextmanager
def without_onednn() -> Iterator[None]:
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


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


def _place(index: int, among: list[Snapshot]) -> str:
    return f"in value {index} of {len(among)}, " if len(among) > 1 else ""
