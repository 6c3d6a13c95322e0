"""Runs the same code on the CPU and on the device, and compares what it yields."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from torch_mydev.conformance._judging import randomness, snapshots
from torch_mydev.conformance._judging.moving import Mover, is_dense, tensors_in
from torch_mydev.conformance._judging.run import Run, Wrong
from torch_mydev.conformance._judging.snapshots import Snapshot
from torch_mydev.conformance._judging.tolerances import Tolerance
from torch_mydev.conformance._judging.values import difference

# A trial takes its inputs through the mover, and yields outcomes with their names. Those that the
# CPU gives before it raises are compared, so an op with no backward there still has its values judged.
Outcomes = Iterator[tuple[str, Any]]
Trial = Callable[[Mover], Outcomes]

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Rules:
    dtype: torch.dtype
    override: Tolerance = field(default_factory=Tolerance)
    values_are_undefined: bool = False


def compare(run: Run, trial: Trial, rules: Rules, variant: str | None = None) -> bool:
    """Raises Wrong, or what the device raises. Returns whether the CPU could run the trial.

    A failure is named after the variant, or else after the outcome.
    """
    run.step("cpu")
    state = torch.get_rng_state()
    expected = _until_error(trial, Mover(_CPU), run.cpu_refused)
    if not expected:
        return False
    is_random = not torch.equal(state, torch.get_rng_state())

    @functools.cache
    def wide() -> dict[str, list[Snapshot]]:
        return _until_error(trial, Mover(_CPU, widen=True), lambda error: None)

    outcomes = trial(Mover(run.device))
    for name, theirs in expected.items():
        run.step(variant or name)
        ours = snapshots.take(next(outcomes)[1])
        fault = _trait_fault(ours, theirs, run.device)
        if not fault and not is_random and not rules.values_are_undefined:
            fault = _value_fault(ours, theirs, rules, lambda name=name: wide().get(name))  # type: ignore[misc]
        if fault:
            raise Wrong(f"{name}: {fault}" if variant else fault)
        run.compared += bool(theirs)

    if is_random:
        on_device = functools.partial(_draw, trial, run.device, len(expected))
        on_cpu = functools.partial(_draw, trial, _CPU, len(expected))
        run.step(variant or "seeding")
        if fault := randomness.seeding_fault(on_device, rules.override):
            raise Wrong(fault)
        run.step(variant or "distribution")
        if fault := randomness.distribution_fault(on_device, on_cpu, rules.override):
            raise Wrong(fault)
    return True


def gradients(results: Any, sources: list[torch.Tensor], move: Mover, lay_out: Any = None) -> Any:
    """Of a fixed, weighted sum of the results. `lay_out` gives the weights their strides."""
    differentiable = [tensor for tensor in tensors_in(results) if tensor.requires_grad]
    outputs = [piece for tensor in differentiable for piece in snapshots.dense_pieces(tensor)]
    sources = [tensor for tensor in sources if tensor.requires_grad]
    if not outputs or not sources:
        return ()
    generator = torch.Generator().manual_seed(0)
    weights = [_weights(output, generator) for output in outputs]
    weights = move(list(map(lay_out, weights)) if lay_out else weights)
    return torch.autograd.grad(outputs, sources, weights, allow_unused=True)


def aliasing(results: Any, inputs: list[torch.Tensor]) -> list[str]:
    """Says of each result which inputs it shares memory with."""

    def has_memory(tensor: torch.Tensor) -> bool:
        return is_dense(tensor) and tensor.numel() != 0

    shared = [
        [i for i, t in enumerate(inputs) if has_memory(t) and torch._C._is_alias_of(t, result)]
        for result in filter(has_memory, tensors_in(results))
    ]
    return [f"a view of input {indices[0]}" if indices else "new memory" for indices in shared]


def _weights(output: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    # Eighths are exact in half precision, so the wider reference gets the same weights.
    parts = torch.randint(-16, 17, (2, *output.shape), generator=generator) / 8
    return (torch.complex(*parts) if output.is_complex() else parts[0].clone()).to(output.dtype)


def _until_error(
    trial: Trial, move: Mover, on_error: Callable[[Exception], None]
) -> dict[str, list[Snapshot]]:
    taken = {}
    try:
        for name, outcome in trial(move):
            taken[name] = snapshots.take(outcome)
    except Exception as error:
        on_error(error)
    return taken


def _draw(trial: Trial, device: torch.device, count: int) -> list[torch.Tensor]:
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
            if actual.traits[trait] != value:
                subject = "it" if trait == "value" else f"the {trait}"
                found = f"{subject} is {actual.traits[trait]}, and on the CPU {value}"
                return _place(index, theirs) + found
        if actual.device not in (None, device):
            return _place(index, theirs) + f"it is on {actual.device}, and should be on {device}"
    return None


def _value_fault(
    ours: list[Snapshot],
    theirs: list[Snapshot],
    rules: Rules,
    wide: Callable[[], list[Snapshot] | None],
) -> str | None:
    def wide_values(index: int) -> torch.Tensor | None:
        taken = wide()
        return taken[index].values if taken and len(taken) == len(theirs) else None

    for index, (actual, expected) in enumerate(zip(ours, theirs, strict=True)):
        if actual.values is None or expected.values is None:
            continue
        # A Python float is only as exact as the tensors that it came from.
        tolerance = rules.override.for_dtype(expected.traits.get("dtype", rules.dtype))
        reference = functools.partial(wide_values, index)
        if fault := difference(actual.values, expected.values, tolerance, reference):
            return _place(index, theirs) + fault
    return None


def _place(index: int, among: list[Snapshot]) -> str:
    return f"in value {index} of {len(among)}, " if len(among) > 1 else ""
