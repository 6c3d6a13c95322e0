"""The order of work, within a stream and between streams."""

import ctypes
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch_mydev._tools.porting.driver_check import abi
from torch_mydev._tools.porting.driver_check.abi import Ptr
from torch_mydev._tools.porting.driver_check.driver import MIB, Absent, Driver, expect, noise


def stream_order(d: Driver) -> None:
    """Each kind of work must queue behind the others. A short one is tempting to do at once."""
    stream, first, second = d.stream(priority=-1), d.buffer(), d.buffer()
    for buffer in (first, second):
        d.write(stream, buffer, b"old")
    d.keep_busy(stream)
    before = d.start_read(stream, first, 3)
    d.write(stream, first, b"new")
    d.copy_on_device(stream, Ptr(second, 0), Ptr(first, 0), 3)
    after = d.start_read(stream, second, 3)
    d.wait(stream)
    expect(bytes(before) == b"old", "copy_to_device", "it overtakes earlier work on its stream")
    expect(d.read(stream, second, 3) == b"new", "copy_on_device", "it overtakes earlier work")
    expect(bytes(after) == b"new", "copy_to_host", "it overtakes earlier work on its stream")


def _late_write(d: Driver, stream: int, buffer: int, data: bytes) -> Any:
    """Returns host memory that gets the data once the stream has done its work."""
    d.keep_busy(stream)
    d.write(stream, buffer, data)
    return d.start_read(stream, buffer, len(data))


def stream_query(d: Driver) -> None:
    stream = d.stream()
    expect(d.stream_query(stream) == abi.OK, "stream_query", "a new stream is not idle")
    target = _late_write(d, stream, d.buffer(), b"done")
    d.poll("stream_query", stream)
    expect(bytes(target) == b"done", "stream_query", "it says done before the work is")


def unrecorded_event(d: Driver) -> None:
    stream, event = d.stream(), d.make("event_create", 0)
    expect(d.event_query(event) == abi.OK, "event_query", "an unrecorded event is not done")
    expect(d.event_synchronize(event, 50) == abi.OK, "event_synchronize", "it waits for no record")
    d.stream_wait_event(stream, event)
    d.wait(stream)


def event_waits(d: Driver) -> None:
    stream, buffer = d.stream(), d.buffer()
    event = d.event(stream)
    for slot, wait in (("event_query", d.poll), ("event_synchronize", lambda s, e: d.wait(e, s))):
        target = _late_write(d, stream, buffer, slot.encode())
        d.event_record(event, stream)
        wait(slot, event)
        is_right = bytes(target) == slot.encode()
        expect(is_right, slot, "it says done before the work ahead of the latest record is")


def event_orders_streams(d: Driver) -> None:
    producer, consumer, idle, buffer = d.stream(), d.stream(), d.stream(), d.buffer()
    for afterwards in ("nothing", "a new record", "event_destroy"):
        _late_write(d, producer, buffer, afterwards.encode())
        event = d.event(producer)
        d.stream_wait_event(consumer, event)
        # Neither of these may change a wait that is queued already.
        if afterwards == "a new record":
            d.event_record(event, idle)
        elif afterwards == "event_destroy":
            d.event_destroy(event)
        is_right = d.read(consumer, buffer, len(afterwards)) == afterwards.encode()
        cause = "" if afterwards == "nothing" else f", if {afterwards} follows the call"
        expect(is_right, "stream_wait_event", f"later work does not wait for the event{cause}")


def event_orders_devices(d: Driver) -> None:
    if d.count < 2:
        raise Absent("one device")
    producer, consumer, source, target = d.stream(), d.stream(1), d.buffer(), d.buffer(device=1)
    on_host = _late_write(d, producer, source, b"sent")
    if d.reaches(0, 1):
        d.copy_on_device(producer, Ptr(target, 0), Ptr(source, 0), 4)
    d.stream_wait_event(consumer, d.event(producer))
    if not d.reaches(0, 1):
        d.copy_to_device(consumer, Ptr(target, 0), on_host, 4)
    is_right = d.read(consumer, target, 4) == b"sent"
    expect(is_right, "stream_wait_event", "it does not wait for another device's event")


def untimed_events(d: Driver) -> None:
    producer, consumer, buffer = d.stream(), d.stream(), d.buffer()
    event, slot = d.make("event_create_untimed", 0), "event_create_untimed"
    expect(d.event_query(event) == abi.OK, slot, "an unrecorded event is not done")
    target = _late_write(d, producer, buffer, b"host")
    d.event_record(event, producer)
    d.wait(event, "event_synchronize")
    expect(bytes(target) == b"host", slot, "the host does not wait for its event")
    _late_write(d, producer, buffer, b"late")
    d.event_record(event, producer)
    d.stream_wait_event(consumer, event)
    expect(d.read(consumer, buffer, 4) == b"late", slot, "a stream does not wait for its event")
    d.event_destroy(event)


def order_of_fills(d: Driver) -> None:
    stream, other, size = d.stream(), d.stream(), d.room(32 * MIB)
    buffer = d.buffer(size)
    d.keep_busy(stream)
    d.write(stream, buffer, b"old!")
    d.fill(stream, Ptr(buffer, 0), b"new!", 4, 1)
    expect(d.read(stream, buffer, 4) == b"new!", "fill", "it overtakes earlier work on its stream")
    # Only fills are queued, so an event that overlooks them is done at once.
    for pattern, waiter in ((b"host", None), (b"late", other)):
        for each in [b"busy"] * 4 + [pattern]:
            d.fill(stream, Ptr(buffer, 0), each, 4, size // 4)
        if waiter:
            d.stream_wait_event(waiter, d.event(stream))
        else:
            d.wait(d.event(stream), "event_synchronize")
        is_right = d.read(other, buffer, 4, size - 4) == pattern
        expect(is_right, "fill or the events", "an event after a fill does not wait for it")


def event_times(d: Driver) -> None:
    stream, began = d.stream(), time.perf_counter()
    d.wait(start := d.event(stream), "event_synchronize")
    time.sleep(0.05)
    d.wait(end := d.event(stream), "event_synchronize")
    longest, elapsed = (time.perf_counter() - began) * 1000, ctypes.c_double()
    d.event_elapsed(start, end, elapsed)
    is_right = 25 <= elapsed.value <= 2 * longest
    expect(is_right, "event_elapsed", f"it gives {elapsed.value:g} for 50 to {longest:.0f} ms")


def threads(d: Driver) -> None:
    shared, gate = d.stream(), threading.Barrier(4)

    def work(number: int) -> None:
        gate.wait()
        own, buffer = d.stream(), d.buffer()
        for turn in range(100):
            data, stream = noise(4096, number * 100 + turn), (own, shared)[turn % 2]
            d.write(stream, buffer, data)
            d.stream_wait_event(own, event := d.event(stream))
            d.event_destroy(event)
            is_right = d.read(own, buffer, len(data)) == data
            expect(
                is_right, "the copies or the events", "they go wrong when threads share a stream"
            )

    with ThreadPoolExecutor(gate.parties) as pool:
        list(pool.map(work, range(gate.parties)))


def sleeping(d: Driver) -> None:
    stream, began = d.stream(), time.perf_counter()
    d.sleep(stream, 50_000_000)
    d.wait(stream)
    expect(time.perf_counter() - began >= 0.045, "sleep", "the stream is done too soon")


def shutdown(d: Driver) -> None:
    d.keep_busy(d.stream())
    d.shutdown()
