"""Random numbers. The keys are fixed, so a driver passes always or never."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torch_mydev._tools.porting.driver_check.kernels.case import Case, Draw, Output
from torch_mydev._tools.porting.driver_check.kernels.entry import Cases

# The chance that a sound generator fails one statistical test.
_RISK = 1e-9
_LONG = 2**17 + 3


class _Law(NamedTuple):
    scalars: list[int] | list[float]
    dtype: torch.dtype
    allows: Callable[[Tensor], Tensor]
    marks: Tensor  # Where to compare the share of the numbers that are no greater.
    cdf: Callable[[Tensor], Tensor]


def _uniform(d: Draw, number: int) -> _Law:
    is_real = d.dtype.is_floating_point
    ranges = (
        [(0.0, 1.0), (-3.0, 5.0), (64.0, 66.0)]
        if is_real
        else [(-3, 7), (0, 2**40), (-(2**61), 2**61)]
    )
    low, high = ranges[number]
    marks = torch.linspace(low, high, 65, dtype=torch.float64)
    return _Law(
        [low, high],
        d.dtype,
        lambda x: (x >= low) & (x < high),
        marks,
        lambda t: (((t if is_real else t.floor() + 1) - low) / (high - low)).clamp(0, 1),
    )


def _normal(d: Draw, number: int) -> _Law:
    mean, std = [(0.0, 1.0), (-3.0, 0.5), (2.0, 7.0)][number]
    marks = mean + std * torch.linspace(-4, 4, 65, dtype=torch.float64)

    def allows(x: Tensor) -> Tensor:
        return (x - mean).abs() < 9 * std  # One number in 10^18 is not.

    return _Law([mean, std], d.dtype, allows, marks, lambda t: torch.special.ndtr((t - mean) / std))


def _mask(d: Draw, number: int) -> _Law:
    p = [0.3, 0.0, 0.9][number]
    marks = torch.zeros(1, dtype=torch.float64)
    return _Law([p], torch.uint8, lambda x: (x <= 1) & (x >= (p == 0)), marks, lambda t: t + p)


def _wrong_shares(x: Tensor, law: _Law) -> str | None:
    """The Dvoretzky-Kiefer-Wolfowitz inequality, with room for rounding to the dtype."""
    found = torch.searchsorted(x.double().sort().values, law.marks, right=True) / len(x)
    rounding = torch.finfo(x.dtype).eps * law.marks.abs() if x.is_floating_point() else 0
    chance = math.sqrt(math.log(2 / _RISK) / (2 * len(x)))
    least, most = law.cdf(law.marks - rounding) - chance, law.cdf(law.marks + rounding) + chance
    for at in ((found < least) | (found > most)).nonzero().flatten()[:1]:
        mark, share = law.marks[at], law.cdf(law.marks)[at]
        return f"{found[at]:.2%} of the numbers are {mark:g} or less, and not {share:.2%}"
    return None


def _dependence(x: Tensor, other: Tensor) -> str | None:
    """Azuma's inequality, on which side of their mean the numbers are, at every distance."""
    a, b = ((y.double() > y.double().mean()).double() for y in (x, other))
    a, b = a - a.mean(), b - b.mean()
    limit = math.sqrt(2 * len(a) * math.log(2 * len(a) / _RISK)) * a.abs().max() * b.abs().max()
    if (a @ b).abs() > limit:
        return "another key gives much the same numbers"
    padded = 3 << len(a).bit_length() - 1
    sums = torch.fft.irfft(torch.fft.rfft(a, padded).abs() ** 2, padded)[1 : padded - len(a)].abs()
    if sums.max() > limit:
        return f"numbers that are {int(sums.argmax()) + 1} apart depend on each other"
    return None


def _case(
    name: str, law_of: Callable[[Draw, int], _Law], d: Draw, length: int, number: int
) -> Case:
    law = law_of(d, number)

    def call(key: int) -> Case:
        output = Output(d.blank([length], law.dtype), None)
        return Case([d.input(torch.tensor(key), torch.int64)], [output], law.scalars)

    key, other = (d.random.randrange(-(2**63), 2**63) for _ in range(2))

    def judge(outputs: list[Tensor]) -> str | None:
        (x,) = outputs
        for at in (~law.allows(x)).nonzero().flatten()[:1]:
            return f"element {int(at)} is {x[at].item()}, which is out of range"
        if not torch.equal(x, d.run(name, call(key))[0]):
            return "the same key gives other numbers in a second launch"
        if length < _LONG:
            return None
        return _wrong_shares(x, law) or _dependence(x, d.run(name, call(other))[0])

    case = call(key)
    case.judge = judge
    return case


_SMALL = [(length, i % 3) for i, length in enumerate((67, 1, 2, 3, 256, 1025))]
UNIFORM, NORMAL, RANDOM_MASK = (
    Cases(partial(_case, name, law), _SMALL, [(_LONG, number) for number in range(3)])
    for name, law in (("uniform", _uniform), ("normal", _normal), ("random_mask", _mask))
)
