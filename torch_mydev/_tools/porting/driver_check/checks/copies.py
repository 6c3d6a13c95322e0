"""Copies and fills, of every alignment, and the host's views of a buffer."""

import ctypes
import time

from torch_mydev._tools.porting.driver_check.abi import Ptr
from torch_mydev._tools.porting.driver_check.driver import MIB, Driver, Fault, expect, noise

# (offset, size). Drivers tend to go wrong where either is no multiple of a word or a page.
_RANGES = [(0, 1), (1, 1), (3, 5), (64, 63), (4095, 4098), (7, MIB + 1), (2 * MIB - 3, 3)]


def _patched(old: bytes, offset: int, new: bytes) -> bytes:
    return old[:offset] + new + old[offset + len(new) :]


def round_trip(d: Driver) -> None:
    for device in range(d.count):
        stream, buffer, data = d.stream(device), d.buffer(device=device), noise(2 * MIB)
        d.keep_busy(stream, device)
        d.write(stream, buffer, data)
        target = d.start_read(stream, buffer, len(data))
        d.wait(stream)
        if bytes(target) != data:
            time.sleep(1)
            if bytes(target) == data:
                raise Fault("stream_synchronize", "it returns before the work is done")
            raise Fault("copy_to_device or copy_to_host", "bytes do not come back as they went")
        d.stream_destroy(stream)
        d.buffer_destroy(buffer)


def separate_buffers(d: Driver) -> None:
    stream = d.stream()
    made = [d.filled(stream, seed=seed) for seed in range(4)]
    for buffer, contents in made:
        expect(d.read(stream, buffer, 2 * MIB) == contents, "buffer_create", "two buffers overlap")


def unaligned_uploads(d: Driver) -> None:
    stream = d.stream()
    buffer, contents = d.filled(stream)
    for offset, size in _RANGES:
        d.write(stream, buffer, noise(size, size), offset, shift=offset % 8)
        contents = _patched(contents, offset, noise(size, size))
        is_right = d.read(stream, buffer, 2 * MIB) == contents
        expect(is_right, "copy_to_device", f"it is wrong for {size} bytes at offset {offset}")


def unaligned_downloads(d: Driver) -> None:
    stream = d.stream()
    buffer, contents = d.filled(stream)
    for offset, size in _RANGES:
        around = d.host(size + 128, shift=offset % 8)
        d.copy_to_host(stream, ctypes.addressof(around) + 64, Ptr(buffer, offset), size)
        d.wait(stream)
        is_right = bytes(around) == bytes(64) + contents[offset : offset + size] + bytes(64)
        expect(is_right, "copy_to_host", f"it is wrong for {size} bytes at offset {offset}")


def copies_on_device(d: Driver) -> None:
    stream, last = d.stream(), max(i for i in range(d.count) if d.reaches(0, i))
    source, data = d.filled(stream)
    for device in sorted({0, last}):
        own = d.stream(device)
        target, contents = d.filled(own, device, seed=1)
        for offset, size in _RANGES:
            start = min(5, offset)
            d.copy_on_device(stream, Ptr(target, offset), Ptr(source, start), size)
            d.wait(stream)
            contents = _patched(contents, offset, data[start : start + size])
            where = f"{size} bytes to offset {offset} of device {device}"
            expect(
                d.read(own, target, 2 * MIB) == contents,
                "copy_on_device",
                f"it is wrong for {where}",
            )
    d.copy_on_device(stream, Ptr(source, 101), Ptr(source, 1), 100)
    is_right = d.read(stream, source, 2 * MIB) == _patched(data, 101, data[1:101])
    expect(is_right, "copy_on_device", "it is wrong within one buffer")


def fills(d: Driver) -> None:
    stream = d.stream()
    buffer, contents = d.filled(stream)
    for size in (1, 2, 4, 8, 16):
        for start, count in ((0, 1), (3, 5), (65, 30_001)):
            pattern = d.host(noise(size, count))
            contents = _patched(contents, start * size, bytes(pattern) * count)
            d.keep_busy(stream, milliseconds=3)
            d.fill(stream, Ptr(buffer, start * size), pattern, size, count)
            ctypes.memset(pattern, 0, size)  # It was only borrowed.
            where = f"{count} times {size} bytes at offset {start * size}"
            expect(d.read(stream, buffer, 2 * MIB) == contents, "fill", f"it is wrong for {where}")


def mapping(d: Driver) -> None:
    stream = d.stream()
    buffer, contents = d.filled(stream)
    host = d.make("buffer_map", buffer)
    expect(host % 64 == 0, "buffer_map", "the address is not aligned to 64 bytes")
    expect(ctypes.string_at(host, 2 * MIB) == contents, "buffer_map", "it does not show a copy")
    ctypes.memmove(host + 9, b"host", 4)
    expect(d.read(stream, buffer, 4, 9) == b"host", "buffer_map", "copies miss the host's writes")


def wrapping(d: Driver) -> None:
    stream, memory = d.stream(), d.host(bytes(64) + noise(1000))
    host = (ctypes.addressof(memory) + 63) // 64 * 64
    contents, buffer = ctypes.string_at(host, 1000), d.make("buffer_wrap", 0, host, 1000)
    expect(d.read(stream, buffer, 1000) == contents, "buffer_wrap", "it lacks the host's bytes")
    d.write(stream, buffer, b"device", 9)
    d.wait(stream)
    d.buffer_destroy(buffer)
    expect(ctypes.string_at(host + 9, 6) == b"device", "buffer_wrap", "the host misses a copy")


def pinned_memory(d: Driver) -> None:
    stream = d.stream()
    buffer, contents = d.filled(stream)
    host = d.make("pinned_create", 2 * MIB)
    d.copy_to_host(stream, host, Ptr(buffer, 0), 2 * MIB)
    d.wait(stream)
    expect(ctypes.string_at(host, 2 * MIB) == contents, "pinned_create", "a copy into it is wrong")
    d.pinned_destroy(host, 2 * MIB)
