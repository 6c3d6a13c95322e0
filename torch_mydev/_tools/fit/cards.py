"""What a card leaves free, and which of the known ones a program fits."""

from typing import Any

import torch

from torch_mydev import _C, _backend, _device
from torch_mydev._backend.gpus import KNOWN, MIB, Gpu
from torch_mydev._tools.as_cuda import properties
from torch_mydev._tools.as_cuda.rules.intercept import Rule, intercept
from torch_mydev._tools.fit import roles

# In MiB for each multiprocessor, by the threads that one holds. docs/fit.md has the source.
_CONTEXT = {1024: 3.0, 1536: 3.8, 2048: 4.8}
_AMPERE = (8, 0)
_needs_ampere = False


def context_of(gpu: Gpu) -> int:
    threads = properties.architecture(gpu.capability).threads
    return round(gpu.multiprocessors * _CONTEXT[threads]) * MIB


def install(device_type: str) -> None:
    for backend in ("flash", "cudnn"):
        intercept(
            getattr(torch.ops.aten, f"_scaled_dot_product_{backend}_attention").default, _note
        )
    roles.on_forward.append(_note_autocast)


def _note(proceed: Rule, *args: Any, **kwargs: Any) -> Any:
    global _needs_ampere
    _needs_ampere = True
    return proceed(*args, **kwargs)


def _note_autocast() -> None:
    global _needs_ampere
    if torch.is_autocast_enabled(_backend.name):
        _needs_ampere |= torch.get_autocast_dtype(_backend.name) == torch.bfloat16


def smallest_for(device: int, allocated: int, reserved: int, has_overdrawn: bool) -> str | None:
    """An older card has no bfloat16 and no flash attention, so its memory would be another."""
    is_new = properties.capability() >= _AMPERE
    needs_ampere = is_new and (_needs_ampere or torch.bfloat16 in roles.parameter_dtypes)
    share = _device.get_per_process_memory_fraction(device)
    for name, gpu in sorted(KNOWN.items(), key=lambda item: item[1].memory):
        if gpu.kind != "cuda" or (needs_ampere and gpu.capability < _AMPERE):
            continue
        free = min(gpu.memory - context_of(gpu), int(gpu.memory * share))
        # In between, it depends on what the cache can give back when it has to.
        if free >= allocated and (
            (free >= reserved and not has_overdrawn) or _C.would_fit(device, free)
        ):
            return name
    return None
