"""Compares random results, which no two devices share: by seeding, and by distribution."""

from collections.abc import Callable

import torch

from torch_mydev.conformance._judging.tolerances import Tolerance
from torch_mydev.conformance._judging.values import comparable, difference

# Runs the call once more, after seeding if given a seed, and returns the values of each result.
Draw = Callable[[int | None], list[torch.Tensor]]

_LEAST_DRAWS, _MOST_DRAWS = 32, 96
_WANTED_VALUES = 2048
_QUANTILES = torch.tensor([0.02, 0.1, 0.25, 0.4, 0.5, 0.6, 0.75, 0.9, 0.98], dtype=torch.float64)
# The seeds are fixed, but a sweep makes some 100,000 of these tests, and none may fail by chance.
_STANDARD_ERRORS = 6.5


def manual_seed(device: torch.device, seed: int) -> None:
    """As torch.manual_seed, less the millisecond that it spends on devices that are absent."""
    torch.default_generator.manual_seed(seed)
    if seed_all := getattr(torch.get_device_module(device), "manual_seed_all", None):
        seed_all(seed)
    elif device.type != "cpu":
        torch.manual_seed(seed)


def seeding_fault(draw: Draw, override: Tolerance) -> str | None:
    for a, b in zip(draw(1), draw(1), strict=True):
        if difference(a, b, override.for_dtype(a.dtype)):
            return "the same seed gives other results"
    return None


def distribution_fault(on_device: Draw, on_cpu: Draw, override: Tolerance) -> str | None:
    prototypes = on_cpu(0)
    for ours, theirs in zip(on_device(0), prototypes, strict=True):
        if fault := _repeats_within(ours, theirs):
            return fault
    size = max(1, sum(prototype.numel() for prototype in prototypes))
    count = min(max(_WANTED_VALUES // size, _LEAST_DRAWS), _MOST_DRAWS)
    results = zip(prototypes, _draws(on_device, count), _draws(on_cpu, count), strict=True)
    for index, (prototype, actual, expected) in enumerate(results):
        tolerance = override.for_dtype(prototype.dtype)
        if expected.numel() and (
            fault := _stuck(actual, expected)
            or _alike_within(actual, expected)
            or _apart(actual, expected, tolerance)
            or _other_quantiles(actual, expected, tolerance)
        ):
            return f"in {count} draws of tensor {index}, {fault}"
    return None


def _draws(draw: Draw, count: int) -> list[torch.Tensor]:
    """For each result, a row a draw. The first half have a seed each; the rest follow on."""
    seeds = [number if number < count // 2 else None for number in range(count)]
    rows = [list(map(_as_reals, draw(seed))) for seed in seeds]
    return [torch.stack(result) for result in zip(*rows, strict=True)]


def _as_reals(values: torch.Tensor) -> torch.Tensor:
    values = values.flatten()
    if len(values) > _WANTED_VALUES:  # Its two ends, and some of the rest.
        ends, step = _WANTED_VALUES // 4, len(values) * 2 // _WANTED_VALUES | 1
        values = torch.cat([values[:ends], values[ends:-ends:step], values[-ends:]])
    values = comparable(values)
    reals = torch.view_as_real(values) if values.is_complex() else values.double()
    return reals.flatten().nan_to_num(1e300, 1e299, -1e299)


def _repeats_within(actual: torch.Tensor, expected: torch.Tensor) -> str | None:
    """A counter that wraps gives a long tensor the same numbers again."""
    if (
        expected.dtype not in (torch.float32, torch.float64)
        or expected.numel() < 2 * _WANTED_VALUES
    ):
        return None
    ours, theirs = (len(values.unique()) for values in (actual, expected))
    if theirs < expected.numel() * 0.9 or ours > theirs * 0.75:
        return None
    return f"a draw has {ours} different values, against {theirs} on the CPU"


def _stuck(actual: torch.Tensor, expected: torch.Tensor) -> str | None:
    causes = ("every seed gives the same result", "each call repeats the one before")
    for ours, theirs, cause in zip(actual.chunk(2), expected.chunk(2), causes, strict=True):
        if (ours == ours[0]).all() and len(theirs.unique(dim=0)) > len(theirs) * 3 // 4:
            return cause
    return None


def _alike_within(actual: torch.Tensor, expected: torch.Tensor) -> str | None:
    """One number for a whole tensor has the right distribution over many draws, too."""
    if actual.shape[1] < 2:
        return None
    ours, theirs = (
        (draws[:, 1:] == draws[:, :-1]).double().mean(1) for draws in (actual, expected)
    )
    error = ((ours.var() + theirs.var()) / len(ours)).sqrt()
    if ours.mean() - theirs.mean() <= 0.25 + _STANDARD_ERRORS * error:
        return None
    return (
        f"{ours.mean():.0%} of the elements equal the next, against {theirs.mean():.0%} on the CPU"
    )


def _apart(actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> str | None:
    """Each element's draws must overlap the CPU's. That also judges those that are not random."""
    low, high = expected.aminmax(dim=0)
    apart = (actual.amax(0) < low - tolerance.around(low)) | (
        actual.amin(0) > high + tolerance.around(high)
    )
    if not apart.any():
        return None
    at = int(apart.nonzero()[0])
    return (
        f"element {at} lies in [{actual[:, at].min():.6g}, {actual[:, at].max():.6g}] on the "
        f"device, and in [{low[at]:.6g}, {high[at]:.6g}] on the CPU"
    )


def _other_quantiles(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance
) -> str | None:
    """Welch's test on the share of each draw that lies beyond each of the CPU's quantiles.

    The elements of a draw may depend on each other, as under dropout2d; whole draws do not.
    """
    pooled = expected.flatten().sort().values
    marks = pooled[(_QUANTILES * (len(pooled) - 1)).long()]
    for sign, words in ((1, "at most"), (-1, "at least")):
        # With the slack, it does not matter how a value that many elements share is rounded.
        theirs = _shares(sign * expected, sign * marks)
        ours = _shares(sign * actual, sign * marks + tolerance.around(marks))
        error = ((theirs.var(0) + ours.var(0)) / len(ours)).sqrt()
        excess = theirs.mean(0) - ours.mean(0) - _STANDARD_ERRORS * error - 3 / len(pooled)
        if excess.max() > 0:
            at = excess.argmax()
            return (
                f"{ours.mean(0)[at]:.1%} of the values are {words} {marks[at]:.6g}, "
                f"against {theirs.mean(0)[at]:.1%} on the CPU"
            )
    return None


def _shares(draws: torch.Tensor, marks: torch.Tensor) -> torch.Tensor:
    return torch.stack([(draws <= mark).sum(1) for mark in marks], 1) / draws.shape[1]
