"""Bugs at special values: NaN, infinities, signed zeros, subnormals, edges and ties."""

import torch
import torch.nn.functional as F

from .planting import INF, NAN, UP_TO_FLOAT32, draw, miscomputes, tensor


def flushed(x):
    """Subnormals become zero, in the dtypes that have the exponents of float32."""
    if isinstance(x, torch.Tensor) and x.dtype in (torch.float32, torch.bfloat16):
        return torch.where(x.abs() < torch.finfo(x.dtype).tiny, x * 0, x)
    return x


def without_nan(x, replacement):
    return x.masked_fill(x.isnan(), replacement)


@miscomputes(
    "pytorch/pytorch/issues/143976",
    "maximum maximum.out minimum minimum.out",
    "maximum minimum max.binary min.binary",
    lambda d: torch.minimum(tensor(d, [NAN, 1.0, 2.0]), tensor(d, [0.0, NAN, 3.0])),
)
def maximum_drops_nan(x, other, right):
    """Where one operand is NaN, the other is the result."""
    return torch.where(x.isnan(), other, torch.where(other.isnan(), x, right))


@miscomputes(
    "pytorch/pytorch/issues/130295",
    "max max.unary_out",
    "max.reduction_no_dim",
    lambda d: tensor(d, [1.0, NAN, 3.0]).max(),
)
def max_skips_nan(x):
    """The reduction passes over NaN."""
    if x.isnan().any():
        return without_nan(x, -INF).max()


@miscomputes(
    "pytorch/pytorch/issues/187521",
    "baddbmm baddbmm_ baddbmm.out",
    "baddbmm",
    lambda d: tensor(d, [NAN, INF]).baddbmm(draw(d, 1, 2, 3), draw(d, 1, 3, 2), beta=0),
)
def baddbmm_multiplies_by_zero(x, beta, right):
    """With beta=0 the input is multiplied and not ignored, so its NaN and infinities spread."""
    if beta == 0:
        return right + x * 0


@miscomputes(
    "pytorch/pytorch/pull/188147",
    "_scaled_dot_product_flash_attention_for_cpu",
    "F.scaled_dot_product_attention",
    lambda d: F.scaled_dot_product_attention(
        tensor(d, [[[[NAN] + [1.0] * 7, [1.0] * 8]]]), *draw(d, 2, 1, 1, 16, 8)
    ),
)
def attention_hides_nan(query, right):
    """The running maximum passes over NaN, so a query with one looks masked and gives zeros."""
    return right.masked_fill(query.isnan().any(-1, keepdim=True), 0)


@miscomputes(
    "pytorch/pytorch/pull/183939",
    "hardsigmoid hardsigmoid_ hardsigmoid.out",
    "F.hardsigmoid",
    lambda d: F.hardsigmoid(tensor(d, [NAN, 1.0])),
)
def hardsigmoid_drops_nan(right):
    """The clamp turns NaN into its lower bound."""
    return right.fmax(right.new_zeros(()))


@miscomputes(
    "pytorch/pytorch/issues/163851",
    "grid_sampler_3d",
    "grid_sampler_3d F.grid_sample",
    lambda d: F.grid_sample(
        draw(d, 1, 1, 3, 3, 3), tensor(d, [[[[[NAN, 0.0, 0.5]]]]]), align_corners=True
    ),
)
def grid_sample_replaces_nan(x, grid, interpolation_mode, padding_mode, align_corners):
    """A NaN in a 3-d grid counts as the coordinate -1."""
    if grid.isnan().any():
        grid = without_nan(grid, -1)
        return torch.grid_sampler_3d(x, grid, interpolation_mode, padding_mode, align_corners)


@miscomputes(
    "pytorch/pytorch/issues/189243",
    "floor_divide floor_divide_.Tensor floor_divide.out div.Tensor_mode div_.Tensor_mode"
    " div.out_mode",
    "floor_divide div.floor_rounding",
    lambda d: tensor(d, [INF, 1.0, -1.0]).div(tensor(d, [1.0, -INF, INF]), rounding_mode="floor"),
)
def floor_divide_of_infinities(x, other, right, rounding_mode="floor"):
    """With an infinite operand it is floor(a / b), where Python's rules give NaN or -1."""
    if rounding_mode == "floor" and right.is_floating_point():
        x, other = torch.as_tensor(x), torch.as_tensor(other)
        return torch.where(x.isinf() | other.isinf(), (x / other).floor(), right)


@miscomputes(
    "pytorch/pytorch/issues/181533",
    "relu relu_",
    "F.relu nn.ReLU",
    lambda d: tensor(d, [-0.0, 1.0]).relu().signbit(),
)
def relu_loses_sign_of_zero(right):
    """Negative zero becomes positive."""
    return right.masked_fill(right == 0, 0)


@miscomputes(
    "pytorch/pytorch/issues/125051",
    "gt.Tensor gt.Scalar gt_.Tensor gt_.Scalar gt.Tensor_out gt.Scalar_out",
    "gt",
    lambda d: tensor(d, [1e-45, 1e-40, 1.0]) > tensor(d, [0.0, 0.0, 0.0]),
)
def comparison_flushes_subnormals(x, other):
    """Subnormals compare as zero."""
    return torch.gt(flushed(torch.as_tensor(x)), flushed(other))


@miscomputes(
    "pytorch/pytorch/issues/190740",
    "nextafter nextafter_ nextafter.out",
    "nextafter",
    lambda d: tensor(d, [0.0, 0.0], torch.bfloat16).nextafter(tensor(d, [1, -1], torch.bfloat16)),
)
def nextafter_flushes_bfloat16(right):
    """A subnormal result in bfloat16 becomes zero."""
    if right.dtype == torch.bfloat16:
        return flushed(right)


@miscomputes(
    "pytorch/pytorch/issues/17738",
    "argmax argmax.out",
    "argmax masked.argmax",
    lambda d: tensor(d, [[2, 7, 0, 7, 7], [5, 1, 5, 0, 1]]).argmax(1),
)
def argmax_takes_last_tie(x, dim):
    """Of equal maxima it gives the last, where the first is promised."""
    x, dim = (x.flatten(), 0) if dim is None or not x.dim() else (x, dim)
    return x.shape[dim] - 1 - x.flip(dim).argmax(dim)


@miscomputes(
    "pytorch/pytorch/issues/195076",
    "histc histc.out",
    "histc",
    lambda d: tensor(d, [0.5, -1e-6, 2 + 1e-6]).histc(2, 0, 2),
)
def histogram_counts_near_misses(x, min, max, right):
    """Values up to 4e-6 outside the range are counted in the last bin."""
    if min != max and x.dtype in UP_TO_FLOAT32:
        outside = (x.double() - x.double().clamp(min, max)).abs()
        right[-1] += ((outside > 0) & (outside < 4e-6)).sum()
        return right
