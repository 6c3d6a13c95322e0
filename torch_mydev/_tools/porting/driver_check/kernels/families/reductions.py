"""Reductions, and the kernels that work along rows."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from torch_mydev._tools.porting.driver_check.kernels.case import Case, Draw, Shape
from torch_mydev._tools.porting.driver_check.kernels.entry import Cases

# A shape, and the dimensions that are reduced.
REDUCED = [
    *(((5, 7), (1,)), ((5, 7), (0,)), ((67,), (0,)), ((1,), (0,)), ((3, 1, 33), (1,))),
    *(((3, 5, 4, 9), (0, 2)), ((4, 3, 65), (0, 1, 2)), ((2, 3, 1, 2, 3, 2, 2, 3), (1, 4, 7))),
]
LARGE_REDUCED = [((140_003,), (0,)), ((3, 33_001), (1,)), ((4099, 19), (0,)), ((70_001, 2), (1,))]
_ROWS = [((5, 7),), ((1,),), ((3, 1),), ((67,),), ((2, 3, 257),), ((2, 1, 2, 3, 1, 2, 2, 4),)]
_LARGE_ROWS = [((2, 70_001),), ((66_001, 2),), ((19, 1024),)]


def _summands(d: Draw, shape: Shape, terms: int) -> tuple[Tensor, bool]:
    """Also says whether sums are exact. In a long sum, only that lets one lost term show."""
    if not d.dtype.is_floating_point:
        return d.input(d.whole(shape, -(2**44), 2**44) * (1024 if terms < 256 else 1) + 1), True
    if terms > 1000:
        # Their sums fit the 24 bits of float32, and not the fewer of half precision.
        return d.input(d.whole(shape, 1, 100) * (d.whole(shape, 0, 2) * 2 - 1)), True
    values = d.normal(shape) + d.pick(0, 3)
    if d.pick(False, False, True):
        values = d.sprinkle(values, [math.inf, -math.inf, math.nan], 0.5 / terms)
    return d.input(values), False


def _sum(is_mean: bool, d: Draw, shape: Shape, dims: tuple[int, ...]) -> Case:
    terms = math.prod(shape[dim] for dim in dims)
    x, is_exact = _summands(d, shape, terms)
    if not x.is_floating_point():
        return Case([x], [d.exactly(x.sum(dims, keepdim=True))])
    want, size = (
        y.sum(dims, keepdim=True) / terms**is_mean for y in (x.double(), x.double().abs())
    )
    # A mean may scale its parts first, and then they are not whole.
    is_exact &= not is_mean
    return Case([x], [d.near(want, 0) if is_exact else d.near(want, size, terms)])


def _cumsum(d: Draw, shape: Shape) -> Case:
    x, is_exact = _summands(d, shape, shape[-1])
    if not x.is_floating_point():
        return Case([x], [d.exactly(x.cumsum(-1))])
    size = 0 if is_exact else x.double().abs().cumsum(-1)
    return Case([x], [d.near(x.double().cumsum(-1), size, shape[-1])])


def _ranked(d: Draw, shape: Shape, terms: int) -> Tensor:
    """Values of one sign show a wrong starting value, and equal ones a wrong choice among them."""
    kind = d.pick("any", "ties", "negative", "positive", "extremes")
    values = d.any_values(shape)
    if d.dtype == torch.bool:
        rare = d.whole(shape, 0, 2 * terms) == 0
        return d.input({"negative": rare, "positive": ~rare}.get(kind, values))
    if kind == "ties":
        values = d.whole(shape, -2, 3)
    elif kind != "extremes":
        values = {"any": values, "negative": -values.abs(), "positive": values.abs()}[kind]
    elif d.dtype.is_floating_point:
        values = d.sprinkle(values, [math.inf, -math.inf, 0.0, -0.0], 0.7)
        values = d.sprinkle(values, [math.nan, -math.nan], min(0.3, 1 / terms))
    else:
        values = d.sprinkle(values, [torch.iinfo(d.dtype).min, torch.iinfo(d.dtype).max], 0.7)
    return d.input(values)


def _extreme(op: Callable[..., Tensor], d: Draw, shape: Shape, dims: tuple[int, ...]) -> Case:
    x = _ranked(d, shape, math.prod(shape[dim] for dim in dims))
    return Case([x], [d.exactly(op(x, dims, keepdim=True))])


def _place(op: Callable[..., Tensor], d: Draw, shape: Shape) -> Case:
    x = _ranked(d, shape, shape[-1])
    return Case([x], [d.exactly(op(x, -1), torch.int64)])


def _sort(d: Draw, shape: Shape) -> Case:
    x, is_descending = _ranked(d, shape, shape[-1]), d.pick(0, 1)
    values, indices = x.contiguous().sort(dim=-1, descending=bool(is_descending), stable=True)
    return Case([x], [d.exactly(values), d.exactly(indices, torch.int64)], [is_descending])


def _logits(d: Draw, shape: Shape) -> Tensor:
    """Far from 0, exp() overflows unless the row's maximum is taken off."""
    values = d.normal(shape) * 2 + d.pick(0, 0, 800, -800)
    return d.input(d.sprinkle(values, [-math.inf], d.pick(0, 0.2)))


def _softmax(d: Draw, shape: Shape) -> Case:
    x, is_log = _logits(d, shape), d.pick(0, 1)
    logs = x.double().log_softmax(-1)
    size = 1 + logs.abs() + x.double().amax(-1, keepdim=True).abs()
    want, size = (logs, size) if is_log else (logs.exp(), logs.exp() * size)
    return Case([x], [d.near(want, size, shape[-1])], [is_log])


def _softmax_backward(d: Draw, shape: Shape) -> Case:
    grad, logs, is_log = d.randn(*shape), (d.normal(shape) * 2).log_softmax(-1), d.pick(0, 1)
    output = d.lay_out(logs if is_log else logs.exp())
    g, y = grad.double(), output.double()
    own, share = (g, y.exp()) if is_log else (g * y, y)
    want = own - share * own.sum(-1, keepdim=True)
    size = own.abs() + share * own.abs().sum(-1, keepdim=True)
    return Case([grad, output], [d.near(want, size, shape[-1])], [is_log])


SUM, MEAN = (Cases(partial(_sum, is_mean), REDUCED, LARGE_REDUCED) for is_mean in (False, True))
AMAX, AMIN = (
    Cases(partial(_extreme, op), REDUCED, LARGE_REDUCED) for op in (torch.amax, torch.amin)
)
ARGMAX, ARGMIN = (
    Cases(partial(_place, op), _ROWS, _LARGE_ROWS) for op in (torch.argmax, torch.argmin)
)
CUMSUM = Cases(_cumsum, _ROWS, _LARGE_ROWS)
SORT = Cases(_sort, _ROWS, _LARGE_ROWS)
SOFTMAX_FORWARD = Cases(_softmax, _ROWS, _LARGE_ROWS)
SOFTMAX_BACKWARD = Cases(_softmax_backward, _ROWS, _LARGE_ROWS)
