"""What a driver says of its devices and their memory."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

from torch_mydev._tools.porting.driver_check import abi
from torch_mydev._tools.porting.driver_check.driver import MIB, Driver, Fault, expect


def devices(d: Driver) -> None:
    for device, info in enumerate(d.infos):
        can = info.capabilities
        is_power_of_two = can.alignment.bit_count() == 1
        for holds, otherwise in (
            (0 < len(info.name) < 128, "the name is empty, or has no end"),
            (info.total_memory >= 2 * MIB, "total_memory is under 2 MiB"),
            (can.largest_buffer >= 2 * MIB, f"largest_buffer is {can.largest_buffer}, under 2 MiB"),
            (is_power_of_two, f"alignment is {can.alignment}, which is no power of two"),
            (can.alignment <= 2 * MIB, f"alignment is {can.alignment}, over 2 MiB"),
            (any(d.has(dtype, device) for dtype in abi.DTYPES), "dtypes holds no dtype"),
            (can.is_cpu in (0, 1), f"is_cpu is {can.is_cpu}, and not 0 or 1"),
        ):
            expect(holds, "device_info", f"{otherwise}, for device {device}")


def older_runtime(d: Driver) -> None:
    """A runtime of version 1.0 has no room for capabilities."""
    info, size = abi.DeviceInfo(), abi.DeviceInfo.capabilities.offset
    ctypes.memset(ctypes.byref(info), 0xA5, ctypes.sizeof(info))
    info.size = size
    d.device_info(0, info)
    is_right = set(bytes(info)[size:]) == {0xA5}
    expect(is_right, "device_info", f"it writes past the `size` that it is given, {size} bytes")


def free_memory(d: Driver) -> None:
    for device, info in enumerate(d.infos):
        free = ctypes.c_uint64(abi.ALL_BITS)
        d.memory_free(device, free)
        found = f"it gives {free.value} bytes for device {device}"
        total = info.total_memory
        expect(free.value <= total, "memory_free", f"{found}, whose total_memory is {total}")
        d.buffer(device=device)
        expect(free.value >= 2 * MIB, "memory_free", f"{found}, where a buffer of 2 MiB fits")
    # Other processes change the figure too, so only one that never moves is surely wrong.
    stream, size, data, seen = d.stream(), d.room(32 * MIB, share=16), d.host(2 * MIB), set()
    for _ in range(8):
        d.memory_free(0, free)
        seen.add(free.value)
        if len(seen) > 1:
            return
        buffer = d.buffer(size)
        for offset in range(0, size, 2 * MIB):
            d.copy_to_device(stream, abi.Ptr(buffer, offset), data, 2 * MIB)
        d.wait(stream)
    raise Fault("memory_free", f"it stays at {free.value} bytes while buffers are made and written")


def out_of_memory(d: Driver) -> None:
    def fail(size: int) -> str:
        status = d.raw("buffer_create", 0, size, abi.Handle())
        is_right = status == abi.OUT_OF_MEMORY
        expect(is_right, "buffer_create", f"{size} bytes give status {status}, not out of memory")
        return d.message()

    message = fail(1 << 60)
    expect(message, "last_error", "it is empty after a failure")
    with ThreadPoolExecutor(1) as other:
        expect(other.submit(d.message).result() != message, "last_error", "threads share it")
    d.filled(d.stream())
