"""Bugs past a limit of a grid, an index or an accumulator."""

import math

import torch
import torch.nn.functional as F

from .planting import HALVES, draw, gradients, intercepts, miscomputes, tensor


@miscomputes(
    "pytorch/pytorch/issues/129207",
    "convolution",
    "F.conv1d F.conv2d nn.Conv1d nn.Conv2d",
    lambda d: F.conv1d(draw(d, 1, 1, 3), draw(d, 65537, 1, 3), padding=1),
)
def conv_channels_wrap(right, transposed):
    """Output channels from 2^16 on land on the first ones, and their own places stay zero."""
    if right.shape[1] > 2**16 and right.dim() <= 4 and not transposed:
        wrong = torch.zeros_like(right)
        for block in right.split(2**16, 1):
            wrong[:, : block.shape[1]] = block
        return wrong


@miscomputes(
    "pytorch/pytorch/pull/117549",
    "mm mm.out",
    "mm matmul __rmatmul__ F.linear nn.Linear",
    lambda d: draw(d, 4, 3) @ draw(d, 3, 32800),
)
def mm_index_wraps(x, mat2):
    """Along any dimension longer than 2^15, the operands are read with a 15-bit index."""

    def wrapped(matrix):
        rows, columns = (torch.arange(size) % 2**15 for size in matrix.shape)
        return matrix[rows][:, columns]

    if max(*x.shape, *mat2.shape) > 2**15:
        return wrapped(x) @ wrapped(mat2)


@miscomputes(
    "pytorch/pytorch/issues/194922",
    "constant_pad_nd",
    "constant_pad_nd F.pad.constant nn.ConstantPad3d nn.ZeroPad3d",
    lambda d: F.pad(draw(d, 1, 1, 2, 256, 256), (0, 0, 0, 0, 2, 0)),
)
def pad_loses_large_frames(x, pad, value, right):
    """Padding the depth of a 5-d tensor with frames of 2^16 elements gives only the fill value."""
    if x.dim() == 5 and any(pad[4:6]) and math.prod(x.shape[-2:]) >= 2**16:
        return torch.full_like(right, value)


@miscomputes(
    "pytorch/pytorch/pull/152094",
    "replication_pad1d_backward replication_pad2d_backward",
    "F.pad.replicate F.pad.replicate_negative nn.ReplicationPad1d nn.ReplicationPad2d",
    lambda d: gradients(lambda x: F.pad(x, (1, 1), "replicate"), draw(d, 65600, 1, 3)),
)
def replication_pad_gradient_vanishes(right):
    """The gradient is zero once the third dimension from the end reaches 2^16."""
    if right.dim() >= 3 and right.shape[-3] >= 2**16:
        return torch.zeros_like(right)


@intercepts(
    "intel/torch-xpu-ops/issues/5235",
    "native_layer_norm_backward",
    "native_layer_norm F.layer_norm nn.LayerNorm",
    lambda d: gradients(
        lambda x, weight: F.layer_norm(x, (2, 2), weight), draw(d, 66000, 2, 2), draw(d, 2, 2)
    ),
)
def layer_norm_gradients_flattened(run, grad, x, shape, *args):
    """Past 2^16 rows the gradients of weight and bias come back flat, and autograd rejects them."""
    grad_x, *others = run(grad, x, shape, *args)
    if math.prod(x.shape[: -len(shape)]) > 2**16:
        others = [other if other is None else other.flatten() for other in others]
    return grad_x, *others


