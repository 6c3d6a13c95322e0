"""Kernels that the host driver lacks, as a port would compute them: in float32, and not float64.

Each option plants a fault.
"""

import functools

import torch
import torch.nn.functional as F


def wide(x):
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


def formula(function):
    """A kernel whose last operand gets function(*inputs, scalars)."""
    return lambda *given: given[-2].copy_(function(*given[:-2], given[-1]))


def reduced_dims(x, output):
    return [dim for dim in range(x.dim()) if output.size(dim) == 1]


def reduction(function):
    return lambda x, output, _: output.copy_(function(wide(x), reduced_dims(x, output), True))


def sort(x, values, indices, scalars):
    found = x.sort(dim=-1, descending=bool(scalars[0].integer), stable=True)
    values.copy_(found.values), indices.copy_(found.indices)


def places(indexed, indices, scalars, narrow=torch.int64):
    shape, lengths = indices[0].shape, indexed.shape[indices[0].dim() :]
    found = list(torch.meshgrid([torch.arange(n) for n in shape], indexing="ij")) if shape else []
    for index, length in zip(indices, lengths, strict=True):
        index = index.to(narrow).long()
        if ((index >= length) | (index < -length * scalars[0].integer)).any():
            raise IndexError
        found.append(index % length)
    return found


def gather(source, *rest, **options):
    *indices, output, scalars = rest
    output.copy_(source[tuple(places(source, indices, scalars, **options))])


def scatter(values, *rest, adds=False, is_atomic=True):
    *indices, target, scalars = rest
    steps = zip(places(target, indices, scalars), target.stride(), strict=True)
    offsets = sum(place * stride for place, stride in steps).flatten()
    flat, values = target.as_strided([int(offsets.max()) + 1], [1]), values.flatten()
    flat.index_put_(
        (offsets,), values + flat[offsets] if not is_atomic else values, adds and is_atomic
    )


def softmax_backward(grad, output, scalars):
    op = torch._log_softmax_backward_data if scalars[0].integer else torch._softmax_backward_data
    return op(wide(grad), wide(output), -1, wide(grad).dtype)


def norm(x, weight, bias, output, mean, invstd, variance, scalars, is_stable=True):
    x, dims = wide(x), reduced_dims(x, mean)
    mean.copy_(x.mean(dims, True))
    spread = (x - mean).square().mean(dims, True)
    spread = spread if is_stable else x.square().mean(dims, True) - mean.square()
    invstd.copy_((spread + scalars[0].real).rsqrt())
    normed = (x - mean) * invstd * (1 if weight is None else weight)
    output.copy_(normed if bias is None else normed + bias)
    if variance is not None:
        variance.copy_(spread)


def norm_backward(x, weight, grad, mean, invstd, output, _):
    dims = reduced_dims(x, mean)
    order = [dim for dim in range(x.dim()) if dim not in dims] + dims
    grad = wide(grad) * (1 if weight is None else weight)
    rows = [y.permute(order).reshape(mean.numel(), -1) for y in (grad, wide(x), mean, invstd)]
    rows = [y.contiguous() for y in rows]
    found, *_ = torch.ops.aten.native_layer_norm_backward(
        *rows[:2], rows[0].shape[1:], *rows[2:], None, None, [True, False, False]
    )
    output.permute(order).copy_(found.view(output.permute(order).shape))


def avg_pool(x, output, scalars, is_backward=False):
    *sides, counts_padding, divisor = (scalars[i].integer for i in range(8))
    large, small = (output, x) if is_backward else (x, output)
    sides = sides[:2], sides[2:4], sides[4:]
    rounds_up = F.avg_pool2d(wide(large), *sides).shape != small.shape
    options = *sides, rounds_up, bool(counts_padding), divisor or None
    if is_backward:
        return output.copy_(torch.ops.aten.avg_pool2d_backward(wide(x), wide(large), *options))
    return output.copy_(F.avg_pool2d(wide(x), *options))


def seeded(key):
    return torch.Generator().manual_seed(int(key))


def uniform(key, output, scalars):
    if output.is_floating_point():
        return output.uniform_(scalars[0].real, scalars[1].real, generator=seeded(key))
    return output.random_(scalars[0].integer, scalars[1].integer, generator=seeded(key))


def normal(key, output, scalars):
    output.copy_(wide(output).normal_(scalars[0].real, scalars[1].real, generator=seeded(key)))


def number(x, scalar):
    return scalar.real if x.is_floating_point() else x.new_tensor(scalar.integer).item()


SOUND = {
    "copy": formula(lambda x, _: x),
    "cast": formula(lambda x, _: x),
    "sum": reduction(torch.sum),
    "mean": reduction(torch.mean),
    "amax": reduction(torch.amax),
    "amin": reduction(torch.amin),
    "argmax": formula(lambda x, _: x.argmax(-1)),
    "argmin": formula(lambda x, _: x.argmin(-1)),
    "cumsum": formula(lambda x, _: wide(x).cumsum(-1)),
    "sort": sort,
    "gather": gather,
    "scatter": scatter,
    "scatter_add": functools.partial(scatter, adds=True),
    "softmax_forward": formula(
        lambda x, s: (F.log_softmax if s[0].integer else F.softmax)(wide(x), -1)
    ),
    "softmax_backward": formula(softmax_backward),
    "norm_forward": norm,
    "norm_backward": norm_backward,
    "avg_pool2d_forward": avg_pool,
    "avg_pool2d_backward": functools.partial(avg_pool, is_backward=True),
    "uniform": uniform,
    "normal": normal,
    "add.Tensor": formula(lambda a, b, s: wide(a) + number(a, s[0]) * wide(b)),
    "lt.Tensor": formula(lambda a, b, _: a < b),
    "where.self": formula(lambda condition, a, b, _: torch.where(condition, a, b)),
    "remainder.Tensor": formula(lambda a, b, _: a % b),
}
