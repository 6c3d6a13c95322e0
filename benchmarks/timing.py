"""How every benchmark takes its times."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

Step = Callable[[], object]


def time_round(step: Step, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return (time.perf_counter() - start) / repeats


def repeats_for(step: Step, seconds: float) -> int:
    """It also warms the step up."""
    time_round(step, 2)
    first = max(1, int(seconds / 4 / time_round(step, 1)))
    return max(1, int(seconds / time_round(step, first)))


def in_turns(steps: Mapping[str, Step], rounds: int = 15, seconds: float = 0.1) -> dict[str, float]:
    """Each step's median seconds. They take turns, so that drift hits them alike."""
    repeats = {name: repeats_for(step, seconds) for name, step in steps.items()}
    times: list[dict[str, float]] = []
    deadline = time.perf_counter() + 10  # Slow steps get fewer rounds.
    while len(times) < rounds and (len(times) < 5 or time.perf_counter() < deadline):
        times.append({name: time_round(step, repeats[name]) for name, step in steps.items()})
    return {name: statistics.median(row[name] for row in times) for name in steps}
