"""mydev with planted faults, each in an op of its own."""

import ctypes
import time

import torch

import torch_mydev  # noqa: F401

library = torch.library.Library("aten", "IMPL")


def plant(name):
    def register(kernel):
        library.impl(name, kernel, "PrivateUse1", allow_override=True)
        return kernel

    return register


def on_cpu(op, *tensors):
    return op(*(tensor.cpu() for tensor in tensors)).to(tensors[0].device)


@plant("erf")
def wrong_value(x):
    return on_cpu(torch.erf, x) * 1.001


@plant("cosh")
def a_few_half_precision_units_off(x):
    return on_cpu(torch.cosh, x) * (1.004 if x.dtype == torch.float16 else 1)


@plant("tanh_backward")
def wrong_gradient(grad, output):
    return grad * (1 - output)


@plant("sigmoid")
def ignores_strides(x):
    dense = torch.empty(x.shape).stride()
    return on_cpu(torch.sigmoid, x.as_strided(x.shape, dense))


@plant("unfold")
def view_that_copies(x, dim, size, step):
    return x.cpu().unfold(dim, size, step).to(x.device)


@plant("flip")
def copy_that_is_a_view(x, dims):
    return x if not dims else on_cpu(lambda t: t.flip(dims), x)


@plant("atan")
def crashes(x):
    ctypes.string_at(0)


@plant("asin")
def hangs(x):
    time.sleep(1000)


@plant("acos")
def is_missing(x):
    raise NotImplementedError("no acos on this chip")


@plant("asinh")
def raises(x):
    raise ValueError("</script><b>DMA</b> \x01 & 'fault'")


@plant("ceil")
def wrong_dtype(x):
    return on_cpu(torch.ceil, x).double()


@plant("floor")
def wrong_shape(x):
    return on_cpu(torch.floor, x).flatten()


@plant("trunc")
def wrong_device(x):
    return x.cpu().trunc()


@plant("frac")
def spoils_its_input(x):
    result = on_cpu(torch.frac, x)
    x.data.zero_()
    return result


@plant("expm1.out")
def ignores_out(x, *, out):
    return out


@plant("log1p_")
def does_nothing_in_place(x):
    return x


@plant("dot")
def accepts_what_must_raise(a, b):
    return torch.zeros((), dtype=a.dtype, device=a.device)


@plant("exponential_")
def wrong_distribution(x, rate=1, *, generator=None):
    return x.copy_(torch.empty(x.shape).exponential_(rate * 2))


unseeded = torch.Generator()


@plant("cauchy_")
def ignores_the_seed(x, median=0, sigma=1, *, generator=None):
    return x.copy_(torch.empty(x.shape).cauchy_(median, sigma, generator=unseeded))


@plant("log_normal_")
def repeats_itself(x, mean=1, std=2, *, generator=None):
    fixed = torch.Generator().manual_seed(torch.initial_seed())
    return x.copy_(torch.empty(x.shape).log_normal_(mean, std, generator=fixed))


@plant("hardswish_backward")
def breaks_a_module(grad, x):
    return grad.clone()


@plant("_fused_adagrad_")
def breaks_an_optimizer(*args, **kwargs):
    pass


@plant("record_stream")
def breaks_the_runtime(x, stream):
    raise NotImplementedError("no record_stream")


@plant("triu")
def breaks_the_gradient_of_qr(x, diagonal=0):
    return on_cpu(lambda t: t.tril(diagonal), x)


@plant("_linalg_svd")
def factors_that_are_not_orthonormal(x, full_matrices=False, compute_uv=True, *, driver=None):
    u, values, vh = torch.ops.aten._linalg_svd(x.cpu(), full_matrices, compute_uv)
    return (u * 2).to(x.device), values.to(x.device), (vh / 2).to(x.device)


@plant("sinh_")
def in_place_only_if_contiguous(x):
    return x.copy_(on_cpu(torch.sinh, x)) if x.is_contiguous() else x


@plant("avg_pool2d")
def misreads_channels_last(x, *args):
    is_misread = x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last)
    result = on_cpu(lambda t: torch.ops.aten.avg_pool2d(t, *args), x)
    return result + 1 if is_misread and not x.is_contiguous() else result


@plant("tan.out")
def overwrites_the_gaps_of_out(x, *, out):
    out.untyped_storage().fill_(0)
    return out.resize_(x.shape).copy_(on_cpu(torch.tan, x))


@plant("_to_sparse")
def claims_to_be_coalesced(x, **options):
    sparse = x.cpu().to_sparse()
    indices, values = sparse.indices().flip(1), sparse.values().flip(0)
    return torch.sparse_coo_tensor(indices, values, x.shape, is_coalesced=True).to(x.device)


@plant("geometric_")
def one_draw_for_all(x, p, *, generator=None):
    return x.fill_(torch.empty(()).geometric_(p).item())


# These are no faults: each makes another choice than the CPU where the op leaves one.


@plant("_linalg_eigh")
def other_signs(x, triangle="L", compute_v=True):
    values, vectors = torch.ops.aten._linalg_eigh(x.cpu(), triangle, compute_v)
    return values.to(x.device), -vectors.to(x.device)


@plant("kthvalue")
def other_ties(x, k, dim=-1, keepdim=False):
    values, indices = x.cpu().flip(dim).kthvalue(k, dim, keepdim)
    last = x.shape[dim] - 1 if x.dim() else 0
    return values.to(x.device), (last - indices).to(x.device)


@plant("logcumsumexp")
def more_exact(x, dim):
    return on_cpu(lambda t: t.double().logcumsumexp(dim).to(t.dtype), x)
