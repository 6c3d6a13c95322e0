"""The mydev device. torch offers this module as `torch.mydev`; it follows `torch.cuda`."""

import torch as _torch

from torch_mydev import _C
from torch_mydev._device._devices import (
    current_device,
    device,
    device_count,
    get_device_name,
    is_available,
    is_initialized,
    set_device,
    synchronize,
)
from torch_mydev._device.random import (
    get_rng_state,
    initial_seed,
    manual_seed,
    manual_seed_all,
    set_rng_state,
)

__all__ = [
    "current_device",
    "device",
    "device_count",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_rng_state",
    "initial_seed",
    "is_available",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "set_device",
    "set_rng_state",
    "synchronize",
]

# torch looks these two up. Without the first, checkpoint() would not replay random numbers.
_initialized = True
_is_in_bad_fork = _C.in_bad_fork


def get_amp_supported_dtype() -> list[_torch.dtype]:
    """The dtypes that `torch.autocast("mydev")` takes."""
    return [_torch.float16, _torch.bfloat16]
