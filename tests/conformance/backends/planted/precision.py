"""Bugs of a formula or a working type that overflows, cancels or rounds."""

import math

import torch
import torch.nn.functional as F

from .planting import HALVES, UP_TO_FLOAT32, draw, miscomputes, tensor

WIDE_INTEGERS = (torch.int32, torch.int64)


@miscomputes(
    "pytorch/pytorch/issues/186278",
    "gelu gelu_ gelu.out",
    "F.gelu nn.GELU",
    lambda d: F.gelu(tensor(d, [9.0, 10.5, 14.0], torch.bfloat16), approximate="tanh"),
)
def gelu_tanh_overflows(x, approximate):
    """Its tanh is a quotient of exponentials in float32, which is NaN for inputs past about 10."""
    if approximate == "tanh" and x.dtype in UP_TO_FLOAT32:
        x = x.float()
        power = (2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).exp()
        return x / 2 * (1 + (power - 1) / (power + 1))


@miscomputes(
    "pytorch/pytorch/pull/189291",
    "erfc erfc_ erfc.out",
    "erfc",
    lambda d: tensor(d, [4.0, 4.5, 6.0]).erfc(),
)
def erfc_tail_is_zero(x, right):
    """It is 1 - erf(x) in float32, which is zero from about 3.9."""
    if right.dtype in UP_TO_FLOAT32:
        return 1 - x.float().erf()


@miscomputes(
    "pytorch/pytorch/pull/154936",
    "log1p log1p_ log1p.out",
    "log1p",
    lambda d: tensor(d, [1e-7, -3e-8, 1e-10]).log1p(),
)
def log1p_adds_one_first(x, right):
    """It is log(1 + x) in float32, which loses small arguments."""
    if right.dtype in UP_TO_FLOAT32:
        return (1 + x.float()).log()


@miscomputes(
    "intel/torch-xpu-ops/issues/3330",
    "std.correction std.correction_out",
    "std std.unbiased",
    lambda d: (draw("cpu", 1000) * 1e19 + 1e20).to(d).std(),
)
def std_squares_overflow(x, dim, keepdim, right):
    """The sum of squared deviations is kept in float32, and overflows though its root would not."""
    if x.dtype == torch.float32 and x.numel():
        squares = (x - x.double().mean(dim, keepdim=True).float()).square().sum(dim, keepdim)
        return torch.where(squares.isinf(), squares, right)


@miscomputes(
    "pytorch/pytorch/issues/38839",
    "_log_softmax _log_softmax.out",
    "log_softmax log_softmax.with_dtype masked.log_softmax nn.LogSoftmax",
    lambda d: (draw("cpu", 4, 3) - 1e7).to(d).log_softmax(1),
)
def log_softmax_absorbs_sum(x, dim):
    """The logarithm of the sum is added to the maximum, and is rounded away if that is large."""
    if x.dtype not in HALVES:
        top = x.amax(dim, keepdim=True)
        return x - (top + (x - top).exp().sum(dim, keepdim=True).log())


@miscomputes(
    "pytorch/pytorch/issues/190491",
    "native_layer_norm",
    "native_layer_norm F.layer_norm nn.LayerNorm",
    lambda d: F.layer_norm(draw("cpu", 2, 8).div(2000).to(d), (8,), eps=1e-12),
)
def layer_norm_variance_cancels(x, normalized_shape, weight, bias, eps):
    """The variance is E[x^2] - E[x]^2 in float32, and counts as zero below 1e-6."""
    if x.dtype == torch.float32:
        dims = tuple(range(-len(normalized_shape), 0))
        mean = x.mean(dims, keepdim=True)
        variance = x.square().mean(dims, keepdim=True) - mean.square()
        scale = (variance.masked_fill(variance < 1e-6, 0) + eps).rsqrt()
        result = (x - mean) * scale * (1 if weight is None else weight)
        return result + (0 if bias is None else bias), mean, scale


@miscomputes(
    "pytorch/pytorch/pull/165961",
    "_scaled_dot_product_flash_attention_for_cpu",
    "F.scaled_dot_product_attention",
    lambda d: F.scaled_dot_product_attention(
        *torch.full((3, 1, 1, 4, 16), 256.0, dtype=torch.float16, device=d)
    ),
)
def attention_scores_overflow(query, key, scale, right):
    """The scores are stored in float16 before the softmax, and one that overflows gives NaN."""
    if query.dtype == torch.float16:
        key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        scores = (query.float() @ key.float().mT * scale).half()
        return right.masked_fill(scores.isposinf().any(-1, keepdim=True), math.nan)


@miscomputes(
    "pytorch/pytorch/pull/174864",
    "addmm addmm.out",
    "addmm",
    lambda d: tensor(d, [-600], torch.bfloat16).addmm(
        tensor(d, [[200, 0.4]], torch.bfloat16), tensor(d, [[1], [1]], torch.bfloat16), alpha=3
    ),
)
def addmm_rounds_each_step(x, mat1, mat2, beta, alpha):
    """With alpha or beta, the product and both scaled terms are each rounded to half precision."""
    if mat1.dtype in HALVES and beta != 0 and (alpha, beta) != (1, 1):
        return (mat1.float() @ mat2.float()).to(mat1.dtype) * alpha + x * beta


@miscomputes(
    "microsoft/DirectML/issues/398",
    "mm mm.out",
    "mm matmul __rmatmul__ F.linear nn.Linear",
    lambda d: draw(d, 8, 64, dtype=torch.float64) @ draw(d, 64, 8, dtype=torch.float64),
)
def mm_float64_in_float32(x, mat2):
    """A product of float64 matrices is computed in float32."""
    if x.dtype == torch.float64:
        return x.float() @ mat2.float()


@miscomputes(
    "pytorch/pytorch/issues/190052",
    "abs abs_ abs.out",
    "abs",
    lambda d: tensor(d, [-(2**24) - 1, 2**40 + 5]).abs(),
)
def abs_through_float32(x):
    """Integers pass through float32, which rounds those past 2^24."""
    if x.dtype in WIDE_INTEGERS:
        return x.float().abs().to(x.dtype)


@miscomputes(
    "pytorch/pytorch/issues/195595",
    "_unique2",
    "unique",
    lambda d: tensor(d, [2**28 + 2, 5, 2**28, 2**28 + 1]).unique(return_inverse=True),
)
def unique_inverse_through_float32(x, return_inverse, right):
    """The inverse looks int64 values up as float32, which confuses neighbours past 2^24."""
    if return_inverse and x.dtype == torch.int64:
        return None, torch.searchsorted(right.float(), x.float().contiguous())


@miscomputes(
    "pytorch/pytorch/pull/189630",
    "linspace.out",
    "linspace linspace.tensor_overload",
    lambda d: torch.linspace(2**40, 2**40 + 8, 9, dtype=torch.int64, device=d),
)
def linspace_through_float32(right):
    """Integer points pass through float32, which merges those past 2^24."""
    if right.dtype in WIDE_INTEGERS:
        return right.float().to(right.dtype)
