"""Max and average pooling."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from torch_mydev._tools.porting.driver_check.kernels.case import Case, Draw, Shape
from torch_mydev._tools.porting.driver_check.kernels.entry import Cases

# The input's shape, then the window, the stride and the padding, and whether sizes round up.
_SMALL = [
    ((4, 8, 10), (2, 2), (2, 2), (0, 0), False),
    ((1, 1, 1), (1, 1), (1, 1), (0, 0), False),
    ((5, 9, 37), (3, 3), (2, 2), (1, 1), False),
    ((17, 8, 12), (3, 3), (2, 2), (1, 1), True),
    ((5, 11, 7), (4, 2), (3, 1), (2, 0), True),
    ((9, 7, 13), (1, 2), (2, 5), (0, 1), False),
    ((4, 6, 70), (5, 64), (1, 3), (0, 9), True),
]
_LARGE = [
    ((5, 131, 139), (3, 3), (2, 2), (1, 1), True),
    ((17_001, 2, 3), (2, 2), (1, 1), (0, 0), False),
]


def _max_pool(d: Draw, shape: Shape, *options: Any) -> Case:
    window, stride, padding, rounds_up = options
    # Below 0, padding that counts as 0 would win.
    values = d.pick(d.normal(shape), d.whole(shape, -4, -1).double())
    specials = d.pick([-math.inf], [math.nan, math.inf, -math.inf], [-2.0])
    x = d.input(d.sprinkle(values, specials, 0.5))
    want, indices = F.max_pool2d_with_indices(
        x.double(), window, stride, padding, [1, 1], rounds_up
    )
    outputs = [d.exactly(want), d.exactly(indices, torch.int64)]
    return Case([x], outputs, [*window, *stride, *padding])


def _avg_pool(is_backward: bool, d: Draw, shape: Shape, *options: Any) -> Case:
    window, stride, padding, _ = options
    counts_padding, divisor = d.pick(0, 1), d.pick(0, 0, 5)
    options = (*options, bool(counts_padding), divisor or None)
    x = d.randn(*shape)
    want, size = (F.avg_pool2d(y, *options) for y in (x.double(), x.double().abs()))
    if is_backward:
        like, x = x.double(), d.randn(*want.shape)
        backward = torch.ops.aten.avg_pool2d_backward
        want, size = (backward(y, like, *options) for y in (x.double(), x.double().abs()))
    scalars = [*window, *stride, *padding, counts_padding, divisor]
    return Case([x], [d.near(want, size, math.prod(window))], scalars)


MAX_POOL2D = Cases(_max_pool, _SMALL, _LARGE)
AVG_POOL2D_FORWARD = Cases(partial(_avg_pool, False), _SMALL, _LARGE)
AVG_POOL2D_BACKWARD = Cases(partial(_avg_pool, True), _SMALL, _LARGE)
