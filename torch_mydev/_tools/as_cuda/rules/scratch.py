"""What CUDA's kernels allocate beside their results. See Note [A card's memory].

Each formula gives bytes, in the order of allocation. Those of a few KiB are left out. The files
that they name are in aten/src/ATen/native/cuda.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from torch_mydev._tools.as_cuda import card, properties
from torch_mydev._tools.as_cuda.dtypes import HALVES
from torch_mydev._tools.as_cuda.rules.intercept import Rule, by_name, intercept, overloads

Formula = Callable[..., Iterable[int]]

# The arguments that these kernels copy unless they are contiguous.
_CONTIGUOUS = {
    "_softmax.default": "self",
    "_log_softmax.default": "self",
    "_log_softmax_backward_data.default": "grad_output output",
    "native_layer_norm.default": "input",
    "native_layer_norm_backward.default": "input grad_out",
    "nll_loss_forward.default": "self",
    "topk.default": "self",
}


def install() -> None:
    formulas: dict[str, Formula] = {
        "_softmax_backward_data.default": _softmax_backward,
        "embedding_dense_backward.default": _embedding_backward,
        "convolution.default": _convolution,
        "convolution_backward.default": _convolution,
        "mse_loss.default": _loss,
        "smooth_l1_loss.default": _loss,
        "huber_loss.default": _loss,
        "sort.stable": _sort,
        "multinomial.default": _multinomial,
        "sum.dim_IntList": _reduction,
        "mean.dim": _reduction,
        "_index_put_impl_.default": _index_put,
    }
    formulas |= {op: functools.partial(_copies, names.split()) for op, names in _CONTIGUOUS.items()}
    for name, formula in formulas.items():
        for op in overloads(name):
            intercept(op, functools.partial(_with_scratch, op, formula))


def use(like: Tensor, sizes: Iterable[int]) -> None:
    """Takes these blocks on the tensor's device, all at once, and gives them back."""
    if card.gpu:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            # A list lets go of its last item first, as a C++ function does.
            [like.new_empty(size, dtype=torch.uint8) for size in sizes if size]


def copy_of(tensor: Tensor) -> int:
    return 0 if tensor.is_contiguous() else tensor.nbytes


def round_up(size: int, unit: int) -> int:
    return size + -size % unit


def _with_scratch(
    op: OpOverload, formula: Formula, proceed: Rule, *args: Any, **kwargs: Any
) -> Any:
    result = proceed(*args, **kwargs)
    if args[0].numel():
        use(args[0], formula(result=result, **by_name(op, args, kwargs)))
    return result


def _copies(names: list[str], **arguments: Any) -> Iterator[int]:
    return (copy_of(arguments[name]) for name in names)


def _softmax_backward(grad_output: Tensor, output: Tensor, **_: Any) -> Iterator[int]:
    """SoftMax.cu multiplies the two before its kernel runs."""
    yield from (grad_output.nbytes, copy_of(output))


def _embedding_backward(
    grad_output: Tensor, indices: Tensor, num_weights: int, scale_grad_by_freq: bool, **_: Any
) -> Iterator[int]:
    """EmbeddingBackwardKernel.cu sorts the indices, and sums each one's rows ten at a time."""
    yield copy_of(grad_output)
    count = indices.numel()
    if count > 3072 or scale_grad_by_freq:
        distinct = min(count, num_weights)
        sums = count // 10 + distinct
        yield from (n * indices.itemsize for n in (count, count, count, distinct, distinct, sums))
        yield sums * grad_output.size(-1) * max(4, grad_output.itemsize)


def _convolution(
    input: Tensor, weight: Tensor, groups: int, result: Tensor, grad_output: Any = None, **_: Any
) -> Iterator[int]:
    """For halves, cuDNN's workspace holds channels-last copies, with the channels in eights."""
    output = result if grad_output is None else grad_output
    if input.stride(1) == 1 or weight.stride(1) < weight.stride(-1):
        return
    yield from (copy_of(input), copy_of(output))
    if input.dtype in HALVES and groups == 1:
        yield sum(x.nbytes // x.size(1) * round_up(x.size(1), 8) for x in (input, weight, output))


def _loss(self: Tensor, reduction: int, **_: Any) -> Iterator[int]:
    """Each element's loss, before they are reduced."""
    yield self.nbytes if reduction else 0


def _sort(self: Tensor, dim: int, **_: Any) -> Iterator[int]:
    """SortStable.cu. A radix sort takes as much again as its keys and values."""
    count, length = self.numel(), self.size(dim) if self.dim() else 1
    if length <= 4096:
        return
    if self.stride(dim) != 1:
        yield from (self.nbytes, self.nbytes, 8 * count)
    if count == length or length >= 1_000_000:
        yield from (8 * length, (self.itemsize + 8) * length)
    elif count // length < 128:
        yield from (8 * count, 8 * count, self.nbytes, self.nbytes + 8 * count)
    else:
        yield from (8 * count, self.nbytes + 8 * count)


def _multinomial(self: Tensor, num_samples: int, replacement: bool, **_: Any) -> Iterable[int]:
    return [self.nbytes] * (3 if replacement and num_samples > 1 else 1)


def _index_put(self: Tensor, indices: Any, values: Tensor, accumulate: bool, **_: Any) -> Any:
    """To accumulate, Indexing.cu makes one index of all, and sorts it."""
    given = [index for index in indices if index is not None]
    if accumulate and not any(index.dtype in (torch.bool, torch.uint8) for index in given):
        count = math.prod(torch.broadcast_shapes(*(index.shape for index in given)))
        yield from (copy_of(self), 8 * count, copy_of(values), *[8 * count] * 3, 16 * count)


def _reduction(self: Tensor, dim: Any, dtype: torch.dtype | None, **_: Any) -> Iterator[int]:
    """Reduce.cuh. Blocks of threads that share a sum across rows each have a buffer."""
    dtype = dtype or (self.dtype if self.is_floating_point() or self.is_complex() else torch.long)
    if dtype != self.dtype and not (self.dtype in HALVES and dtype == torch.float):
        yield self.numel() * dtype.itemsize
    reduced = {d % self.dim() for d in dim} if dim and self.dim() else set(range(self.dim()))
    order = sorted((d for d in range(self.dim()) if self.size(d) > 1), key=self.stride)
    if not order or order[0] in reduced:
        return
    rows = math.prod(self.size(d) for d in reduced)
    outputs = self.numel() // rows
    vector = math.gcd(4, self.size(order[0])) if self.stride(order[0]) == 1 else 1
    threads = 512 // vector
    most_wide, most_high = (
        min(threads, 1 << n.bit_length() - 1) for n in (outputs // vector, rows)
    )
    high = min(most_high, threads // min(most_wide, 32))
    wide = min(most_wide, threads // high)
    each, across = -(-rows // high), -(-outputs // vector // wide)
    assert card.gpu
    wanted = card.gpu.multiprocessors * (
        properties.architecture(card.gpu.capability).threads // (wide * high)
    )
    blocks = max(min(-(-wanted // across), -(-each // 16)), -(-each // 256))
    if each >= 256 and across <= wanted and blocks > 1:
        yield max(4, dtype.itemsize) * outputs * blocks * wide * vector
