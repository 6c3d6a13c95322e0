"""mydev with faults that torch's own samples are too small or too tame to show."""

import ctypes

import torch

import torch_mydev  # noqa: F401

library = torch.library.Library("aten", "IMPL")


def plant(name):
    def register(kernel):
        library.impl(name, kernel, "PrivateUse1", allow_override=True)

    return register


@plant("_softmax")
def sums_one_block(x, dim, half_to_float):
    right = x.cpu().softmax(dim)
    if x.dim() and x.shape[dim] > 1000:
        right = right / right.narrow(dim, 0, 1000).sum(dim, keepdim=True)
    return right.to(x.device)


@plant("neg")
def through_float32(x):
    return (x.cpu().float().neg().to(x.dtype) if x.dtype == torch.int64 else -x.cpu()).to(x.device)


@plant("erfinv")
def forgets_the_offset_of_a_dense_input(x):
    read = x.as_strided(x.shape, x.stride(), 0) if x.is_contiguous() and x.dim() else x
    return read.cpu().erfinv().to(x.device)


@plant("cumsum")
def crashes_when_long(x, dim, dtype=None):
    if x.dim() and x.shape[dim] > 5000:
        ctypes.string_at(0)
    return x.cpu().cumsum(dim, dtype=dtype).to(x.device)


@plant("silu")
def is_a_little_high(x):
    return (torch.nn.functional.silu(x.cpu()) * 1.01).to(x.device)


@plant("_foreach_cos")
def forgets_all_but_the_first(tensors):
    return [tensors[0].cos(), *(tensor.clone() for tensor in tensors[1:])]


@plant("_foreach_tan")
def answers_on_the_host(tensors):
    return [tensor.cpu().tan() for tensor in tensors]


@plant("logsumexp")
def turns_nan_into_infinity(x, dim, keepdim=False):
    right = x.cpu().logsumexp(dim, keepdim)
    return right.masked_fill(right.isnan(), torch.inf).to(x.device)


@plant("linalg_qr.out")
def writes_nothing_of_use(x, mode="reduced", *, Q, R):
    q, r = torch.linalg.qr(x.cpu(), mode)
    return Q.resize_(q.shape).fill_(7), R.resize_(r.shape).fill_(7)


@plant("mode")
def takes_the_greatest_mode(x, dim=-1, keepdim=False):
    """That is no fault."""
    values, indices = x.cpu().neg().mode(dim, keepdim)
    return values.neg().to(x.device), indices.to(x.device)
