"""Scaled dot-product attention."""

import math

import torch
from torch import Tensor

from torch_mydev._tools.porting.driver_check.kernels.case import Case, Draw, Output, widened
from torch_mydev._tools.porting.driver_check.kernels.entry import Cases

# B, H, G, L, S and D.
_SMALL = [(2, 3, 3, 5, 7, 8), (1, 1, 1, 1, 1, 1), (2, 4, 2, 9, 4, 5), (1, 2, 1, 1, 67, 64)]
_SMALL += [(1, 2, 2, 33, 33, 17)]
_LARGE = [(1, 2, 1, 131, 259, 64), (1, 1, 1, 290, 70, 130)]


class _Attention:
    def __init__(self, d: Draw, *sizes: int) -> None:
        batch, heads, groups, queries, keys, width = sizes
        shape = (batch, heads, queries, keys)
        query = d.randn(batch, heads, queries, width)
        key, value = (d.randn(batch, groups, keys, width) for _ in range(2))
        self.scale, is_causal = d.pick(width**-0.5, 0.3), d.pick(0, 1)
        mask, dtype = None, d.pick(None, d.dtype, None, torch.float32)
        if dtype is not None:
            # Without the row's maximum taken off, exp() overflows at the larger ones.
            values = d.sprinkle(d.normal(shape) + d.pick(0, 0, 100), [-math.inf], 0.3)
            values[:, :, 2:3] = -math.inf
            mask = d.input(values, dtype)
        self.inputs, self.scalars = [query, key, value, mask], [self.scale, is_causal]
        self.terms = max(queries * heads // groups, keys) + width

        self.q = query.double()
        self.k, self.v = (x.double().repeat_interleave(heads // groups, 1) for x in (key, value))
        scores = self.scale * self.q @ self.k.mT + widened(mask)
        if is_causal:
            scores = scores.masked_fill(torch.ones(queries, keys).triu(1).bool(), -math.inf)
        self.logsumexp = scores.logsumexp(-1).nan_to_num(neginf=0)
        self.weights = (scores - self.logsumexp[..., None]).exp()
        self.output = self.weights @ self.v
        # A score's absolute error is its weight's relative one.
        sizes_of_scores = self.scale * self.q.abs() @ self.k.abs().mT
        self.gain = 1 + sizes_of_scores.amax(-1, keepdim=True) + self.logsumexp.abs()[..., None]

    def near(self, d: Draw, want: Tensor, size: Tensor, gained: Tensor) -> Output:
        # Matrix units take the weights, and their gradients, in the kernel's dtype.
        return d.near(want, gained, self.terms, slack=torch.finfo(d.dtype).eps * size)


def _forward(d: Draw, *sizes: int) -> Case:
    a = _Attention(d, *sizes)
    size = a.weights @ a.v.abs()
    logsumexp = d.near(a.logsumexp, a.gain[..., 0], a.terms, dtype=d.wide)
    return Case(a.inputs, [a.near(d, a.output, size, size * a.gain), logsumexp], a.scalars)


def _backward(d: Draw, *sizes: int) -> Case:
    a, groups = _Attention(d, *sizes), sizes[2]
    output, logsumexp = d.lay_out(a.output), d.lay_out(a.logsumexp, d.wide)
    grad = d.randn(*output.shape)

    def gradients(weights: Tensor, sign: int, *operands: Tensor) -> list[Tensor]:
        q, k, v, g, out = operands
        of_scores = a.scale * weights * (g @ v.mT + sign * (g * out).sum(-1, keepdim=True))
        shared = (x.unflatten(1, (groups, -1)).sum(2) for x in (of_scores.mT @ q, weights.mT @ g))
        return [of_scores @ k, *shared]

    wants = gradients(a.weights, -1, a.q, a.k, a.v, grad.double(), a.output)
    absolute = a.q.abs(), a.k.abs(), a.v.abs(), grad.double().abs(), a.weights @ a.v.abs()
    plain, gained = (gradients(w, 1, *absolute) for w in (a.weights, a.weights * a.gain))
    outputs = [a.near(d, *each) for each in zip(wants, plain, gained, strict=True)]
    return Case([*a.inputs, output, logsumexp, grad], outputs, a.scalars)


FORWARD = Cases(_forward, _SMALL, _LARGE)
BACKWARD = Cases(_backward, _SMALL, _LARGE)
