"""What a trial can yield about a call's results, besides their values."""

from typing import Any

import torch

from torch_mydev._kernels.schemas import tensors_in
from torch_mydev.conformance._judging.moving import LayOut, Mover, is_dense
from torch_mydev.conformance._judging.snapshots import dense_pieces


def gradients(
    results: Any, sources: list[torch.Tensor], move: Mover, lay_out: LayOut | None = None
) -> Any:
    """Of a fixed, weighted sum of the results. `lay_out` gives the weights their strides."""
    differentiable = [tensor for tensor in tensors_in(results) if tensor.requires_grad]
    outputs = [piece for tensor in differentiable for piece in dense_pieces(tensor)]
    sources = [tensor for tensor in sources if tensor.requires_grad]
    if not outputs or not sources:
        return ()
    generator = torch.Generator().manual_seed(0)
    weights = [_weights(output, generator) for output in outputs]
    weights = move(list(map(lay_out, weights)) if lay_out else weights)
    return torch.autograd.grad(outputs, sources, weights, allow_unused=True)


def aliasing(results: Any, inputs: list[torch.Tensor]) -> list[str]:
    """Says of each result which inputs it shares memory with."""
    is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]

    def has_memory(tensor: torch.Tensor) -> bool:
        return is_dense(tensor) and tensor.numel() != 0

    shared = [
        [i for i, t in enumerate(inputs) if has_memory(t) and is_alias(t, result)]
        for result in filter(has_memory, tensors_in(results))
    ]
    return [f"a view of input {indices[0]}" if indices else "new memory" for indices in shared]


def _weights(output: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    # Eighths are exact in half precision, so the wider reference gets the same weights.
    parts = torch.randint(-16, 17, (2, *output.shape), generator=generator) / 8
    return (torch.complex(*parts) if output.is_complex() else parts[0].clone()).to(output.dtype)
