"""As examples.py, for sparse and nested tensors."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_mydev.conformance._suites.overloads.examples import Example, aten, each, positive, x


def coo(*shape: int) -> Tensor:
    dense = positive(*shape)
    dense[..., 1::3] = 0
    return dense.to_sparse()


def nested() -> Tensor:
    return torch.nested.nested_tensor([positive(2, 4), positive(3, 4)], requires_grad=True)


def examples() -> Iterator[Example]:
    yield from _sparse()
    yield from _compressed()
    yield from _nested()


def _sparse() -> Iterator[Example]:
    def learnt() -> Tensor:
        return coo().requires_grad_()

    yield from each(
        "_dimI _dimV _nnz _indices _values indices values native_norm to_dense _sparse_sum",
        lambda: (learnt(),),
    )
    yield from each("_indices_copy _values_copy indices_copy values_copy", lambda: (coo(),))
    yield from each("_sparse_broadcast_to_copy", lambda: (coo(), [2, 4, 6]))
    yield from each("_coalesce", lambda: (aten._coalesced(coo(), False),))
    yield from each("_sparse_softmax _sparse_log_softmax", lambda: (learnt(), 1))
    yield from each("_sparse_sum", lambda: (learnt(), [1]))
    yield from each("_sparse_sum", lambda: (learnt(), [1]), dtype=torch.float32)
    yield from each("native_norm", lambda: (coo(), 2, [], False, None))
    yield from each("_sparse_addmm", lambda: (positive(4, 3), coo(), positive(6, 3)))
    yield from each("sspaddmm", lambda: (coo(4, 3), coo(), positive(6, 3)))
    yield from each("smm hspmm", lambda: (coo(), positive(6, 3)))
    yield from each("_sparse_sparse_matmul", lambda: (coo(), coo(6, 3)))
    yield from each("_sparse_broadcast_to", lambda: (coo(), [2, 4, 6]))
    yield from each("sparse_mask", lambda: (x(), coo()))
    yield from each(
        "_sparse_mask_projection copy_sparse_to_sparse_ resize_as_sparse_", lambda: (coo(), coo())
    )
    yield from each("sparse_resize_ sparse_resize_and_clear_", lambda: (coo(), [5, 7], 2, 0))
    yield from each("_spdiags", lambda: (positive(2, 4), torch.tensor([0, 1]), [4, 4]))
    yield from each("_sparse_coo_tensor_with_dims", lambda: (2, 0, [4, 6]), layout=torch.sparse_coo)
    yield from each("_convert_indices_from_coo_to_csr", lambda: (coo().indices()[0], 4))


def _compressed() -> Iterator[Example]:
    def parts(name: str) -> tuple[Any, ...]:
        matrix = getattr(coo().to_dense(), f"to_sparse_{name}")(*([2] if name[0] == "b" else []))
        if name.endswith("r"):
            return matrix.crow_indices(), matrix.col_indices(), matrix.values(), [4, 6]
        return matrix.ccol_indices(), matrix.row_indices(), matrix.values(), [4, 6]

    for name in ("csr", "csc", "bsr", "bsc"):
        makers = f"sparse_{name}_tensor _sparse_{name}_tensor_unsafe"
        options = {"layout": getattr(torch, f"sparse_{name}"), "dtype": torch.float32}
        yield from each(makers, partial(parts, name), **options)
        yield from each(f"_validate_sparse_{name}_tensor_args", partial(parts, name))
    yield from each(
        "_validate_sparse_compressed_tensor_args", lambda: (*parts("csr"), torch.sparse_csr)
    )
    yield from each(
        "_validate_compressed_sparse_indices", lambda: (True, *parts("csr")[:2], 4, 6, 16)
    )
    yield from each(
        "_validate_sparse_coo_tensor_args", lambda: (coo().indices(), positive(16), [4, 6])
    )
    yield from each(
        "_sparse_compressed_tensor_with_dims",
        lambda: (0, 0, [4, 6], [], torch.int64),
        dtype=torch.float32,
        layout=torch.sparse_csr,
    )
    yield from each("_convert_indices_from_csr_to_coo", lambda: parts("csr")[:2])


def _nested() -> Iterator[Example]:
    def mask() -> Tensor:
        return torch.arange(3) < torch.tensor([[2], [3]])

    def square() -> Tensor:
        return torch.nested.nested_tensor([positive(2, 2), positive(3, 3)])

    yield lambda: F.linear(nested(), x(5, 4), x(5))
    yield lambda: nested() @ nested().transpose(1, 2)
    yield lambda: nested().select(0, 1)
    yield lambda: nested().sum(-1, keepdim=True)
    yield from each("to_padded_tensor nested_to_padded_tensor", lambda: (nested(), 0.0))
    yield from each(
        "_nested_tensor_size _nested_tensor_strides _nested_tensor_storage_offsets",
        lambda: (nested(),),
    )
    yield from each("_nested_tensor_from_tensor_list", lambda: ([positive(2, 4), positive(3, 4)],))
    yield from each(
        "_nested_tensor_from_mask _nested_tensor_from_mask_left_aligned",
        lambda: (positive(2, 3, 4), mask()),
    )
    yield from each("_nested_from_padded_and_nested_example", lambda: (positive(2, 3, 4), nested()))
    yield from each("matmul_backward", lambda: (*(square() for _ in range(3)), [True, True]))
    yield from each("_nested_tensor_softmax_with_shape", lambda: (positive(2, 1, 3, 3), nested()))
    offsets = [torch.tensor([0, 2, 5])]
    yield from each("_jagged_to_padded_dense_forward", lambda: (positive(5, 4), offsets, [3]))
    yield from each("_padded_dense_to_jagged_forward", lambda: (positive(2, 3, 4), offsets))
