"""What a trial can yield about a call's results, besides their values."""

import functools
from typing import Any

import torch

from torch_mydev.conformance._judging.moving import LayOut, Mover, is_dense
from torch_mydev.conformance._judging.snapshots import dense_pieces
from torch_mydev.conformance._judging.trees import tensors_in


def gradients(
    results: Any, sources: list[torch.Tensor], move: Mover, lay_out: LayOut | None = None
) -> Any:
    """Of a fixed, weighted sum of the results. `lay_out` gives the weights their strides."""
    differentiable = [tensor for tensor in tensors_in(results) if tensor.requires_grad]
    outputs = [piece for tensor in differentiable for piece in dense_pieces(tensor)]
    sources = [tensor for tensor in sources if tensor.requires_grad]
    if not outputs or not sources:
        return ()
    weights = [_weights(output, number) for number, output in enumerate(outputs)]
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


def _weights(output: torch.Tensor, number: int) -> torch.Tensor:
    count = output.numel() * (1 + output.is_complex())
    parts = _eighths(number % 4, max(count, 1024).bit_length())[:count]
    if output.is_complex():
        parts = torch.complex(*parts.view(2, output.numel()))
    return parts.view(output.shape).to(output.dtype, copy=True)


@functools.lru_cache(maxsize=16)
def _eighths(seed: int, bits: int) -> torch.Tensor:
    """They are exact in half precision, so the wider reference gets the same weights."""
    return torch.randint(-16, 17, (1 << bits,), generator=torch.Generator().manual_seed(seed)) / 8
