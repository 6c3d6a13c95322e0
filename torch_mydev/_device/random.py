"""Each device's default generator."""

import torch

from torch_mydev import _C
from torch_mydev._device._devices import Device, device_count, index_of


def _generator(device: Device) -> torch.Generator:
    return _C.default_generator(index_of(device))


def get_rng_state(device: Device = "mydev") -> torch.Tensor:
    """The generator's state: 16 bytes, the seed and then the offset."""
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = "mydev") -> None:
    """Restores a state from `get_rng_state`."""
    _generator(device).set_state(new_state)


def manual_seed(seed: int) -> None:
    """Seeds the current device's generator."""
    _generator(None).manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    """Seeds every device's generator. `torch.manual_seed` calls this."""
    for index in range(device_count()):
        _generator(index).manual_seed(int(seed))


def initial_seed() -> int:
    """The seed of the current device's generator."""
    return _generator(None).initial_seed()
