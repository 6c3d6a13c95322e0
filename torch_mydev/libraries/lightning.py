"""Importing this module makes `lightning.Trainer(accelerator="mydev")` work."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import Accelerator, AcceleratorRegistry
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy

from torch_mydev._activation import NAME

__all__: list[str] = []


class _Accelerator(Accelerator):
    """Lightning gives an accelerator that it does not know a strategy for the CPU, and autocast for
    CUDA. `setup` corrects both, in the one Trainer that asked for the device."""

    def setup(self, trainer: Trainer) -> None:
        strategy = trainer.strategy
        if not isinstance(strategy, SingleDeviceStrategy):
            raise NotImplementedError(
                f"mydev: Lightning's {type(strategy).__name__} is not supported; leave out "
                "`strategy` and `num_nodes` to train on one device"
            )
        if strategy.root_device.type != NAME:
            strategy._root_device = trainer._accelerator_connector._parallel_devices[0]  # type: ignore[assignment]
            self.setup_device(strategy.root_device)

        precision = strategy.precision_plugin
        if isinstance(precision, MixedPrecision) and precision.device != NAME:
            precision.device = NAME
            if precision.scaler is not None:
                precision.scaler = torch.amp.GradScaler(NAME)

    def setup_device(self, device: torch.device) -> None:
        if device.type == NAME:
            torch.get_device_module(NAME).set_device(device)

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
                f"mydev: Lightning trains on one device, but got devices={devices}; "
                "pass 1, or one index like [0]"
            )
        if indices[0] not in range(count):
            raise ValueError(f"mydev: got devices={devices}, but the devices are 0 to {count - 1}")
        return indices

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device(NAME, index) for index in devices]

    @staticmethod
    def auto_device_count() -> int:
        return 1

    @staticmethod
    def is_available() -> bool:
        return hasattr(torch, NAME)  # Activation adds it.

    @staticmethod
    def name() -> str:
        return NAME


AcceleratorRegistry.register(NAME, _Accelerator, description="One mydev device")
