"""What the card says of itself."""

import dataclasses
import uuid
from typing import NamedTuple

from torch_mydev import _device
from torch_mydev._device._devices import Device, index_of
from torch_mydev._tools.as_cuda import card, visible

# With no card: the oldest with bfloat16 and TF32, which is what programs mostly ask it for.
_COMMON_CAPABILITY = 8, 0


class _Architecture(NamedTuple):
    threads: int  # Per multiprocessor.
    shared_kib: int  # Per multiprocessor.
    block_shared_kib: int  # The most that a block can opt in to.
    l2_mib: int
    clock_mhz: int
    memory_clock_mhz: int
    bus_bits: int


# The first three figures are the capability's, from the table of technical specifications in the
# CUDA C++ Programming Guide. The others are those of the card that is named.
_ARCHITECTURES = {
    (7, 0): _Architecture(2048, 96, 96, 6, 1530, 877, 4096),  # V100
    (7, 5): _Architecture(1024, 64, 64, 4, 1590, 5001, 256),  # T4
    (8, 0): _Architecture(2048, 164, 163, 40, 1410, 1593, 5120),  # A100
    (8, 6): _Architecture(1536, 100, 99, 6, 1695, 9751, 384),  # RTX 3090
    (8, 9): _Architecture(1536, 100, 99, 72, 2520, 10501, 384),  # RTX 4090
    (9, 0): _Architecture(2048, 228, 227, 50, 1980, 2619, 5120),  # H100
    (10, 0): _Architecture(2048, 228, 227, 126, 1965, 3996, 7680),  # B200
    (12, 0): _Architecture(1536, 100, 99, 96, 2407, 14001, 512),  # RTX 5090
}


@dataclasses.dataclass(frozen=True, repr=False)
class _CudaDeviceProperties:
    """The fields of torch/csrc/cuda/Module.cpp. Sizes are in bytes, and rates in kHz."""

    name: str
    gcnArchName: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int
    uuid: uuid.UUID
    pci_bus_id: int
    max_threads_per_multi_processor: int
    shared_memory_per_multiprocessor: int
    shared_memory_per_block_optin: int
    L2_cache_size: int
    clock_rate: int
    memory_clock_rate: int
    memory_bus_width: int
    pci_device_id: int = 0
    pci_domain_id: int = 0
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    warp_size: int = 32
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 64 << 10
    shared_memory_per_block: int = 48 << 10

    def __repr__(self) -> str:
        return (
            f"_CudaDeviceProperties(name={self.name!r}, major={self.major}, minor={self.minor}, "
            f"total_memory={self.total_memory >> 20}MB, "
            f"multi_processor_count={self.multi_processor_count}, uuid={self.uuid}, "
            f"L2_cache_size={self.L2_cache_size >> 20}MB)"
        )


def capability() -> tuple[int, int]:
    return card.gpu.capability if card.gpu else _COMMON_CAPABILITY


def get_device_capability(device: Device = None) -> tuple[int, int]:
    index_of(device)
    return capability()


def get_device_name(device: Device = None) -> str:
    drivers = _device.get_device_name(device)
    return card.gpu.name if card.gpu else drivers


def architecture(of: tuple[int, int]) -> _Architecture:
    return _ARCHITECTURES[max((known for known in _ARCHITECTURES if known <= of), default=(7, 0))]


def get_device_properties(device: Device = None) -> _CudaDeviceProperties:
    ours, name = _device.get_device_properties(device), get_device_name(device)
    physical_index = visible.devices()[index_of(device)]
    chip = architecture(capability())
    return _CudaDeviceProperties(
        name,
        name,
        *capability(),
        total_memory=ours.total_memory,
        multi_processor_count=card.gpu.multiprocessors if card.gpu else ours.multi_processor_count,
        uuid=visible.uuid_of(physical_index),
        pci_bus_id=physical_index + 1,
        max_threads_per_multi_processor=chip.threads,
        shared_memory_per_multiprocessor=chip.shared_kib << 10,
        shared_memory_per_block_optin=chip.block_shared_kib << 10,
        L2_cache_size=chip.l2_mib << 20,
        clock_rate=chip.clock_mhz * 1000,
        memory_clock_rate=chip.memory_clock_mhz * 1000,
        memory_bus_width=chip.bus_bits,
    )


# These two follow torch/cuda/__init__.py.
def is_bf16_supported(including_emulation: bool = True) -> bool:
    return _device.is_available() and (capability() >= (8, 0) or including_emulation)


def is_tf32_supported() -> bool:
    return _device.is_available() and capability() >= (8, 0)
