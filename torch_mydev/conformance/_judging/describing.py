"""A sample's arguments in one line."""

from typing import Any

import torch

from torch_mydev.conformance._judging.moving import OnCpu

_LONGEST = 400


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe_call(*args: Any, **kwargs: Any) -> str:
    parts = [*map(_describe, args), *(f"{key}={_describe(v)}" for key, v in kwargs.items())]
    text = ", ".join(parts)
    return f"({text if len(text) <= _LONGEST else text[:_LONGEST] + '...'})"


def _describe(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_describe, value))}]"
    if isinstance(value, OnCpu):
        return f"{_describe(value.tensor)} on the CPU"
    if not isinstance(value, torch.Tensor):
        return str(getattr(value, "__name__", None) or repr(value))
    dtype = dtype_name(value.dtype)
    if value.is_nested and value.layout == torch.strided:
        return f"{dtype}[{value.size(0)}, ...] nested"
    text = f"{dtype}{list(value.shape)}"
    if value.layout != torch.strided:
        return f"{text} {str(value.layout).removeprefix('torch.')}"
    return text if value.is_contiguous() else f"{text} with strides {list(value.stride())}"
