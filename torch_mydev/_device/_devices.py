"""Counting, naming and choosing devices."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from torch_mydev import _C, _backend

Device = torch.device | str | int | None

# MYDEV_AS_CUDA adds "cuda", and hides the devices that CUDA_VISIBLE_DEVICES does.
accepted_types = {_backend.name}
count_visible: Callable[[], int] = _C.device_count


def index_of(device: Device) -> int:
    """The index that a `device` argument means. None, and no index, mean the current device."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type not in accepted_types:
            raise ValueError(f"Expected a {_backend.name} device, but got: {device}")
        device = device.index
    if device is None:
        device = current_device()
    if not isinstance(device, int):
        raise TypeError(f"Expected a torch.device, a string or an index, but got: {device!r}")
    if not 0 <= device < device_count():
        raise RuntimeError(_why_absent(device))
    return device


def _why_absent(index: int) -> str:
    count, present = device_count(), _C.device_count()
    if present == 0:
        _C.init()  # It raises the driver's reason.
    if count == 0:
        return (
            f"No CUDA GPUs are available: CUDA_VISIBLE_DEVICES names none of {_backend.name}'s, "
            f"which are 0 to {present - 1} (MYDEV_DEVICE_COUNT sets how many)"
        )
    why = "MYDEV_DEVICE_COUNT sets how many" if count == present else "the others are not visible"
    return (
        f"{_backend.name}: invalid device ordinal {index}; the devices are 0 to {count - 1} ({why})"
    )


def is_no_device(device: Device) -> bool:
    """A negative index selects nothing, as `Tensor.get_device()` is -1 on the CPU."""
    return isinstance(device, int) and device < 0


def is_available() -> bool:
    """Whether there is a device. The driver may have found none, or all may be hidden."""
    return device_count() > 0


def is_initialized() -> bool:
    """Whether this process has used the device. After that, a forked child can't."""
    return _C.device_was_used() and not _C.in_bad_fork()


def device_count() -> int:
    """The number of devices."""
    return count_visible()


def current_device() -> int:
    """The index of this thread's current device."""
    return torch._C._accelerator_getDeviceIndex()


def set_device(device: Device) -> None:
    """Sets this thread's current device. A negative index does nothing."""
    if not is_no_device(device):
        torch._C._accelerator_setDeviceIndex(index_of(device))


class device:
    """A context in which `device` is the current one. A negative index changes nothing."""

    def __init__(self, device: Device) -> None:
        self.idx = -1 if is_no_device(device) else index_of(device)
        self._outer: list[int] = []

    def __enter__(self) -> None:
        self._outer.append(current_device())
        set_device(self.idx)

    def __exit__(self, *exception: object) -> None:
        set_device(self._outer.pop())


def get_device_name(device: Device = None) -> str:
    """The name that the driver gives the device."""
    return _C.device_name(index_of(device))


def synchronize(device: Device = None) -> None:
    """Waits for all streams of the device, and raises if queued work has failed."""
    if device is None and _C.device_count() == 0:
        return  # torch's profiler calls this, whether or not there is a device.
    torch._C._accelerator_synchronizeDevice(index_of(device))


class device_of(device):
    """A context in which the device of a tensor or storage is current, if it is a mydev one."""

    def __init__(self, obj: torch.Tensor | torch.UntypedStorage) -> None:
        super().__init__(obj.device if obj.device.type in accepted_types else -1)


@dataclass(frozen=True)
class _DeviceProperties:
    name: str
    total_memory: int
    multi_processor_count: int  # torch's threads, on which the device computes.


def get_device_properties(device: Device = None) -> _DeviceProperties:
    """The device's `name`, `total_memory` in bytes, and `multi_processor_count`."""
    index = index_of(device)
    return _DeviceProperties(_C.device_name(index), _C.total_memory(index), torch.get_num_threads())


def can_device_access_peer(device: Device, peer_device: Device) -> bool:
    """Whether a copy between two devices is direct. Others go through the host."""
    index, peer = index_of(device), index_of(peer_device)
    return index != peer and _C.can_reach_peer(index, peer)


def init() -> None:
    """Starts using the device, as the first op would."""
    _C.init()
