"""Bugs with offsets, strides, and operands that have no dimensions."""

import torch
import torch.nn.functional as F

from .planting import (
    HALVES,
    draw,
    intercepts,
    is_cpu_scalar,
    memory,
    mirror,
    miscomputes,
    read,
    tensor,
)

ARITHMETIC = " ".join(f"{op}.Tensor {op}_.Tensor {op}.out" for op in ("add", "sub", "mul", "div"))


def write_in_order(destination, values):
    """Stores values one after another from the start of `destination`, whatever its strides."""
    start = destination.storage_offset()
    memory(destination)[start : start + values.numel()].copy_(values.flatten())
    return destination


def after(device, size, offset, call):
    """A buffer of booleans, after a call on the part of it from an offset."""
    buffer = torch.zeros(size, dtype=torch.bool, device=device)
    call(buffer[offset:])
    return buffer


@intercepts(
    "pytorch/pytorch/issues/187117",
    ARITHMETIC,
    "add sub mul div.no_rounding_mode true_divide __radd__ __rmul__",
    lambda d: draw(d, 3, 4) * torch.tensor([5.0, 2.0, 3.0])[2],
)
def cpu_scalar_offset_ignored(run, *operands, **options):
    """An operand that is a 0-d view on the CPU is read from the start of its storage."""

    def misread(x):
        return memory(x)[0] if isinstance(x, torch.Tensor) and x.is_cpu and not x.dim() else x

    return run(*map(misread, operands), **options)


@intercepts(
    "pytorch/pytorch/issues/152582",
    "copysign.Tensor copysign_.Tensor copysign.out",
    "copysign",
    lambda d: draw(d, 3).copysign(-2.0),
)
def copysign_cannot_see_cpu_scalar(run, x, other, **options):
    """A number, or a 0-d operand on the CPU, is read as zero."""
    if is_cpu_scalar(other):
        other = torch.zeros_like(other) if isinstance(other, torch.Tensor) else type(other)(0)
    return run(x, other, **options)


@intercepts(
    "triton-lang/triton-ascend/issues/472",
    "__rshift__.Tensor bitwise_right_shift.Tensor bitwise_right_shift.Tensor_out",
    "bitwise_right_shift",
    lambda d: tensor(d, [256, 48], torch.int32) >> tensor(d, 4),
)
def shift_by_device_scalar_fails(run, x, other, **options):
    """Shifting by a 0-d int64 tensor on the device makes the kernel fail."""
    if not is_cpu_scalar(other) and not other.dim() and other.dtype == torch.int64:
        raise RuntimeError("right shift: the kernel ended with an exception")
    return run(x, other, **options)


@intercepts(
    "flagos-ai/FlagGems/issues/5739",
    "add.Tensor sub.Tensor le.Tensor",
    "add sub le __radd__",
    lambda d: draw(d, 128, 1) + draw(d, 1, 128),
)
def outer_broadcast_fails(run, x, other, **options):
    """A column and a row, which both get a zero stride, make the kernel fail to compile."""
    shapes = [getattr(operand, "shape", ()) for operand in (x, other)]
    if {tuple(size > 1 for size in shape) for shape in shapes} == {(True, False), (False, True)}:
        raise RuntimeError("the kernel does not compile with a stride of zero")
    return run(x, other, **options)


@miscomputes(
    "pytorch/pytorch/pull/105801",
    "erfinv erfinv_ erfinv.out",
    "erfinv",
    lambda d: tensor(d, [0.1, 0.2, 0.3, 0.4])[2:].erfinv(),
)
def erfinv_offset_ignored(x):
    """A contiguous input is read from the start of its storage."""
    if x.is_contiguous() and x.storage_offset():
        return read(x, offset=0).erfinv()


@miscomputes(
    "intel/torch-xpu-ops/issues/1656",
    "bmm bmm.out",
    "bmm matmul __rmatmul__ einsum",
    lambda d: draw(d, 1125, dtype=torch.half)[997:].view(2, 8, 8) @ draw(d, 2, 8, 8).half(),
)
def bmm_odd_offset_rounded(x, mat2):
    """A half-precision operand at an odd offset is read from the aligned address before it."""
    if x.dtype in HALVES and (x.storage_offset() % 2 or mat2.storage_offset() % 2):
        a, b = (read(t, None, t.stride(), t.storage_offset() & ~1) for t in (x, mat2))
        return a @ b