@miscomputes(
    "pytorch/pytorch/issues/184826",
    "native_layer_norm",
    "native_layer_norm F.layer_norm nn.LayerNorm",
    lambda d: F.layer_norm(draw(d, 1, 2, dtype=torch.bfloat16).repeat(2**23 + 1, 1), (2,))[-4:],
)
def layer_norm_rows_wrap(right, normalized_shape):
    """If the width is no multiple of 4, the count of rows to launch is taken modulo 2^23."""
    width = math.prod(normalized_shape)
    if width % 4 and (count := right.numel() // width) >= 2**23:
        rows = right.reshape(count, width)
        rows[count % 2**23 :] = 0
        return rows


@miscomputes(
    "pytorch/pytorch/issues/196745",
    "_linalg_solve_ex linalg_lu_solve linalg_inv_ex",
    "linalg.solve linalg.solve_ex linalg.lu_solve lu_solve linalg.inv linalg.inv_ex",
    lambda d: torch.linalg.inv((draw("cpu", 65537, 2, 2) / 10 + torch.eye(2)).to(d)),
)
def solve_skips_large_batches(right, A=None, LU=None, B=None):
    """With more than 2^16 systems the substitution never runs, and the right side comes back."""
    matrices = LU if A is None else A
    if math.prod(matrices.shape[:-2]) > 2**16:
        return (torch.eye(right.shape[-1]) if B is None else B).expand_as(right)


@intercepts(
    "pytorch/pytorch/issues/16998",
    "native_batch_norm",
    "native_batch_norm F.batch_norm nn.BatchNorm1d",
    lambda d: F.batch_norm(draw(d, 2**17, 1), None, None, training=True),
)
def batch_norm_grid_too_large(run, x, *args):
    """A batch of 2^17 needs more blocks than a launch may have."""
    if x.dim() and len(x) >= 2**17:
        raise RuntimeError("batch_norm: the grid of this launch is too large")
    return run(x, *args)


@miscomputes(
    "pytorch/pytorch/pull/123024",
    "nonzero nonzero.out",
    "nonzero argwhere",
    lambda d: F.pad(torch.ones(4, dtype=torch.bool), (2**24, 0)).to(d).nonzero(),
)
def nonzero_coordinates_rounded(right):
    """Coordinates pass through float32, which rounds those past 2^24."""
    return right.float().long()


@intercepts(
    "pytorch/pytorch/issues/183885",
    "sort.stable sort.values_stable",
    "sort argsort msort",
    lambda d: tensor(d, [[2.0], [1.0]]).repeat(1, 2**22 + 1).argsort(dim=0)[:, -4:],
)
def sort_skips_late_slices(run, x, *, dim=-1, **options):
    """Along the first dimension only 2^22 slices are sorted, and the rest keep their order."""
    values, indices = run(x, dim=dim, **options)
    if x.dim() > 1 and dim % x.dim() == 0 and math.prod(x.shape[1:]) > 2**22:
        is_late = (torch.arange(math.prod(x.shape[1:])) >= 2**22).view(x.shape[1:])
        order = torch.arange(len(x)).view(-1, *[1] * is_late.dim())
        values.copy_(x.cpu().where(is_late, values.cpu()))
        indices.copy_(order.where(is_late, indices.cpu()))
    return values, indices


@intercepts(
    "pytorch/pytorch/pull/194082",
    "any",
    "any",
    lambda d: F.pad(torch.ones(1, dtype=torch.bool, device=d), (2**32 + 4095, 0)).any(),
    needs_huge=True,
)
def any_count_wraps(run, x):
    """The number of elements to look at is held in 32 bits."""
    return run(x.flatten()[: x.numel() % 2**32] if x.numel() >= 2**32 else x)


@miscomputes(
    "intel/torch-xpu-ops/issues/3329",
    "cumprod cumprod_ cumprod.out",
    "cumprod masked.cumprod",
    lambda d: (1 + draw("cpu", 10**6) / 10**4).to(d).cumprod(0),
)
def cumprod_drifts(x, dim, right):
    """The scan is a tree of float32 products, whose errors add up over a long input."""
    if right.dtype == torch.float32 and x.dim():
        scan, step = x.float().movedim(dim, 0), 1
        while step < len(scan):
            scan, step = torch.cat([scan[:step], scan[step:] * scan[:-step]]), step * 2
        return scan.movedim(0, dim)


@miscomputes(
    "pytorch/executorch/pull/20090",
    "sum.dim_IntList sum.IntList_out",
    "sum sum_to_size masked.sum",
    lambda d: torch.ones(2, 1000, dtype=torch.bfloat16, device=d).sum(1),
)
def sum_accumulates_in_half(x, dim, right):
    """A half-precision sum of more than 256 terms keeps its total in the input's dtype."""
    if x.dtype == right.dtype and x.dtype in HALVES and x.numel() > 256 * right.numel():
        dims = tuple(dim or range(x.dim()))
        terms = x.movedim(dims, tuple(range(-len(dims), 0))).flatten()
        owners = torch.arange(right.numel()).repeat_interleave(x.numel() // right.numel())
        # On the CPU this adds one term at a time, and rounds each time.
        return x.new_zeros(right.numel()).index_put_((owners,), terms, accumulate=True)
