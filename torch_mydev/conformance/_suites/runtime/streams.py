"""Streams, through torch.Stream and torch.accelerator."""

import threading

import torch

from torch_mydev.conformance._judging.run import Run
from torch_mydev.conformance._suites.runtime import check, expect_same, slow_fill


@check(needs=[])
def current(run: Run) -> None:
    first, side = torch.accelerator.current_stream(run.device), torch.Stream(run.device)
    run.expect(side != first, "a new stream equals the current one")
    run.expect(side.device == run.device, f"a stream made for {run.device} is on {side.device}")
    with side:
        inside = torch.accelerator.current_stream(run.device)
    run.expect(inside == side, "entering a stream does not make it current")
    run.expect(
        torch.accelerator.current_stream(run.device) == first, "leaving one does not undo it"
    )


@check(needs=[])
def current_is_per_thread(run: Run) -> None:
    seen: list[torch.Stream] = []
    thread = threading.Thread(
        target=lambda: seen.append(torch.accelerator.current_stream(run.device))
    )
    first = torch.accelerator.current_stream(run.device)
    with torch.Stream(run.device):
        thread.start()
        thread.join()
    run.expect(seen == [first], "a new thread does not start on the default stream")


@check()
def synchronize(run: Run) -> None:
    side = torch.Stream(run.device)
    for what, wait in (("its own", side.synchronize), ("the device's", run.synchronize)):
        with side:
            value = torch.empty(64, device=run.device)
            slow_fill(value, len(what))
        wait()
        run.expect(side.query(), f"a stream is busy after {what} synchronize()")
        expect_same(run, f"a result after {what} wait", value, torch.full((64,), len(what) * 1.0))


@check()
def wait_stream(run: Run) -> None:
    producer, consumer = torch.Stream(run.device), torch.Stream(run.device)
    with producer:
        value = torch.zeros(64, device=run.device)
        slow_fill(value, 3)
    consumer.wait_stream(producer)
    with consumer:
        expect_same(run, "a result after wait_stream()", value.clone(), torch.full((64,), 3.0))


@check()
def record_stream(run: Run) -> None:
    main, side = torch.accelerator.current_stream(run.device), torch.Stream(run.device)
    value = torch.full((1 << 16,), 3.0, device=run.device)
    side.wait_stream(main)
    with side:
        slow_fill(torch.empty(1, device=run.device), 0)
        kept = value.clone()
    value.record_stream(side)
    del value
    torch.full((1 << 16,), 5.0, device=run.device)  # It would get the same memory.
    run.synchronize()
    expect_same(run, "a copy of a tensor that was freed", kept, torch.full((1 << 16,), 3.0))


@check()
def backward(run: Run) -> None:
    side, seen = torch.Stream(run.device), []
    leaf = torch.ones(4, device=run.device, requires_grad=True)
    side.wait_stream(torch.accelerator.current_stream(run.device))
    with side:
        doubled = leaf * 2
        loss = doubled.square().sum()
    doubled.register_hook(lambda _: seen.append(torch.accelerator.current_stream(run.device)))
    torch.accelerator.current_stream(run.device).wait_stream(side)
    (gradient,) = torch.autograd.grad(loss, leaf)
    run.expect(seen == [side], "backward does not run on the stream of its forward")
    expect_same(run, "the gradient", gradient, torch.full((4,), 8.0))
