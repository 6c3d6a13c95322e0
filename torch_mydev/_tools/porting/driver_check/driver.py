"""A loaded driver, with the few conveniences that the checks share."""

import ctypes
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from torch_mydev._tools.porting.driver_check import abi

MIB = 1 << 20
_THREADS = 3


class Fault(Exception):
    def __init__(self, slot: str, message: str) -> None:
        super().__init__(f"{slot}: {message}")
        self.slot, self.reason = slot, message


class Absent(Exception):
    """The check is of something optional, which the driver lacks."""


def expect(holds: object, slot: str, otherwise: str) -> None:
    if not holds:
        raise Fault(slot, otherwise)


def noise(size: int, seed: int = 0) -> bytes:
    return random.Random(seed).randbytes(size)


class Driver:
    """`driver.slot(...)` calls a slot, and raises Fault if it fails."""

    def __init__(
        self, path: Path, on_call: Callable[[str], None], on_subject: Callable[[str], None]
    ) -> None:
        """The callbacks learn what is running, so that a crash can be laid at it.

        A subject is what to blame, such as a kernel, and then on a line of its own the call.
        """
        self.on_subject = on_subject
        self._on_call = on_call
        on_call("mydev_get_driver")
        self.table = load(path)
        self._alive: list[object] = []  # Host memory that queued copies may still use.
        self._busy_ends: dict[int, list[Any]] = {}
        self.count = 0

    def start(self) -> None:
        parallel_for = abi.ParallelFor(_in_pieces)
        self._runtime = abi.Runtime(
            ctypes.sizeof(abi.Runtime), 2, 0, parallel_for, abi.ThreadCount(lambda: _THREADS)
        )
        count = ctypes.c_int32()
        self.init(self._runtime, count)
        self.count = count.value
        if self.count == 0:
            why = self.message() or "last_error does not say why"
            raise Fault("init", f"there is no device, so nothing can be checked: {why}")
        expect(1 <= self.count <= 64, "init", f"it offers {self.count} devices, and not 1 to 64")
        self.infos = [self._info(device) for device in range(self.count)]

    def _info(self, device: int) -> Any:
        defaults = abi.Capabilities(**abi.DEFAULT_CAPABILITIES)
        info = abi.DeviceInfo(ctypes.sizeof(abi.DeviceInfo), capabilities=defaults)
        self.device_info(device, info)
        if self.table.abi_minor == 0:
            info.capabilities = defaults
        return info

    def knows(self, dtype: torch.dtype) -> bool:
        """Whether the driver's version of the ABI has this dtype."""
        return bool(self.table.abi_minor >= 1 or abi.DTYPES[dtype] <= abi.LAST_DTYPE_OF_1_0)

    def has(self, dtype: torch.dtype, device: int = 0) -> bool:
        bits = self.infos[device].capabilities.dtypes
        return self.knows(dtype) and bool(bits >> abi.DTYPES[dtype] & 1)

    def reaches(self, source: int, target: int) -> bool:
        return source == target or bool(self.infos[source].capabilities.peers >> target & 1)

    def room(self, wanted: int, share: int = 8, device: int = 0) -> int:
        """A buffer size up to `wanted`, of which the device can hold `share`."""
        info = self.infos[device]
        size = min(wanted, info.capabilities.largest_buffer, info.total_memory // share)
        return int(max(size - size % (2 * MIB), 2 * MIB))

    def find(self, name: str, dtype: torch.dtype, device: int = 0) -> int | None:
        kernel: int | None = self.kernel_find(device, name.encode(), abi.DTYPES[dtype])
        return kernel

    def raw(self, slot: str, *arguments: Any) -> Any:
        if not getattr(self.table, slot):
            raise Absent(f"no {slot}")
        self._on_call(slot)
        return getattr(self.table, slot)(*arguments)

    def __getattr__(self, slot: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            result = self.raw(slot, *arguments)
            is_status = abi.SLOTS[slot][0] is ctypes.c_int
            is_pending = result == abi.NOT_READY and slot.endswith(("_query", "_synchronize"))
            if is_status and result != abi.OK and not is_pending:
                raise Fault(slot, f"it failed with status {result}: {self.message()}")
            return result

        return call

    def message(self) -> str:
        return str((self.raw("last_error") or b"").decode(errors="replace"))

    def make(self, slot: str, *arguments: Any) -> int:
        handle = abi.Handle()
        getattr(self, slot)(*arguments, handle)
        expect(handle.value, slot, "it succeeded, but gave NULL")
        return int(handle.value or 0)

    def stream(self, device: int = 0, priority: int = 0) -> int:
        return self.make("stream_create", device, priority)

    def buffer(self, size: int = 2 * MIB, device: int = 0) -> int:
        return self.make("buffer_create", device, size)

    def event(self, stream: int, device: int = 0) -> int:
        event = self.make("event_create", device)
        self.event_record(event, stream)
        return event

    def wait(self, handle: int, slot: str = "stream_synchronize") -> None:
        while getattr(self, slot)(handle, 50) == abi.NOT_READY:
            pass

    def host(self, contents: bytes | int, shift: int = 0) -> Any:
        """Host memory that lives as long as this object, `shift` bytes off alignment."""
        data = bytes(contents)
        memory = ctypes.create_string_buffer(bytes(shift) + data)
        self._alive.append(memory)
        return (ctypes.c_char * len(data)).from_buffer(memory, shift)

    def write(self, stream: int, buffer: int, data: bytes, offset: int = 0, shift: int = 0) -> None:
        self.copy_to_device(stream, abi.Ptr(buffer, offset), self.host(data, shift), len(data))

    def start_read(self, stream: int, buffer: int, size: int, offset: int = 0) -> Any:
        target = self.host(size)
        self.copy_to_host(stream, target, abi.Ptr(buffer, offset), size)
        return target

    def read(self, stream: int, buffer: int, size: int, offset: int = 0) -> bytes:
        target = self.start_read(stream, buffer, size, offset)
        self.wait(stream)
        return bytes(target)

    def filled(self, stream: int, device: int = 0, seed: int = 0) -> tuple[int, bytes]:
        """A new buffer, and the noise that it holds."""
        buffer, contents = self.buffer(device=device), noise(2 * MIB, seed)
        self.write(stream, buffer, contents)
        self.wait(stream)
        return buffer, contents

    def keep_busy(self, stream: int, device: int = 0, milliseconds: int = 60) -> None:
        """Queues about this much work, so that a missing wait shows."""
        if self.table.sleep:
            self.sleep(stream, milliseconds * 1_000_000)
            return
        size = self.room(32 * MIB, device=device)
        if device not in self._busy_ends:
            self._busy_ends[device] = [abi.Ptr(self.buffer(size, device), 0) for _ in range(2)]
        for _ in range(max(1, milliseconds * 6 * MIB // size)):
            self.copy_on_device(stream, *self._busy_ends[device], size)

    def poll(self, slot: str, handle: int) -> None:
        while getattr(self, slot)(handle) == abi.NOT_READY:
            time.sleep(0.001)


def _in_pieces(begin: int, end: int, grain: int, body: Any, context: int) -> None:
    """parallel_for. The last piece runs first, which shows a body that relies on their order."""
    count = max(1, min(_THREADS, (end - begin) // max(grain, 1)))
    for piece in reversed(range(count if begin < end else 0)):
        body(*(begin + (end - begin) * at // count for at in (piece, piece + 1)), context)


def load(path: Path) -> Any:
    entry = "mydev_get_driver"
    try:
        function = getattr(ctypes.CDLL(str(path)), entry)
    except OSError as error:
        raise Fault(entry, f"the library can't be loaded: {error}") from None
    except AttributeError:
        raise Fault(entry, "the library does not export it") from None
    function.restype = ctypes.POINTER(abi.Table)
    exported = function()
    expect(exported, entry, "it returned NULL")
    major, size = exported.contents.abi_major, exported.contents.size
    expect(
        major == abi.ABI_MAJOR, "abi_major", f"it is {major}, and this runtime's {abi.ABI_MAJOR}"
    )
    expect(
        size >= abi.Table.buffer_map.offset, "size", f"{size} bytes can't hold the required slots"
    )

    if exported.contents.abi_minor == 0:
        size = min(size, abi.Table.buffer_wrap.offset)
    table = abi.Table()
    ctypes.memmove(ctypes.byref(table), exported, min(size, ctypes.sizeof(table)))
    needed = ["name", *abi.REQUIRED]
    for pair in (("pinned_create", "pinned_destroy"), ("kernel_find", "kernel_launch")):
        needed += pair if any(getattr(table, slot) for slot in pair) else ()
    missing = [slot for slot in needed if not getattr(table, slot)]
    expect(not missing, ", ".join(missing), "it is NULL")
    return table
