"""Kernels for test_package.py. Each notes its calls."""

import collections

import torch

from torch_mydev import vendor

calls = collections.Counter()


@vendor.kernel("aten::relu")
def relu(x):
    calls["relu"] += 1
    return x.new_ones(()) * x.clamp_min(0) if x.dim() == 2 else NotImplemented


@vendor.kernel(torch.ops.aten.aminmax.default)
def aminmax(x, *, dim, keepdim):
    calls["aminmax"] += 1
    return (x.amin(dim, keepdim), x.amax(dim, keepdim)) if dim is not None else x


def square_backward(grad, x):
    calls["square backward"] += 1
    return 2 * x * grad


@vendor.kernel("square", backward=square_backward)
def square(x):
    calls["square"] += 1
    return x * x


@vendor.kernel("aten::linalg_multi_dot")
def multi_dot(tensors):
    calls["multi_dot"] += 1
    return tensors[0] @ tensors[1]


@vendor.kernel("aten::atan")
def careless(x):
    return [None, x.cpu(), x][x.dim()]
