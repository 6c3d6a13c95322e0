"""A call of a kernel with what it must give, and the means to make one up."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

Shape = Sequence[int]
_Option = TypeVar("_Option")

DENSE_LAYOUTS = ("contiguous", "offset")
LAYOUTS = (*DENSE_LAYOUTS, "permuted", "gapped", "broadcast", "mixed")
# What a formula's own steps may lose, in epsilons. It is OpenCL's limit for pow() and erf(), the
# loosest that it has.
ROUNDINGS = 16


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def label_of(name: str, dtype: torch.dtype) -> str:
    return f"{name}/{name_of(dtype)}"


class Declined(Exception):
    """The driver does not take this call."""


class NoCase(Exception):
    """The runtime never makes this call, for the reason given."""


@dataclass
class Output:
    before: Tensor  # Its layout, and what it holds at the launch.
    # None if anything goes. Where the kernel has a choice, a function of what it gave.
    want: Tensor | Callable[[Tensor], Tensor] | None
    bound: Tensor | float = 0
    also: Sequence[Tensor] = ()  # An element may equal that of one of these instead.
    has_signed_zeros: bool = False


@dataclass
class Case:
    """An output whose `before` is one of the inputs is exactly that input. None is absent."""

    inputs: Sequence[Tensor | None]
    outputs: Sequence[Output | None]
    scalars: Sequence[int | float] = ()
    is_out_of_range: bool = False
    # Says what else is wrong with the outputs, if anything.
    judge: Callable[[list[Tensor]], str | None] | None = None


@dataclass
class Draw:
    """Makes the operands of one case, the same in every run."""

    dtype: torch.dtype
    layout: str
    turn: int  # Counts a kernel's cases.
    minor: int
    dtypes_of: Callable[[str | None], list[torch.dtype]]  # A kernel's, or with None the device's.
    run: Callable[[str, Case], list[Tensor]]  # Gives the outputs of a kernel of the driver.
    _picks: int = field(default=0, init=False)
    _laid: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        self.wide = torch.float64 if self.dtype == torch.float64 else torch.float32
        self.random = random.Random(self.turn)
        self.generator = torch.Generator().manual_seed(self.turn)

    def pick(self, *options: _Option) -> _Option:
        """Successive cases go through all the options, in an order of this pick's own."""
        self._picks += 1
        lap, place = divmod(self.turn, len(options))
        return random.Random(lap * 64 + self._picks).sample(options, len(options))[place]

    def maybe(self, operand: Tensor) -> Tensor | None:
        return self.pick(operand, None)

    def normal(self, shape: Shape) -> Tensor:
        # Drawn in float32, which is faster. The factor fills the digits that float64 has beyond.
        return torch.randn(tuple(shape), generator=self.generator).double() * (1 + 1e-3 / 3)

    def whole(self, shape: Shape, low: int, high: int) -> Tensor:
        return torch.randint(low, high, tuple(shape), generator=self.generator)

    def sprinkle(self, values: Tensor, specials: Sequence[float], share: float) -> Tensor:
        chosen = torch.rand(values.shape, generator=self.generator) < share
        which = self.whole(values.shape, 0, len(specials))
        return torch.where(chosen, torch.tensor(specials, dtype=values.dtype)[which], values)

    def any_values(self, shape: Shape) -> Tensor:
        """Of the kernel's dtype. Integers span all of its range."""
        if self.dtype.is_floating_point:
            return self.normal(shape).to(self.dtype)
        if self.dtype == torch.bool:
            return self.whole(shape, 0, 2).bool()
        return self.whole(shape, -(2**63) + 1, 2**63 - 1).to(self.dtype)

    def randn(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.input(self.normal(shape), dtype)

    def input(self, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """In this case's layout. A broadcast changes the values, so use those of the result."""
        if self.layout != "broadcast" or values.dim() == 0:
            return self.lay_out(values, dtype)
        shape = values.shape
        for dim in self.random.sample(
            range(len(shape)), self.random.randint(0, min(2, len(shape)))
        ):
            values = values.narrow(dim, 0, 1)
        return self.lay_out(values, dtype).expand(shape)

    def lay_out(self, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """In this case's layout, with the same values."""
        self._laid += 1
        is_gapped = self.layout == "gapped" or (
            self.layout == "mixed" and (self._laid + self.turn // len(LAYOUTS)) % 2 == 1
        )
        order = list(reversed(range(values.dim())))
        if self.layout == "permuted" and len(order) > 1:
            order = self.random.choice(
                [order[::-1], order[1:] + order[:1], [order[1], order[0], *order[2:]]]
            )
        strides, step = (
            [0] * len(order),
            self.random.randint(1 + (len(order) == 1), 2) if is_gapped else 1,
        )
        for dim in order:
            strides[dim] = step
            step = step * values.shape[dim] + is_gapped * self.random.randint(1, 3)
        return torch.empty_strided(values.shape, strides, dtype=dtype or self.dtype).copy_(values)

    def blank(self, shape: Shape, dtype: torch.dtype | None = None) -> Tensor:
        """An output before the launch. A kernel that skips an element, or reads it, shows."""
        dtype = dtype or self.dtype
        return self.lay_out(
            torch.tensor(math.nan if dtype.is_floating_point else 93).expand(tuple(shape)), dtype
        )

    def exactly(self, want: Tensor, dtype: torch.dtype | None = None) -> Output:
        before = self.blank(want.shape, dtype)
        if before.dtype == torch.bool:
            before.copy_(~want)
        return Output(before, want.to(before.dtype))

    def near(
        self,
        want: Tensor,
        size: Tensor | float,
        terms: int = 1,
        *,
        dtype: torch.dtype | None = None,
        over: Tensor | None = None,
        slack: Tensor | float = 0,
    ) -> Output:
        """An output that is computed in the wide dtype, and rounded once, perhaps `over` an input.

        `want` is in float64, and `size` is its formula with the absolute value of each term. A sum
        of n terms in any order errs by under sqrt(n) epsilons of that, all but surely (Higham and
        Mary, 2019). `slack` is for values on the way that may be rounded to the kernel's dtype.
        """
        before = self.blank(want.shape, dtype) if over is None else over
        own, wide = torch.finfo(before.dtype), torch.finfo(self.wide)
        error = (ROUNDINGS + math.sqrt(terms)) * wide.eps * size + slack
        # Many devices flush the wide dtype's subnormal numbers to zero.
        underflow = max(wide.tiny, own.tiny * own.eps)
        return Output(before, want, error + own.eps / 2 * (want.abs() + error) + underflow)


def widened(operand: Tensor | None, absent: float = 0) -> Tensor:
    return torch.tensor(absent).double() if operand is None else operand.double()
