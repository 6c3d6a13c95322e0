"""Matrix products and convolutions."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_mydev._tools.porting.driver_check.kernels.case import Case, Draw, widened
from torch_mydev._tools.porting.driver_check.kernels.entry import Cases


def _matmul(d: Draw, batch: int, rows: int, depth: int, columns: int) -> Case:
    a, b = d.randn(batch, rows, depth), d.randn(batch, depth, columns)
    alpha, form = d.pick(1.0, -0.3), d.pick("plain", "added", "in place")
    addend = None if form == "plain" else d.randn(batch, rows, columns)
    beta = 0.0 if addend is None else d.pick(1.0, 0.7)
    want = alpha * a.double() @ b.double() + beta * widened(addend)
    size = abs(alpha) * a.double().abs() @ b.double().abs() + beta * widened(addend).abs()
    is_in_place = addend is not None and form == "in place" and 0 not in addend.stride()
    output = d.near(want, size, depth, over=addend if is_in_place else None)
    return Case([a, b, addend], [output], [alpha, beta])


class _Convolution(NamedTuple):
    batch: int
    channels: int
    filters: int
    groups: int
    sides: list[tuple[int, int, int, int, int]]  # Size, window, stride, padding and dilation.


def _convolution(result: str, d: Draw, *numbers: Any) -> Case:
    """`result` is the one of input, weight and output that comes from the other two."""
    c = _Convolution(*numbers)
    sizes, window, stride, padding, dilation = map(list, zip(*c.sides, strict=True))
    lengths = [(n + 2 * p - gap * (w - 1) - 1) // s + 1 for n, w, s, p, gap in c.sides]
    x = d.randn(c.batch, c.channels, *sizes)
    weight = d.randn(c.filters, c.channels // c.groups, *window)
    grad = d.randn(c.batch, c.filters, *lengths)
    options = stride, padding, dilation, False, [0] * len(sizes), c.groups

    def compute(x: Tensor, weight: Tensor, grad: Tensor) -> Tensor:
        if result == "output":
            return torch.convolution(x, weight, None, *options)
        wanted = [result == "input", result == "weight", False]
        grads = torch.ops.aten.convolution_backward(grad, x, weight, None, *options, wanted)
        found: Tensor = grads[result == "weight"]
        return found

    wide = [each.double().contiguous() for each in (x, weight, grad)]
    want, size = compute(*wide), compute(*(each.abs() for each in wide))
    # Winograd's method and the FFT spread an error over neighbours, which may have fewer terms.
    size = size.amax(tuple(range(2, size.dim())), keepdim=True)
    scalars = [c.groups, *(number for side in c.sides for number in side[2:])]
    if result == "weight":
        return Case([x, grad], [d.near(want, size, grad.numel() // c.filters)], scalars)
    bias = d.maybe(d.randn(want.shape[1]))
    added = widened(bias).reshape(-1, *[1] * len(sizes))
    output = d.near(want + added, size + added.abs(), weight.numel() // want.shape[1])
    return Case([x if result == "output" else grad, weight, bias], [output], scalars)


_WIDE = [(2, 33, 47, 35), (1, 32, 32, 32), (1, 64, 128, 64)]
_LARGE_PRODUCTS = [(1, 259, 131, 263), (1, 33, 2053, 37), (67, 33, 32, 34)]
_THIN = [(2, 5, 7, 3), (1, 1, 1, 1), (1, 67, 130, 1), (1, 1, 130, 67), (3, 19, 1, 23)]
MATMUL = Cases(_matmul, _WIDE + _THIN, [*_LARGE_PRODUCTS, (1, 1, 70_001, 1), (66_001, 1, 2, 1)])
LARGE_MATMUL = Cases(_matmul, _WIDE, _LARGE_PRODUCTS)

_SMALL = [
    (2, 3, 5, 1, [(9, 3, 1, 1, 1), (7, 3, 1, 1, 1)]),
    (1, 1, 1, 1, [(1, 1, 1, 0, 1)]),
    (3, 4, 6, 2, [(20, 4, 3, 2, 2)]),
    (2, 6, 4, 2, [(11, 3, 2, 0, 1), (13, 2, 1, 3, 3)]),
    (2, 5, 5, 5, [(10, 3, 2, 1, 1), (19, 3, 2, 1, 1)]),
    (1, 17, 19, 1, [(5, 1, 1, 0, 1), (6, 1, 1, 0, 1)]),
    (2, 2, 4, 2, [(5, 2, 1, 1, 2), (6, 3, 2, 1, 1), (7, 2, 3, 0, 1)]),
]
_LARGE = [
    (2, 64, 66, 1, [(17, 3, 1, 1, 1), (23, 3, 1, 1, 1)]),
    (2, 19, 19, 19, [(33, 3, 1, 1, 1), (35, 3, 1, 1, 1)]),
    (1, 2, 3, 1, [(33_001, 5, 1, 2, 1)]),
]
CONVOLUTION, INPUT_GRADIENT, WEIGHT_GRADIENT = (
    Cases(partial(_convolution, result), _SMALL, _LARGE) for result in ("output", "input", "weight")
)
