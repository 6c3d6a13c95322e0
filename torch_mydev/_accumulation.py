"""Makes torch's chunked `linear_cross_entropy` sum half precision in float32 on the device.

It does so on CUDA and the CPU. On a device that it does not know, it sums in the input's dtype.
"""

import functools
from typing import Any

import torch
from torch.nn.modules.linear_cross_entropy_options import LinearCrossEntropyOptions


def register(device_type: str) -> None:
    stock = LinearCrossEntropyOptions._adjust

    @functools.wraps(stock)
    def adjust(*args: Any, **kwargs: Any) -> Any:
        return stock(*map(as_cpu, args), **{name: as_cpu(value) for name, value in kwargs.items()})

    def as_cpu(value: Any) -> Any:
        is_ours = isinstance(value, torch.device) and value.type == device_type
        return torch.device("cpu") if is_ours else value

    LinearCrossEntropyOptions._adjust = adjust  # type: ignore[method-assign]
