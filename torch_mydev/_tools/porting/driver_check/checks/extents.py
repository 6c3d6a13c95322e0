"""Sizes and offsets that overflow a narrow integer or span chunks, and the ends of buffers."""

import ctypes

import torch

from torch_mydev._tools.porting.driver_check.abi import Ptr
from torch_mydev._tools.porting.driver_check.driver import MIB, Driver, Fault, expect, noise
from torch_mydev._tools.porting.driver_check.huge_buffer import huge_buffer

_LARGE = 40 * MIB


def _large_noise(size: int, seed: int) -> torch.Tensor:
    """Its period is prime, so a chunk in the wrong place shows."""
    period = torch.frombuffer(bytearray(noise(1_000_003, seed)), dtype=torch.uint8)
    return period.repeat(size // len(period) + 1)[:size]


def _in_pieces(d: Driver, slot: str, stream: int, buffer: int, host: torch.Tensor) -> None:
    """Copies a whole buffer by sizes that the round trip has shown to work."""
    for offset in range(0, len(host), 2 * MIB):
        ends = [Ptr(buffer, offset), host.data_ptr() + offset]
        getattr(d, slot)(stream, *(ends if slot == "copy_to_device" else ends[::-1]), 2 * MIB)
    d.wait(stream)


def _expect_same(found: torch.Tensor, wanted: torch.Tensor, slot: str, call: str) -> None:
    if not torch.equal(found.view(torch.int64), wanted.view(torch.int64)):
        first = int((found != wanted).byte().argmax())
        raise Fault(slot, f"it is wrong for {call}, first at offset {first}")


def large_copies(d: Driver) -> None:
    stream, room = d.stream(), d.room(_LARGE)
    source, target = d.buffer(room), d.buffer(room)
    data, found = _large_noise(room, 0), torch.empty(room, dtype=torch.uint8)
    _in_pieces(d, "copy_to_device", stream, source, data)
    # One size is a multiple of any chunk, and the other leaves a remainder.
    for offset, size in ((0, 1 << (room - 1).bit_length() - 1), (5, room - 4099)):
        wanted = torch.zeros_like(data)
        wanted[offset : offset + size] = data[3 : 3 + size]
        for slot, to, start in (
            ("copy_to_device", Ptr(target, offset), data.data_ptr() + 3),
            ("copy_on_device", Ptr(target, offset), Ptr(source, 3)),
            ("copy_to_host", found.data_ptr() + offset, Ptr(source, 3)),
        ):
            _in_pieces(d, "copy_to_device", stream, target, found.zero_())
            getattr(d, slot)(stream, to, start, size)
            d.wait(stream)
            if slot != "copy_to_host":
                _in_pieces(d, "copy_to_host", stream, target, found)
            _expect_same(found, wanted, slot, f"{size} bytes to offset {offset}")


def large_fills(d: Driver) -> None:
    stream, room = d.stream(), d.room(_LARGE)
    buffer, wanted = d.buffer(room), _large_noise(room, 0)
    found = torch.empty_like(wanted)
    _in_pieces(d, "copy_to_device", stream, buffer, wanted)
    # Drivers have a path of their own for zeros.
    for pattern in (*(noise(size, size) for size in (16, 8, 4, 2, 1)), bytes(4)):
        size = len(pattern)
        offset, count = 3 * size, room // size - 1030
        d.fill(stream, Ptr(buffer, offset), pattern, size, count)
        ctypes.memmove(wanted.data_ptr() + offset, pattern * count, size * count)
        _in_pieces(d, "copy_to_host", stream, buffer, found)
        _expect_same(found, wanted, "fill", f"{count} times {size} bytes at offset {offset}")


def large_offsets(d: Driver) -> None:
    stream, small, size = d.stream(), d.buffer(), 4096
    buffer, boundary = huge_buffer(d, stream)
    # An offset that loses its high bits lands on the first of these, or on no memory.
    low = {offset: noise(size, offset) for offset in (size, 2**24 + size)}
    for offset, data in low.items():
        d.write(stream, buffer, data, offset)
    high = [at + step for at in sorted({2**31, boundary}) for step in (size, -size // 2)]

    def check(slot: str, offset: int, data: bytes) -> None:
        call = f"{size} bytes at offset {offset}"
        for other, kept in low.items():
            is_kept = d.read(stream, buffer, size, other) == kept
            expect(is_kept, slot, f"for {call}, it writes at offset {other}")
        found = d.read(stream, buffer, size, offset)
        expect(found not in low.values(), "copy_to_host", f"for {call}, it reads at a low offset")
        expect(found == data, slot, f"it is wrong for {call}")

    for offset in high:
        d.write(stream, buffer, data := noise(size, offset), offset)
        check("copy_to_device", offset, data)
        d.copy_on_device(stream, Ptr(small, 0), Ptr(buffer, offset), size)
        is_right = d.read(stream, small, size) == data
        expect(is_right, "copy_on_device", f"it is wrong for {size} bytes from offset {offset}")
        d.write(stream, small, data := noise(size, offset + 1))
        d.copy_on_device(stream, Ptr(buffer, offset), Ptr(small, 0), size)
        check("copy_on_device", offset, data)
        if d.table.fill:
            d.fill(stream, Ptr(buffer, offset), b"fill", 4, size // 4)
            check("fill", offset, b"fill" * (size // 4))


def buffer_ends(d: Driver) -> None:
    """What passes a buffer's end shows in its neighbours, or in the host memory that it wraps."""
    stream = d.stream()
    sizes = [d.room(size * MIB, share=16) for size in (2, 6, 2, 2)]
    held = [(d.buffer(size), bytearray(noise(size, seed))) for seed, size in enumerate(sizes)]
    guard = 0
    if d.table.buffer_wrap:
        host = (ctypes.addressof(d.host(3 * 4096)) + 63) // 64 * 64
        held.append((d.make("buffer_wrap", 0, host, 4099), bytearray(noise(4099))))
        guard = host + 4099
    source, data = d.filled(stream, seed=9)

    def check(slot: str, otherwise: str) -> None:
        for buffer, contents in held:
            for offset in (0, len(contents) - 4096):
                found = d.read(stream, buffer, 4096, offset)
                expect(found == contents[offset : offset + 4096], slot, otherwise)
        is_kept = not guard or ctypes.string_at(guard, 4096) == bytes(4096)
        expect(is_kept, slot, "it writes past the end of a buffer")

    # A buffer that is too short crashes the copy, which may be running in any slot by then.
    d.on_subject("buffer_create or copy_to_device\na copy to the whole of a buffer")
    for buffer, contents in held:
        d.write(stream, buffer, bytes(contents))
    check("buffer_create or copy_to_device", "writing all of one buffer changes another")
    d.on_subject("")
    for slot in ("copy_to_device", "copy_on_device", *["fill"] * bool(d.table.fill)):
        for size in (1, 1001):
            for buffer, contents in held:
                to = Ptr(buffer, len(contents) - size)
                if slot == "fill":
                    d.fill(stream, to, b"f", 1, size)
                    contents[-size:] = b"f" * size
                elif slot == "copy_on_device":
                    d.copy_on_device(stream, to, Ptr(source, 7), size)
                    contents[-size:] = data[7 : 7 + size]
                else:
                    d.copy_to_device(stream, to, d.host(data[: size + 64]), size)
                    contents[-size:] = data[:size]
            check(slot, f"it is wrong for the last {size} bytes of a buffer, or passes its end")
