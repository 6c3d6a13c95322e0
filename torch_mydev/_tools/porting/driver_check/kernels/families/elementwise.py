"""Copies, casts, and the fixed formulas of dropout and the optimizers."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torch_mydev._tools.porting.driver_check.kernels.case import Case, Draw, NoCase, Shape
from torch_mydev._tools.porting.driver_check.kernels.entry import ANY, Cases

SMALL = [((5, 7),), ((),), ((1,),), ((67,),), ((3, 1, 33),), ((2, 3, 1, 2, 3, 2, 1, 3),)]
LARGE = [((259, 521),)]
_LENGTHS = [(67,), (1,), (3,), (256,), (1025,)]


def _copy(d: Draw, shape: Shape) -> Case:
    source = d.input(d.any_values(shape))
    return Case([source], [d.exactly(source)])


def _cast(d: Draw, shape: Shape, number: int) -> Case:
    others = [dtype for dtype in d.dtypes_of("cast") if dtype != d.dtype]
    if not others:
        raise NoCase("the driver casts no other dtype")
    target = others[number % len(others)]
    if not d.dtype.is_floating_point:
        values = d.sprinkle(d.any_values(shape), [0, 1, 2, 100], 0.3)
    elif target.is_floating_point or target == torch.bool:
        specials = [0.0, -0.0, 0.25, 256, 1e-6, 65519, 1e6, math.inf, -math.inf, math.nan]
        values = d.sprinkle(d.normal(shape) * 30, specials, 0.3)
    else:
        # A number that the integer can't hold has no defined result.
        most = min(torch.iinfo(target).max, torch.finfo(d.dtype).max) * 0.9
        values = d.normal(shape) * torch.where(d.whole(shape, 0, 2) == 0, 3.0, most / 3)
        values = values.clamp(-most if target.is_signed else 0, most)
    source = d.input(values)
    if not target.is_floating_point:
        return Case([source], [d.exactly(source.to(target), target)])
    output = d.near(source.double(), 0, dtype=target)
    output.also = [source.to(target)]  # torch rounds twice on the way to half precision.
    return Case([source], [output])


def _masked_scale(d: Draw, length: int) -> Case:
    x = d.input(d.sprinkle(d.normal([length]), [math.inf, math.nan], 0.05))
    mask, scale = d.input(d.whole([length], 0, 2), torch.uint8), d.pick(1 / 0.7, 2.0)
    want = x.double() * mask * scale
    return Case([x, mask], [d.near(want, want.abs())], [scale])


def foreach(lists: int, terms: Callable[..., list[Tensor]]) -> Cases:
    """`terms` gives what the formula adds up, from s and a tensor of each list."""

    def make(d: Draw, *lengths: int) -> Case:
        rows, outputs = [], []
        scalars = [d.random.choice([-1, 1]) * d.random.uniform(0.1, 2) for _ in lengths]
        alias = d.pick(None, *range(lists))
        for length, s in zip(lengths, scalars, strict=True):
            rows.append(row := [d.randn(length) for _ in range(lists)])
            parts = torch.stack(terms(s, *(x.double() for x in row)))
            over = None if alias is None else row[alias]
            outputs.append(d.near(parts.sum(0), parts.abs().sum(0), over=over))
        return Case([row[i] for i in range(lists) for row in rows], outputs, scalars)

    # A driver may pass a fixed number of tensors per launch.
    return Cases(make, [(67, 1, 300), (1,), (1025, 64)], [(70_001, 5), tuple(range(1, 40))])


COPY = Cases(_copy, SMALL, LARGE)
CAST = Cases(
    _cast,
    [((5, 41), i) for i in range(len(ANY) - 1)] + [(*each, i) for i, each in enumerate(SMALL)],
    [(*LARGE[0], 0)],
)
MASKED_SCALE = Cases(_masked_scale, _LENGTHS, [(140_003,)])
