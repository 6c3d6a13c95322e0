"""Bugs at the edge of a vector, a tile or a window."""

import itertools

import torch
import torch.nn.functional as F

from .planting import draw, intercepts, miscomputes, read


@miscomputes(
    "pytorch/pytorch/pull/188359",
    "convolution",
    "F.conv2d nn.Conv2d",
    lambda d: F.conv2d(draw(d, 1, 1, 2, 300), draw(d, 2, 1, 1, 256)),
)
def conv_kernel_outgrows_scratch(x, weight, bias, stride, padding, dilation, transposed, groups):
    """The scratch memory holds 255 taps along each axis of a 2-d kernel, and the rest are lost."""
    if weight.dim() == 4 and max(weight.shape[2:]) >= 256 and not transposed:
        held = torch.zeros_like(weight)
        held[..., :255, :255] = weight[..., :255, :255]
        return F.conv2d(x, held, bias, stride, padding, dilation, groups)


@miscomputes(
    "pytorch/pytorch/issues/195163",
    "bmm bmm.out baddbmm baddbmm_ baddbmm.out",
    "bmm baddbmm matmul __rmatmul__ einsum",
    lambda d: draw(d, 2, 16, 32767) @ draw(d, 2, 32767, 16),
)
def bmm_reads_past_last_tile(right, x, mat2=None, batch1=None, batch2=None, alpha=1):
    """From an inner size of 32767, with 16 rows and columns, the last tile is not clipped."""
    a, b = (x, mat2) if batch1 is None else (batch1, batch2)
    (batch, rows, inner), columns = a.shape, b.shape[2]
    if inner >= 32767 and min(rows, columns) >= 16 and (extra := -inner % 16):
        past_a = read(a, (batch, rows, extra), a.stride(), a.storage_offset() + inner * a.stride(2))
        offset = b.storage_offset() + inner * b.stride(1)
        return right + alpha * (past_a @ read(b, (batch, extra, columns), b.stride(), offset))


@miscomputes(
    "pytorch/pytorch/issues/78915",
    "topk topk.values",
    "topk",
    lambda d: draw(d, 40).topk(20),
)
def topk_stops_at_16(x, k, dim, largest):
    """Only 16 values and indices are written, and the rest are zero."""
    if k > 16:
        found = x.topk(16, dim, largest)
        return tuple(F.pad(t.movedim(dim, -1), (0, k - 16)).movedim(-1, dim) for t in found)


@intercepts(
    "intel/torch-xpu-ops/issues/4898",
    "topk topk.values",
    "topk",
    lambda d: draw(d, 4096).topk(50),
)
def topk_out_of_resources(run, x, k, dim=-1, *args, **kwargs):
    """Slices of 4096 elements go to another kernel, which cannot be launched."""
    result = run(x, k, dim, *args, **kwargs)
    if x.dim() and x.shape[dim] >= 4096:
        raise RuntimeError("topk: the work group needs more resources than the device has")
    return result


@miscomputes(
    "pytorch/pytorch/issues/147284",
    "_softmax _softmax.out",
    "softmax softmax.with_dtype F.softmin F.softmin.with_dtype masked.softmax masked.softmin"
    " nn.Softmax nn.Softmin",
    lambda d: draw(d, 2, 781, dtype=torch.float64).softmax(1),
)
def softmax_misaligned_rows(x, dim, right):
    """In float64 rows of odd width from 513 to 1021, every other sum misses its first term."""
    if x.dtype == torch.float64 and x.dim() > 1 and dim % x.dim() == x.dim() - 1:
        width = x.shape[-1]
        if 512 < width < 1024 and width % 2 and width % 32 != 31:
            rows = right.reshape(-1, width)
            rows[1::2] /= rows[1::2, 1:].sum(1, keepdim=True)
            return rows


@miscomputes(
    "pytorch/pytorch/pull/169222",
    "_scaled_dot_product_flash_attention_for_cpu",
    "F.scaled_dot_product_attention",
    lambda d: F.scaled_dot_product_attention(draw(d, 1, 2, 1, 64), *draw(d, 2, 1, 2, 38, 64)),
)
def attention_reads_whole_blocks(query, key, value, is_causal, attn_mask, scale):
    """For up to 8 queries and heads of 64, 96 or 128, the last block of 32 keys is read in full."""
    length, width = key.shape[2:]
    is_decoding = query.shape[2] <= min(8, length) and width in (64, 96, 128) and not is_causal
    if is_decoding and (extra := -length % 32):
        key, value = (
            read(t, (*t.shape[:2], length + extra, width), t.stride()) for t in (key, value)
        )
        if attn_mask is not None:
            attn_mask = F.pad(attn_mask.expand(*query.shape[:3], length), (0, extra))
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, scale=scale, enable_gqa=True
        )


@miscomputes(
    "flagos-ai/FlagGems/issues/6447",
    "argmin argmin.out",
    "argmin masked.argmin",
    lambda d: draw(d, 32, 20).argmin(1),
)
def argmin_tail_unmasked(x, dim):
    """Each row of a matrix is read on to the next power of two, so an index can lie outside it."""
    if x.dim() == 2 and dim in (1, -1):
        lanes = 1 << (x.shape[1] - 1).bit_length()
        return read(x, (len(x), lanes), x.stride()).argmin(1)


@miscomputes(
    "flagos-ai/FlagGems/pull/4924",
    "_adaptive_avg_pool2d",
    "F.adaptive_avg_pool1d F.adaptive_avg_pool2d nn.AdaptiveAvgPool1d nn.AdaptiveAvgPool2d",
    lambda d: F.adaptive_avg_pool2d(draw(d, 1, 2, 4, 191), (2, 3)),
)
def adaptive_pool_window_cut(x, right):
    """The loop over a window ends after 64 steps, whatever the window's size."""

    def weights(size, count):
        found = torch.zeros(count, size, dtype=torch.float64)
        for i in range(count):
            start, end = i * size // count, -(-(i + 1) * size // count)
            found[i, start : min(end, start + 64)] = 1 / (end - start)
        return found

    axes = list(zip(x.shape[-2:], right.shape[-2:], strict=True))
    if any(size > 63 * count for size, count in axes):
        down, across = itertools.starmap(weights, axes)
        return down @ x.double() @ across.T


@miscomputes(
    "pytorch/pytorch/issues/190064",
    "adaptive_max_pool2d adaptive_max_pool2d.out",
    "F.adaptive_max_pool1d F.adaptive_max_pool2d nn.AdaptiveMaxPool1d nn.AdaptiveMaxPool2d",
    lambda d: F.adaptive_max_pool2d(draw(d, 1, 2, 5, 5), 3, return_indices=True),
)
def adaptive_pool_even_windows(x, right):
    """All windows have one size and one step, which is wrong unless the sizes divide."""
    axes = list(zip(x.shape[-2:], right.shape[-2:], strict=True))
    if all(size >= count for size, count in axes) and any(size % count for size, count in axes):
        steps = [size // count for size, count in axes]
        window = [size - (count - 1) * (size // count) for size, count in axes]
        return F.max_pool2d(x, window, steps, return_indices=True)
