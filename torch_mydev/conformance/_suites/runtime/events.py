"""Events, through torch.Event."""

import time

import torch

from torch_mydev.conformance._judging.run import Run
from torch_mydev.conformance._suites.runtime import check, expect_same, slow_fill


@check(needs=[])
def unrecorded(run: Run) -> None:
    event = torch.Event(run.device)
    event.synchronize()
    run.expect(event.query(), "an event that was never recorded is not done")


@check()
def synchronize(run: Run) -> None:
    side = torch.Stream(run.device)
    with side:
        value = torch.zeros(64, device=run.device)
        slow_fill(value, 3)
    event = side.record_event()
    event.synchronize()
    run.expect(event.query(), "an event is not done after its synchronize()")
    expect_same(run, "a result after the event", value, torch.full((64,), 3.0))


@check()
def orders_streams(run: Run) -> None:
    """The event is recorded anew each round, and a wait is for its latest record."""
    producer, consumer = torch.Stream(run.device), torch.Stream(run.device)
    event = torch.Event(run.device)
    value = torch.zeros(64, device=run.device)
    run.synchronize()
    for number in (1.0, 2.0, 3.0):
        with producer:
            slow_fill(value, number)
        event.record(producer)
        consumer.wait_event(event)
        with consumer:
            expect_same(
                run, "a result after wait_event()", value.clone(), torch.full((64,), number)
            )


@check(needs=[])
def elapsed_time(run: Run) -> None:
    stream = torch.accelerator.current_stream(run.device)
    start, end = (torch.Event(run.device, enable_timing=True) for _ in range(2))
    before = time.perf_counter()
    start.record(stream)
    start.synchronize()
    time.sleep(0.05)
    end.record(stream)
    end.synchronize()
    longest = (time.perf_counter() - before) * 1000
    # The bounds leave room for a device's clock, and still tell milliseconds from other units.
    elapsed = start.elapsed_time(end)
    run.expect(25 <= elapsed <= 2 * longest, f"50 to {longest:.0f} ms are timed as {elapsed:g} ms")


@check(needs=[])
def elapsed_time_needs_timing(run: Run) -> None:
    stream = torch.accelerator.current_stream(run.device)
    start, end = stream.record_event(), stream.record_event()
    end.synchronize()
    with run.expect_error("elapsed_time() without enable_timing", Exception, "(?i)timing"):
        start.elapsed_time(end)
