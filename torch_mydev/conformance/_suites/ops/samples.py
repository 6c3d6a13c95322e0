"""The samples of torch's op database in each layout, on the CPU."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import SkipTest

import torch
from torch.testing._internal.common_utils import set_rng_seed
from torch.testing._internal.opinfo.core import OpInfo, SampleInput
from torch.testing._internal.opinfo.definitions.nested import njt_op_db

from torch_mydev.conformance._judging.describing import describe_call
from torch_mydev.conformance._judging.moving import compressed_indices, is_dense
from torch_mydev.conformance._judging.trees import tensors_in, with_tensors

# Takes the dtype, and whether the inputs require gradients.
Samples = Callable[[torch.dtype, bool], Iterator[SampleInput]]
Arguments = tuple[Any, tuple[Any, ...], dict[str, Any]]

_SPARSE_LAYOUTS = ("sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc")
# Composite ops, which take sparse tensors with no sparse kernel to show for it.
_ALSO_SPARSE = {"matmul", "t", "transpose", "to", "select", "stack"}
_JAGGED = {op.full_name: op for op in njt_op_db if op.supports_njt}


def layouts_of(op: OpInfo) -> dict[str, Samples]:
    """By the suffix of the entry's name. The CPU may turn out to refuse some of them."""
    layouts: dict[str, Samples] = {"": functools.partial(all_own, op)}
    for name in _SPARSE_LAYOUTS:
        layout = getattr(torch, name)
        key = "SparseCPU" if layout == torch.sparse_coo else "SparseCsrCPU"
        if op.supports_sparse_layout(layout) or op.name in _ALSO_SPARSE or _has_kernel(op, key):
            layouts[f"@{name}"] = functools.partial(_sparse, op, layout)
    if jagged := _JAGGED.get(op.full_name):
        layouts["@jagged"] = functools.partial(own, jagged)
        if _has_kernel(op, "NestedTensorCPU"):
            layouts["@nested"] = functools.partial(_strided_nested, jagged)
    return layouts


def transformed(sample: SampleInput, change: Callable[[torch.Tensor], Any]) -> SampleInput:
    """The sample with change(tensor) for each tensor. One that is passed twice stays one."""
    return like(sample, with_tensors(functools.cache(change), arguments(sample)))


def like(sample: SampleInput, tree: Arguments) -> SampleInput:
    return SampleInput(
        tree[0],
        args=tree[1],
        kwargs=tree[2],
        output_process_fn_grad=sample.output_process_fn_grad,
        broadcasts_input=sample.broadcasts_input,
    )


def arguments(sample: SampleInput) -> Arguments:
    return sample.input, sample.args, sample.kwargs


def describe(sample: SampleInput) -> str:
    return describe_call(sample.input, *sample.args, **sample.kwargs)


@functools.cache
def _names_with_kernel(key: str) -> set[str]:
    return {
        name.removeprefix("aten::").partition(".")[0]
        for name in torch._C._dispatch_get_all_op_names()
        if torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
    }


def _has_kernel(op: OpInfo, key: str) -> bool:
    return op.name.removeprefix("nn.functional.") in _names_with_kernel(key)


def own(op: OpInfo, dtype: torch.dtype, requires_grad: bool) -> Iterator[SampleInput]:
    set_rng_seed(0)
    # op.sample_inputs() searches the stack for a test, which takes longer than most cases do.
    yield from op.sample_inputs_func(op, "cpu", dtype, requires_grad)


def all_own(op: OpInfo, dtype: torch.dtype, requires_grad: bool) -> Iterator[SampleInput]:
    """With those that the database keeps from gradcheck, such as embeddings with padding."""

    def trained(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().requires_grad_(tensor.dtype == dtype)

    seen = set()
    for sample in own(op, dtype, requires_grad):
        seen.add(_outline(sample))
        yield sample
    for sample in own(op, dtype, False) if requires_grad and dtype == torch.float32 else ():
        # For a bag, the CPU scales each row's gradient by the count of another.
        is_wrong = "embedding_bag" in op.name and sample.kwargs.get("scale_grad_by_freq")
        if _outline(sample) not in seen:
            yield sample if is_wrong else transformed(sample, trained)


def _outline(sample: SampleInput) -> str:
    """Without the numbers, which may be drawn at random."""
    shapes = [tensor.shape for tensor in tensors_in(arguments(sample))]
    return repr((shapes, len(sample.args), list(sample.kwargs)))


def _strided_nested(op: OpInfo, dtype: torch.dtype, requires_grad: bool) -> Iterator[SampleInput]:
    def convert(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_nested:
            return tensor
        pieces = list(tensor.detach().unbind())
        return torch.nested.nested_tensor(pieces, requires_grad=tensor.requires_grad)

    for sample in own(op, dtype, requires_grad):
        yield transformed(sample, convert)


def _sparse(
    op: OpInfo, layout: torch.layout, dtype: torch.dtype, requires_grad: bool
) -> Iterator[SampleInput]:
    maker = getattr(op, f"sample_inputs_{str(layout).removeprefix('torch.')}_func")
    if maker.__name__ != "_sample_inputs_unspecified":
        set_rng_seed(0)
        with contextlib.suppress(SkipTest):  # It has none after all, as for zeros_like in COO.
            yield from op.sample_inputs_sparse(layout, "cpu", dtype, requires_grad=requires_grad)
            return

    least_dims = 1 if layout == torch.sparse_coo else 2
    for sample in own(op, dtype, requires_grad):
        fit = [
            tensor
            for tensor in tensors_in(arguments(sample))
            if is_dense(tensor) and tensor.dtype == dtype and tensor.dim() >= least_dims
        ]
        # Ops differ in what may be sparse: mm's first operand, addmm's second, or all of add's.
        for chosen in [fit[:1], fit[1:2], fit][: 3 if len(fit) > 1 else len(fit)]:
            yield transformed(sample, functools.partial(_sparse_if_among, chosen, layout))


def _sparse_if_among(
    chosen: list[torch.Tensor], layout: torch.layout, tensor: torch.Tensor
) -> torch.Tensor:
    if not any(tensor is other for other in chosen):
        return tensor
    dense = tensor.detach().clone()
    dense[..., 1::3] = 0  # The matrices of a batch must all store as many elements.
    if layout == torch.sparse_coo:
        sparse = dense.to_sparse()
        if dense.numel() % 2:  # Uncoalesced: each index comes again, with a zero, in reverse order.
            indices = torch.cat([sparse.indices(), sparse.indices().flip(1)], 1)
            values = torch.cat([sparse.values(), torch.zeros_like(sparse.values())])
            sparse = torch.sparse_coo_tensor(indices, values, dense.shape)
        return sparse.requires_grad_(tensor.requires_grad)

    # Which elements are stored comes from the shape alone, so zeros among the values do no harm.
    pattern = torch.ones(dense.shape, dtype=torch.float64)
    pattern[..., 1::3] = 0
    places = torch.arange(1, dense.numel() + 1).view(dense.shape) * pattern
    blocks = None
    if layout in (torch.sparse_bsr, torch.sparse_bsc):
        blocks = [2 if size % 2 == 0 else 1 for size in dense.shape[-2:]]
    try:
        stored = places.to_sparse(layout=layout, blocksize=blocks)
    except RuntimeError:  # torch has no compressed tensor with an empty batch.
        return tensor
    values = torch.cat([dense.new_zeros(1), dense.flatten()])[stored.values().long()]
    compressed, plain = compressed_indices(stored)
    return torch.sparse_compressed_tensor(
        compressed, plain, values, dense.shape, layout=layout, requires_grad=tensor.requires_grad
    )
