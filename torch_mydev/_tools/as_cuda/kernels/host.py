"""What the kernels share."""

from collections.abc import Callable
from typing import Any

import torch

from torch_mydev._tools.as_cuda import card
from torch_mydev._tools.as_cuda.rules.intercept import intercept, overloads, refusal


def implement(name: str, kernel: Callable[..., Any]) -> None:
    """Gives the device a kernel for that aten op, if this torch has it."""
    for op in overloads(name):
        intercept(op, lambda proceed, *args, **kwargs: kernel(*args, **kwargs))


def with_out(kernel: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def call(*args: Any, out: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        result = kernel(*args, **kwargs)
        require(out.dtype == result.dtype, "out_dtype must be the same as the dtype of out")
        if out.shape != result.shape:
            out.resize_(result.shape)
        return out.copy_(result)

    return call


def require(condition: object, message: str, kind: type[Exception] = RuntimeError) -> None:
    if not condition:
        raise refusal(kind, message)


def is_at_least(capability: tuple[int, int]) -> bool:
    """With no card it is, since some GPU is."""
    return card.gpu is None or card.gpu.capability >= capability
