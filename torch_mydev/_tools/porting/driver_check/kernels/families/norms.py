"""Layer, group, batch and RMS normalisation."""

import math

import torch
from torch import Tensor

from torch_mydev._tools.porting.driver_check.kernels.case import Case, Draw, Output, Shape, widened
from torch_mydev._tools.porting.driver_check.kernels.entry import Cases
from torch_mydev._tools.porting.driver_check.kernels.families.reductions import REDUCED

_LARGE = [((3, 33_001), (1,)), ((4099, 19), (0,)), ((66_001, 2), (1,))]
_PLANES = [(4, 3, 7), (2, 1, 1), (1, 5, 67), (33, 17, 1), (3, 2, 256), (7, 19, 17)]
_ROWS = [(5, 7), (1, 1), (1, 67), (33, 1), (9, 256)]
_LARGE_ROWS = [(3, 20_001), (4099, 19)]


def _input(d: Draw, shape: Shape) -> Tensor:
    """Far from 0, the mean of squares less the square of the mean loses the variance."""
    return d.input(d.normal(shape) + d.pick(0, 1, 1000 if d.dtype.itemsize > 2 else 10))


def _factor(d: Draw, shape: Shape) -> Tensor | None:
    own = [size if d.random.random() < 0.5 else 1 for size in shape]
    return d.maybe(d.randn(*own, dtype=d.wide).expand(tuple(shape)))


class _Moments:
    def __init__(self, input: Tensor, dims: tuple[int, ...], eps: float) -> None:
        self.x = x = input.double()
        self.terms = math.prod(x.shape[dim] for dim in dims)
        self.variance, self.mean = torch.var_mean(x, dims, correction=0, keepdim=True)
        self.invstd = (self.variance + eps).rsqrt()
        self.mean_size = x.abs().mean(dims, keepdim=True)
        # A stable method errs in proportion to the mean, not its square (Chan and others, 1983).
        self.variance_size = self.variance + self.mean_size * (self.variance + eps).sqrt()
        self.invstd_size = self.invstd * (1 + self.variance_size * self.invstd**2)

    def output(self, d: Draw, weight: Tensor, bias: Tensor) -> Output:
        centred = self.x - self.mean
        size = centred.abs() * self.invstd_size + self.mean_size * self.invstd
        want = centred * self.invstd * weight + bias
        return d.near(want, size * weight.abs() + bias.abs(), self.terms)


def _norm(d: Draw, shape: Shape, dims: tuple[int, ...]) -> Case:
    x, weight, bias, eps = _input(d, shape), _factor(d, shape), _factor(d, shape), d.pick(1e-5, 0.3)
    m = _Moments(x, dims, eps)
    pairs = (m.mean, m.mean_size), (m.invstd, m.invstd_size), (m.variance, m.variance_size)
    mean, invstd, variance = (d.near(*pair, m.terms, dtype=d.wide) for pair in pairs)
    outputs = [m.output(d, widened(weight, 1), widened(bias)), mean, invstd, d.pick(variance, None)]
    return Case([x, weight, bias], outputs, [eps])


def _norm_backward(d: Draw, shape: Shape, dims: tuple[int, ...]) -> Case:
    x, weight, grad = d.input(d.normal(shape) + 1), _factor(d, shape), d.randn(*shape)
    m = _Moments(x, dims, 0.01)
    mean, invstd = d.lay_out(m.mean, d.wide), d.lay_out(m.invstd, d.wide)

    def terms(g: Tensor, normed: Tensor) -> list[Tensor]:
        parts = g, g.mean(dims, keepdim=True), normed * (g * normed).mean(dims, keepdim=True)
        return [part * invstd for part in parts]

    g = grad.double() * widened(weight, 1)
    own, shift, slope = terms(g, (m.x - mean) * invstd)
    size = sum(terms(g.abs(), (m.x.abs() + mean.abs()) * invstd))
    return Case([x, weight, grad, mean, invstd], [d.near(own - shift - slope, size, m.terms)])


def _batch_norm(d: Draw, *shape: int) -> Case:
    x, channels, momentum, eps = _input(d, shape), shape[1], d.pick(0.1, 0.7), d.pick(1e-5, 0.3)
    weight, bias = (d.maybe(d.randn(channels, dtype=d.wide)) for _ in range(2))
    m = _Moments(x, (0, 2), eps)
    outputs: list[Output | None] = [
        m.output(d, widened(weight, 1).view(-1, 1), widened(bias).view(-1, 1)),
        d.near(m.mean.flatten(), m.mean_size.flatten(), m.terms, dtype=d.wide),
        d.near(m.invstd.flatten(), m.invstd_size.flatten(), m.terms, dtype=d.wide),
    ]
    if d.pick(False, True):
        return Case([x, weight, bias, None, None], [*outputs, None, None], [momentum, eps])
    running = [d.input(d.normal([channels]).abs(), d.wide) for _ in range(2)]
    unbiased = m.terms / (m.terms - 1)
    news = (m.mean, m.mean_size), (m.variance * unbiased, m.variance_size * unbiased)
    for old, new in zip(running, news, strict=True):
        want, size = (old.double().lerp(each.flatten(), momentum) for each in new)
        outputs.append(d.near(want, size, m.terms, over=old))
    return Case([x, weight, bias, *running], outputs, [momentum, eps])


def _rms_inputs(d: Draw, rows: int, width: int) -> tuple[Tensor, Tensor | None, float, Tensor]:
    # The squares of the larger ones overflow float16.
    x, eps = d.input(d.normal([rows, width]) * d.pick(1, 1, 300)), d.pick(1e-5, 0.3)
    return x, d.maybe(d.randn(width)), eps, (x.double().square().mean(1) + eps).rsqrt()


def _rms_norm(d: Draw, rows: int, width: int) -> Case:
    x, weight, eps, scale = _rms_inputs(d, rows, width)
    want = x * scale[:, None] * widened(weight, 1)
    outputs = [d.near(want, want.abs(), width), d.near(scale, scale, width, dtype=d.wide)]
    return Case([x, weight], outputs, [eps])


def _rms_norm_backward(d: Draw, rows: int, width: int) -> Case:
    x, weight, _, scale = _rms_inputs(d, rows, width)
    grad, scale = d.randn(rows, width), d.lay_out(scale, d.wide)
    r = scale.double()[:, None]
    normed, g = x * r, grad.double() * widened(weight, 1)
    want = r * (g - normed * (g * normed).mean(1, keepdim=True))
    size = r * (g.abs() + normed.abs() * (g * normed).abs().mean(1, keepdim=True))
    of_input = d.near(want, size, width)
    of_weight = d.near((grad * normed).sum(0), (grad * normed).abs().sum(0), rows)
    wanted = d.pick((of_input, of_weight), (of_input, None), (None, of_weight))
    return Case([x, weight, grad, scale], (of_input, None) if weight is None else wanted)


NORM_FORWARD = Cases(_norm, REDUCED, _LARGE)
NORM_BACKWARD = Cases(_norm_backward, REDUCED, _LARGE)
BATCH_NORM_FORWARD = Cases(_batch_norm, _PLANES, [(5, 3, 9001), (1031, 67, 1)])
RMS_NORM_FORWARD = Cases(_rms_norm, _ROWS, _LARGE_ROWS)
RMS_NORM_BACKWARD = Cases(_rms_norm_backward, _ROWS, _LARGE_ROWS)
