"""A buffer whose offsets need more than 31 or 32 bits, at the cost of the pages that are used."""

from torch_mydev._tools.porting.driver_check import abi, process_memory
from torch_mydev._tools.porting.driver_check.driver import MIB, Absent, Driver, expect

GIB = 1 << 30
TAIL = 64 * MIB


def huge_buffer(d: Driver, stream: int) -> tuple[int, int]:
    """Returns a buffer, and the power of two that it is TAIL longer than."""
    if _commits_host_memory(d, stream):
        raise Absent("a buffer takes all its size from the host's memory at once")
    for boundary in (4 * GIB, 2 * GIB):
        size, buffer = boundary + TAIL, abi.Handle()
        if d.room(size, share=1) == size:
            status = d.raw("buffer_create", 0, size, buffer)
            if status == abi.OK:
                return int(buffer.value or 0), boundary
            is_right = status == abi.OUT_OF_MEMORY
            expect(is_right, "buffer_create", f"{size} bytes give status {status}: {d.message()}")
    raise Absent("the device has no room for a buffer of over 2 GiB")


def _commits_host_memory(d: Driver, stream: int) -> bool:
    size, before = d.room(64 * MIB), process_memory.resident_bytes()
    buffer = d.buffer(size)
    d.write(stream, buffer, b"used")  # Some drivers allocate at the first use.
    d.read(stream, buffer, 4)
    growth = process_memory.resident_bytes() - before
    d.buffer_destroy(buffer)
    return size == 64 * MIB and growth > size * 3 // 4
