"""Cross-entropy."""

import functools
import math

import torch
import torch.nn.functional as F

from torch_mydev._tools.porting.driver_check.kernels.case import (
    Case,
    Draw,
    Output,
    Shape,
    widened,
)
from torch_mydev._tools.porting.driver_check.kernels.entry import FLOATS, Cases

STATE = 3
_NONE, _MEAN, _SUM = range(3)
_SMALL = [((5, 7),), ((1, 1),), ((1, 67),), ((33, 2),), ((3, 5, 19),), ((2, 3, 2, 1, 5),)]
_LARGE = [((3, 20_001),), ((9001, 5),)]
# The last is in range if it is cut to 32 bits.
_OUT_OF_RANGE = [((5, 7), bad) for bad in (7, -1, 2**32)]


class _Loss:
    """Every form is -(shares * log_softmax(logits)).sum(1), for some shares of the classes."""

    def __init__(self, d: Draw, shape: Shape, bad: int | None = None) -> None:
        self.d, classes, rows = d, shape[1], [shape[0], *shape[2:]]
        floats = [dtype for dtype in d.dtypes_of(None) if dtype in FLOATS]
        logits = d.input(d.normal(shape) * 2 + d.pick(0, 0, 200))
        self.reduction, smoothing = d.pick(_NONE, _MEAN, _SUM), d.pick(0.0, 0.2)
        has_indices = d.pick(True, False, True) or bad is not None
        weight_dtype = d.pick(d.dtype, d.wide)
        weight = d.maybe(d.input(d.normal([classes]).abs() + 0.1, weight_dtype))
        weights = widened(weight, 1).expand(classes).reshape(-1, *[1] * (len(shape) - 2))
        ignored = d.pick(-100, classes - 1) if has_indices and classes > 1 else -100
        if has_indices:
            values = d.sprinkle(d.whole(rows, 0, classes), [ignored], 0.2)
            values.view(-1)[0] = 0  # With no row that counts, a mean is NaN.
            if bad is not None:
                values.view(-1)[-2] = bad
            target = (d.input if bad is None else d.lay_out)(values, torch.int64)
            counts = (target != ignored).unsqueeze(1)
            chances = F.one_hot(target % classes, classes).movedim(-1, 1).double() * counts
            divisor = (chances * weights).sum()
        else:
            target = d.input(d.normal(shape).softmax(1), d.pick(d.dtype, d.random.choice(floats)))
            counts, chances = torch.tensor(True), target.double()
            divisor = torch.tensor(math.prod(rows)).double()
        self.divisor = divisor if self.reduction == _MEAN else torch.tensor(1).double()
        self.slopes = (1 - smoothing) * weights
        self.shares = (self.slopes * chances + smoothing / classes * weights) * counts
        self.logs = logits.double().log_softmax(1)
        self.log_sizes = 1 + self.logs.abs() + logits.double().amax(1, keepdim=True).abs()
        self.inputs, self.scalars = [logits, target, weight], [self.reduction, ignored, smoothing]
        self.target, self.terms = target, classes + math.prod(rows) * (self.reduction != _NONE)
        dtypes = [x.dtype for x in self.inputs if x is not None]
        self.loss_dtype = functools.reduce(torch.promote_types, dtypes)

    def case(self) -> Case:
        d, shape = self.d, self.logs.shape
        want, size = ((self.shares * x).sum(1) for x in (-self.logs, self.log_sizes))
        if self.reduction != _NONE:
            want, size = want.sum() / self.divisor, size.sum() / self.divisor
        outputs = [
            d.near(want, size, self.terms, dtype=self.loss_dtype),
            Output(d.blank([shape[0], STATE, *shape[2:]], d.wide), None),
            d.near(self.divisor, self.divisor, self.terms, dtype=d.wide),
        ]
        return Case(self.inputs, outputs, self.scalars)


def _forward(d: Draw, shape: Shape, bad: int | None = None) -> Case:
    case = _Loss(d, shape, bad).case()
    if bad is None:
        return case
    outputs = [output and Output(output.before, None) for output in case.outputs]
    return Case(case.inputs, outputs, case.scalars, is_out_of_range=True)


def _backward(d: Draw, shape: Shape) -> Case:
    loss = _Loss(d, shape)
    # Only the driver's own forward knows what `state` holds.
    result, *saved = d.run("cross_entropy_forward", loss.case())
    grad = d.randn(*result.shape, dtype=result.dtype)
    g = (grad.double().unsqueeze(1) if grad.dim() else grad.double()) / loss.divisor
    spread = loss.logs.exp() * loss.shares.sum(1, keepdim=True)
    size = g.abs() * (spread * loss.log_sizes + loss.shares)
    outputs: list[Output | None] = [d.near(g * (spread - loss.shares), size, loss.terms), None]
    if loss.target.is_floating_point():
        want, size = -g * loss.slopes * loss.logs, g.abs() * loss.slopes * loss.log_sizes
        of_target = d.near(want, size, loss.terms, dtype=loss.target.dtype)
        outputs = d.pick([outputs[0], of_target], [None, of_target], outputs)
    return Case([*loss.inputs, grad, *(d.lay_out(x, d.wide) for x in saved)], outputs, loss.scalars)


FORWARD = Cases(_forward, _SMALL, _LARGE, _OUT_OF_RANGE)
BACKWARD = Cases(_backward, _SMALL, _LARGE)
