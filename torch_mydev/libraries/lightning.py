"""Importing this module makes `lightning.Trainer(accelerator="mydev")` work."""

import inspect
import os
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import Accelerator, AcceleratorRegistry
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from lightning.pytorch.utilities import seed
from lightning.pytorch.utilities.seed import _collect_rng_states, _set_rng_states

from torch_mydev import _backend
from torch_mydev._compat.libraries.patching import wrap

__all__: list[str] = []

_SETTINGS = f"_{_backend.name}_settings"


class _Accelerator(Accelerator):
    def setup(self, trainer: Trainer) -> None:
        if not isinstance(trainer.strategy, SingleDeviceStrategy):
            raise NotImplementedError(
                f"{_backend.name}: Lightning's {type(trainer.strategy).__name__} is not "
                "supported; leave out `strategy` and `num_nodes` to train on one device"
            )

    def setup_device(self, device: torch.device) -> None:
        if device.type == _backend.name:
            torch.get_device_module(_backend.name).set_device(device)

    def teardown(self) -> None:
        torch.accelerator.empty_cache()

    def get_device_stats(self, device: torch.device | str | int) -> dict[str, Any]:
        return dict(torch.accelerator.memory_stats(device))

    @staticmethod
    def parse_devices(devices: int | str | list[int] | tuple[int, ...]) -> list[int]:
        """Reads `devices` as for CUDA: a count, -1 for all, or indices like `[1]` and `"1,"`."""
        count = torch.accelerator.device_count()
        if isinstance(devices, str):
            is_list = "," in devices
            devices = [int(i) for i in devices.split(",") if i.strip()] if is_list else int(devices)
        if isinstance(devices, int):
            indices = list(range(count if devices == -1 else devices))
        else:
            indices = list(devices)
        if len(indices) != 1:
            raise ValueError(
                f"{_backend.name}: Lightning trains on one device, but got devices={devices}; "
                "pass 1, or one index like [0]"
            )
        if indices[0] not in range(count):
            raise ValueError(
                f"{_backend.name}: got devices={devices}, but the devices are 0 to {count - 1}"
            )
        return indices

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device(_backend.name, index) for index in devices]

    @staticmethod
    def auto_device_count() -> int:
        # On a GPU, `devices="auto"` would join them.
        if (ranks := int(os.environ.get("WORLD_SIZE", 1))) > 1:
            raise NotImplementedError(
                f"{_backend.name}: Lightning trains on one device, so each of the launcher's "
                f"{ranks} ranks would train alone; if that is meant, pass `devices` one index "
                "like [0]"
            )
        return 1

    @staticmethod
    def is_available() -> bool:
        return hasattr(torch, _backend.name)  # Activation adds it.

    @staticmethod
    def name() -> str:
        return _backend.name


@wrap(_AcceleratorConnector, "_lazy_init_strategy")
def _use_the_device(stock: Any, self: Any) -> None:
    """An accelerator that Lightning does not know gets the CPU's strategy, and CUDA's autocast."""
    stock(self)
    strategy = self.strategy
    if isinstance(self.accelerator, _Accelerator) and isinstance(strategy, SingleDeviceStrategy):
        if strategy.root_device.type != _backend.name:
            strategy._root_device = self._parallel_devices[0]
        if isinstance(precision := strategy.precision_plugin, MixedPrecision):
            precision.device = _backend.name
            if isinstance(precision.scaler, torch.amp.GradScaler):
                _move(precision.scaler)


@wrap(torch.amp.GradScaler, "__init__")
def _keep_settings(stock: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    """Where there is no GPU, a scaler for CUDA turns itself off and drops its settings."""
    stock(self, *args, **kwargs)
    call = inspect.signature(stock).bind(self, *args, **kwargs)
    setattr(self, _SETTINGS, dict(list(call.arguments.items())[1:]))


def _move(scaler: torch.amp.GradScaler) -> None:
    if scaler._device == "cuda" and not scaler.is_enabled():
        if not hasattr(scaler, _SETTINGS):
            raise ValueError(
                f"{_backend.name}: torch has turned off this GradScaler for CUDA, and dropped its "
                "settings; "
                f'make it with GradScaler("{_backend.name}", ...)'
            )
        torch.amp.GradScaler.__init__(
            scaler, **getattr(scaler, _SETTINGS) | {"device": _backend.name}
        )
    scaler._device = _backend.name


# isolate_rng(), around the sanity check and the search for a learning rate, calls these two.
def _collect_with_the_devices(include_cuda: bool = True) -> Any:
    states = _collect_rng_states(include_cuda)
    if _Accelerator.is_available() and not torch.get_device_module(_backend.name)._is_in_bad_fork():
        states[_backend.name] = torch.get_device_module(_backend.name).get_rng_state_all()
    return states


def _restore_with_the_devices(states: dict[str, Any]) -> None:
    _set_rng_states(states)
    if _backend.name in states:
        torch.get_device_module(_backend.name).set_rng_state_all(states[_backend.name])


vars(seed).update(
    _collect_rng_states=_collect_with_the_devices, _set_rng_states=_restore_with_the_devices
)
AcceleratorRegistry.register(_backend.name, _Accelerator, description="One mydev device")