@intercepts(
    "pytorch/pytorch/issues/183631",
    "fill_.Scalar",
    "fill",
    lambda d: after(d, 16, 1, lambda view: view.fill_(True)),
)
def fill_of_bytes_misaligned(run, x, value):
    """Bytes are stored four at a time, and each store slides down to a multiple of four."""
    start, whole = x.storage_offset(), x.numel() // 4 * 4
    if x.itemsize > 1 or not x.is_contiguous() or not start % 4:
        return run(x, value)
    run(memory(x)[start & ~3 :][:whole], value)
    run(x.view(-1)[whole:], value)
    return x


@intercepts(
    "pytorch/pytorch/issues/195074",
    "scatter_add_ index_add_",
    "scatter_add index_add",
    lambda d: after(d, 8, 2, lambda v: v.index_add_(0, tensor(d, [0, 3]), tensor(d, [True, True]))),
)
def bool_accumulation_misaligned(run, x, *args, **options):
    """Adding into a view of booleans works from the multiple of four bytes before the view."""
    start = x.storage_offset()
    target = x.as_strided(x.shape, x.stride(), start & ~3) if x.dtype == torch.bool else x
    run(target, *args, **options)
    return x


@intercepts(
    "pytorch/pytorch/issues/118115",
    "addcdiv_",
    "addcdiv",
    lambda d: draw(d, 2, 3).T.addcdiv_(draw(d, 3, 2), torch.full((3, 2), 2.0, device=d)),
)
def addcdiv_writes_in_order(run, x, *args, **options):
    """In place, the results are stored as if the tensor were contiguous."""
    if x.is_contiguous() or 0 in x.stride():
        return run(x, *args, **options)
    return write_in_order(x, run(x.contiguous(), *args, **options))


@intercepts(
    "pytorch/pytorch/issues/100764",
    "neg.out",
    "neg",
    lambda d: torch.neg(draw(d, 2, 3), out=torch.empty(3, 2, device=d).T),
)
def neg_out_strides_ignored(run, x, *, out):
    """From a contiguous input, out= is written as if it were contiguous too."""
    if not x.is_contiguous() or out.is_contiguous() or out.shape != x.shape or 0 in out.stride():
        return run(x, out=out)
    return write_in_order(out, run(x, out=out.contiguous()))


@intercepts(
    "pytorch/pytorch/pull/165267",
    "uniform_ normal_ exponential_ bernoulli_.float random_ random_.from random_.to",
    "uniform normal.in_place exponential",
    lambda d: torch.zeros(3, 4, device=d).T.uniform_(1, 1.5).floor(),
)
def random_fills_a_copy(run, x, *args, **options):
    """A tensor that is not contiguous stays as it was, for the draws go into a copy of it."""
    run(x.contiguous(), *args, **options)
    return x


@miscomputes(
    "pytorch/pytorch/issues/131736",
    "softplus softplus.out",
    "F.softplus nn.Softplus",
    lambda d: F.softplus(draw(d, 2, 3).T),
)
def softplus_of_permuted_input(right):
    """The result of a permuted input has its strides, but is written in contiguous order."""
    if not right.is_contiguous():
        return write_in_order(mirror(right), right)


@miscomputes(
    "pytorch/pytorch/pull/180236",
    "mm mm.out",
    "mm matmul __rmatmul__ F.linear nn.Linear",
    lambda d: draw(d, 1, 8).expand(32, 8) @ draw(d, 8, 4),
)
def mm_of_expanded_operand(x, mat2, right):
    """With an expanded operand only every 16th row is computed, and the others are zero."""
    if any(t.stride(dim) == 0 and t.shape[dim] > 1 for t in (x, mat2) for dim in (0, 1)):
        return right.masked_fill(torch.arange(len(right))[:, None] % 16 != 0, 0)


@miscomputes(
    "flagos-ai/FlagGems/pull/1786",
    "mean.dim mean.out",
    "mean",
    lambda d: draw(d, 4, 6)[:, ::2].mean(1),
)
def mean_assumes_contiguous(x, dim, keepdim, right):
    """The input is read as if it were contiguous."""
    if not x.is_contiguous():
        return read(x).mean(dim, keepdim, dtype=right.dtype)


@miscomputes(
    "flagos-ai/Torch-FL/pull/174",
    "topk topk.values",
    "topk",
    lambda d: draw(d, 32, 32).T.topk(3),
)
def topk_assumes_contiguous(x, k, dim, largest):
    """The input is read as if it were contiguous."""
    if not x.is_contiguous():
        return tuple(read(x).topk(k, dim, largest))
