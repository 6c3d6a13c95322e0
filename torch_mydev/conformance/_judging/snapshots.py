"""What a call produced, brought to the CPU in a form that can be compared."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from torch_mydev.conformance._judging.moving import compressed_indices
from torch_mydev.conformance._judging.trees import leaves


@dataclass(frozen=True)
class Snapshot:
    traits: dict[str, Any]  # What must be equal: the type, dtype, layout, shape, or a plain value.
    device: torch.device | None = None
    values: torch.Tensor | None = None  # Dense, whatever the layout.

    @property
    def shape(self) -> object:
        return self.traits.get("shape")


@dataclass(frozen=True)
class Anywhere:
    """Marks a value that may be on any device."""

    value: Any


def take(tree: Any) -> list[Snapshot]:
    snapshots = []
    for leaf in leaves(tree):
        if isinstance(leaf, PackedSequence):
            snapshots += take([leaf.data, Anywhere(leaf.batch_sizes), leaf.sorted_indices])
        elif isinstance(leaf, Anywhere):
            snapshots += [Snapshot(inner.traits, None, inner.values) for inner in take(leaf.value)]
        elif isinstance(leaf, torch.Tensor):
            snapshots.append(_of_tensor(leaf.detach()))
        elif isinstance(leaf, float | complex):
            dtype = torch.float64 if isinstance(leaf, float) else torch.complex128
            values = torch.tensor(leaf, dtype=dtype)
            snapshots.append(Snapshot({"type": type(leaf).__name__}, None, values))
        else:
            snapshots.append(Snapshot({"type": type(leaf).__name__, "value": leaf}))
    return snapshots


def dense_pieces(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Dense tensors that hold the values, and pass gradients back."""
    if tensor.is_nested:
        return tensor.unbind()
    return (tensor if tensor.layout == torch.strided else tensor.to_dense(),)


def _of_tensor(tensor: torch.Tensor) -> Snapshot:
    if tensor.is_nested and tensor.layout == torch.strided:  # Only a contiguous one moves whole.
        pieces = tuple(piece.cpu() for piece in tensor.unbind())
    else:
        pieces = dense_pieces(tensor.cpu())
    if tensor.is_nested:
        shape: object = [tuple(piece.shape) for piece in pieces]
        values = torch.cat([piece.reshape(-1) for piece in pieces] or [torch.empty(0)])
    else:
        shape, values = tuple(tensor.shape), pieces[0]
    traits = {"type": "Tensor", "layout": tensor.layout, "dtype": tensor.dtype, "shape": shape}
    if not tensor.is_nested and tensor.layout != torch.strided and _is_well_formed(tensor.cpu()):
        traits["structure"] = "well formed"  # Some of the CPU's own results are not.
    return Snapshot(traits, tensor.device, values)


def _is_well_formed(sparse: torch.Tensor) -> bool:
    """Whether its indices are in range, and as sorted as it claims."""
    try:
        if sparse.is_sparse:
            torch._validate_sparse_coo_tensor_args(
                sparse._indices(), sparse._values(), sparse.shape, sparse.is_coalesced()
            )
        else:
            torch._validate_sparse_compressed_tensor_args(
                *compressed_indices(sparse), sparse.values(), sparse.shape, sparse.layout
            )
    except RuntimeError:
        return False
    return True
