"""The slots that find and launch kernels. What each kernel computes is checked in ../kernels."""

import time

import torch

from torch_mydev._tools.porting.driver_check import abi
from torch_mydev._tools.porting.driver_check.driver import Absent, Driver, Fault, expect
from torch_mydev._tools.porting.driver_check.kernels import offered
from torch_mydev._tools.porting.driver_check.kernels.sample import sample_launch


def unknown_kernel(d: Driver) -> None:
    for name in ("no_such_kernel", ""):
        found = d.find(name, torch.float32)
        expect(not found, "kernel_find", f'it finds a kernel named "{name}"')


def kernel_names(d: Driver) -> None:
    if not d.table.kernel_name:
        raise Absent("no kernel_name")
    listed = offered.listed_names(d)
    problems = [f'it lists "{name}", {why}' for name in listed if (why := offered.why_unused(name))]
    places = [(dtype, device) for dtype in abi.DTYPES for device in range(d.count)]
    problems += [
        f'it lists "{name}", which kernel_find has for no dtype'
        for name in listed
        if not (d.table.kernel_find and any(d.find(name, *place) for place in places))
    ]
    if d.table.kernel_find:
        found = dict.fromkeys(name for name, _ in offered.offered_kernels(d))
        problems += [
            f'it lacks "{name}", which kernel_find has' for name in found if name not in listed
        ]
    expect(not problems, "kernel_name", "; ".join(problems))


def events_after_kernels(d: Driver) -> None:
    """Most of the work ahead of each wait is kernels, so one that overlooks them ends early."""
    busy, watched = sample_launch(d, large=True), sample_launch(d, large=True)
    stream, other = watched.bench.stream, d.stream()
    wanted = watched.run()
    busy.upload()
    d.wait(busy.bench.stream)
    began = time.perf_counter()
    busy.start(repeats=4)
    d.wait(busy.bench.stream)
    repeats = min(1000, int(4 * 0.05 / (time.perf_counter() - began)) + 1)  # About 50 ms.
    waits = {
        "stream_synchronize": lambda: d.wait(stream),
        "stream_query": lambda: d.poll("stream_query", stream),
        "event_synchronize": lambda: d.wait(d.event(stream), "event_synchronize"),
        "event_query": lambda: d.poll("event_query", d.event(stream)),
        "stream_wait_event": lambda: d.stream_wait_event(other, d.event(stream)),
    }
    for slot, wait in waits.items():
        watched.upload()
        d.wait(stream)
        d.keep_busy(stream, milliseconds=5)  # On an idle stream, a driver may run them at once.
        busy.start(stream, repeats)
        watched.start()
        wait()
        found = watched.download(other)
        d.wait(other)
        d.wait(stream)
        if not all(map(torch.equal, found, wanted)):
            culprit = f"kernel_launch or {slot}"
            raise Fault(culprit, f"it does not wait for a kernel ({watched.label}) ahead of it")


def kernels_on_each_device(d: Driver) -> None:
    if d.count < 2:
        raise Absent("one device")
    for device in range(1, d.count):
        first, launch = sample_launch(d), sample_launch(d, device=device)
        if launch.label == first.label and not first.problem(first.run()):
            problem = launch.problem(launch.run())
            expect(not problem, "kernel_launch", f"on device {device}, {launch.label}: {problem}")


def queued_failure(d: Driver) -> None:
    launch = sample_launch(d, failing=True)
    stream, other, buffer = launch.bench.stream, d.stream(), d.buffer()
    for slot, arguments in (("stream_synchronize", (stream, 50)), ("stream_query", (stream,))):
        launch.upload()
        d.keep_busy(stream)
        status = launch.start()
        d.write(stream, buffer, slot.encode())
        later = d.start_read(stream, buffer, len(slot))
        # Neither an event nor another stream may report it.
        d.wait(d.event(stream), "event_synchronize")
        d.wait(other)
        # A driver that does not queue has failed already.
        while status == abi.OK and (status := d.raw(slot, *arguments)) == abi.NOT_READY:
            status = abi.OK
        is_right = status == abi.INDEX_ERROR
        expect(is_right, slot, f"an index out of range in {launch.label} gives status {status}")
        expect(d.message(), "last_error", "it is empty after a kernel's failure")
        while (status := d.raw(slot, *arguments)) == abi.NOT_READY:
            pass
        expect(status == abi.OK, slot, "it reports one failure twice")
        expect(bytes(later) == slot.encode(), "kernel_launch", "a failure stops the work behind it")
