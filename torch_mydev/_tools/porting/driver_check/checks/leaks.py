"""Whatever is made and destroyed again and again must not add up."""

import ctypes
import gc
from collections.abc import Callable
from typing import NamedTuple

from torch_mydev._tools.porting.driver_check import process_memory
from torch_mydev._tools.porting.driver_check.abi import Ptr
from torch_mydev._tools.porting.driver_check.driver import MIB, Driver, Fault
from torch_mydev._tools.porting.driver_check.kernels.sample import sample_launch

# Pools and caches fill up, and other processes come and go. Only a leak grows in every round.
_ROUNDS = 6


class _Gauge(NamedTuple):
    unit: str
    read: Callable[[], int]
    least: float  # The growth per cycle that counts.


# malloc's smallest block has 32 bytes.
_SMALL = [
    _Gauge("bytes of the heap", process_memory.heap_bytes, 16),
    _Gauge("bytes of address space", process_memory.virtual_bytes, 2048),
    _Gauge("threads", process_memory.thread_count, 0.5),
    _Gauge("open files", process_memory.open_files, 0.5),
]


def _expect_steady(slot: str, cycle: Callable[[], None], count: int, gauges: list[_Gauge]) -> None:
    cycle()
    gc.freeze()  # Python's own garbage must neither pass for a leak nor, when it goes, hide one.
    growths: dict[_Gauge, list[float]] = {gauge: [] for gauge in gauges}
    for _ in range(_ROUNDS):
        before = [(gauge, gauge.read()) for gauge in growths]
        for _ in range(count):
            cycle()
        gc.collect()
        for gauge, start in before:
            growths[gauge].append((gauge.read() - start) / count)
        growths = {gauge: each for gauge, each in growths.items() if each[-1] >= gauge.least}
        if not growths:
            return
    gauge, each = next(iter(growths.items()))
    raise Fault(slot, f"it leaks about {min(each):.0f} {gauge.unit} per call")


def buffer_leaks(d: Driver) -> None:
    stream, size, data = d.stream(), d.room(8 * MIB, share=128), d.host(64)

    def cycle() -> None:
        buffer = d.buffer(size)
        d.copy_to_device(stream, Ptr(buffer, 0), data, 64)  # Some drivers allocate at first use.
        d.wait(stream)
        d.buffer_destroy(buffer)

    def taken() -> int:
        d.memory_free(0, free := ctypes.c_uint64())
        return -free.value

    on_device = [_Gauge("bytes of the device", taken, size / 2)] * bool(d.table.memory_free)
    _expect_steady("buffer_destroy", cycle, 16, on_device + _SMALL)


def pinned_leaks(d: Driver) -> None:
    def cycle() -> None:
        d.pinned_destroy(d.make("pinned_create", 2 * MIB), 2 * MIB)

    _expect_steady("pinned_destroy", cycle, 16, _SMALL)


def stream_leaks(d: Driver) -> None:
    buffer, data = d.buffer(), d.host(64)

    def cycle() -> None:
        stream = d.stream()
        d.copy_to_device(stream, Ptr(buffer, 0), data, 64)
        d.wait(stream)
        d.stream_destroy(stream)

    _expect_steady("stream_destroy", cycle, 32, _SMALL)


def event_leaks(d: Driver) -> None:
    stream, other = d.stream(), d.stream()

    def cycle(slot: str, records: int) -> None:
        event = d.make(slot, 0)
        for _ in range(records):
            d.event_record(event, stream)
            d.stream_wait_event(other, event)
        d.event_destroy(event)
        d.wait(stream)
        d.wait(other)

    _expect_steady("event_destroy", lambda: cycle("event_create", 0), 200, _SMALL)
    if d.table.event_create_untimed:
        _expect_steady("event_destroy", lambda: cycle("event_create_untimed", 0), 200, _SMALL)
    slots = "event_record or stream_wait_event"
    _expect_steady(slots, lambda: cycle("event_create", 2), 200, _SMALL)


def _expect_steady_work(d: Driver, slot: str, stream: int, queue: Callable[[], object]) -> None:
    def cycle() -> None:
        queue()
        d.wait(stream)

    _expect_steady(slot, cycle, 200, _SMALL)


def copy_leaks(d: Driver) -> None:
    stream, data, to, source = d.stream(), d.host(64), Ptr(d.buffer(), 0), Ptr(d.buffer(), 0)
    works = {
        "copy_to_device": lambda: d.copy_to_device(stream, source, data, 64),
        "copy_on_device": lambda: d.copy_on_device(stream, to, source, 64),
        "copy_to_host": lambda: d.copy_to_host(stream, data, to, 64),
        "fill": lambda: d.fill(stream, to, data, 4, 16),
    }
    for slot, queue in works.items():
        if getattr(d.table, slot):
            _expect_steady_work(d, slot, stream, queue)


def launch_leaks(d: Driver) -> None:
    launch = sample_launch(d)
    launch.upload()
    _expect_steady_work(d, "kernel_launch", launch.bench.stream, launch.start)
