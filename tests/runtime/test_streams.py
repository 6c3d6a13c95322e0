"""Queues and their order. A test keeps a stream busy, and sees what happens meanwhile."""

import pytest
import torch
import torch.nn.functional as F
from torch import mydev

from support import assert_matches
from support.streams import LONG, SHORT, busy


def test_sleep_copies_and_kernels_return_before_they_are_done():
    logits, target = torch.zeros(4, 8, device="mydev"), torch.arange(4, device="mydev")
    with mydev.stream(busy(mydev.Stream())):
        loss = F.cross_entropy(logits.clone().fill_(1), target).to("cpu", non_blocking=True)
        stream = mydev.current_stream()
    assert not stream.query()
    stream.synchronize()
    assert stream.query()
    assert loss.item() == pytest.approx(torch.tensor(8.0).log().item())


def test_a_busy_stream_holds_up_no_other():
    side = busy(mydev.Stream(), LONG)
    mydev._sleep(1000)
    assert torch.ones(3, device="mydev").sum().item() == 3
    assert not side.query()
    mydev.synchronize()
    assert side.query()


@pytest.mark.parametrize("kind", [mydev.Stream, lambda: torch.Stream("mydev")])
@pytest.mark.parametrize("wait", ["stream", "event", "event.wait", None])
def test_waiting_orders_two_streams(kind, wait):
    x, producer, consumer = torch.zeros(4, device="mydev"), kind(), kind()
    with busy(producer):
        x.fill_(1)
    if wait == "stream":
        consumer.wait_stream(producer)
    elif wait == "event":
        consumer.wait_event(producer.record_event())
    elif wait == "event.wait":
        producer.record_event().wait(consumer)
    assert not producer.query(), "the wait blocked the host"
    with consumer:
        assert (x * 2).tolist() == [2 if wait else 0] * 4


def test_wait_is_for_the_record_that_was_latest_at_the_time():
    first, second, waiter = busy(mydev.Stream()), busy(mydev.Stream(), LONG), mydev.Stream()
    event = first.record_event()
    waiter.wait_event(event)
    event.record(second)
    waiter.synchronize()
    assert first.query()
    assert not event.query()


@pytest.mark.parametrize("kind", [mydev.Event, lambda **options: torch.Event("mydev", **options)])
def test_events_time_the_stream(kind):
    start, end = kind(enable_timing=True), kind(enable_timing=True)
    assert end.query() and isinstance(end, mydev.Event)
    start.record()
    mydev._sleep(SHORT)
    end.record()
    assert not end.query()
    with pytest.raises(RuntimeError, match="must be completed"):
        start.elapsed_time(end)
    end.synchronize()
    assert start.elapsed_time(end) >= SHORT / 1e6
    with pytest.raises(ValueError, match="enable_timing"):
        mydev.current_stream().record_event().elapsed_time(end)


def test_stream_context_sets_and_restores_stream_and_device():
    side = mydev.Stream(1, priority=-1)
    assert (side.priority, mydev.Stream().priority) == (-1, 0)
    with mydev.stream(side), mydev.stream(None):
        assert (mydev.current_device(), mydev.current_stream()) == (1, side)
        assert torch.accelerator.current_stream() == side
        assert mydev.current_stream(0) == mydev.default_stream(0)
    assert (mydev.current_device(), mydev.current_stream(1)) == (0, mydev.default_stream(1))


def test_copy_between_devices_is_ordered_with_both_streams():
    x = torch.zeros(4, device="mydev:0")
    mydev._sleep(SHORT)
    y = x.fill_(1).to("mydev:1")
    assert not mydev.current_stream(1).query()
    assert y.tolist() == [1] * 4


@pytest.mark.usefixtures("backward_thread")
def test_backward_runs_on_its_forwards_stream():
    seen, side = [], mydev.Stream()
    x = torch.ones(3, device="mydev", requires_grad=True)
    with side:
        y = x * 2
        y.register_hook(lambda grad: (seen.append(mydev.current_stream()), mydev._sleep(SHORT))[1])
        loss = y.clone().sum()
    mydev.current_stream().wait_stream(side)
    loss.backward()
    assert seen == [side]
    assert_matches(x.grad, torch.full((3,), 2.0))


@pytest.mark.parametrize(
    "synchronize",
    [
        mydev.synchronize,
        lambda: mydev.current_stream().synchronize(),
        lambda: mydev.current_stream().record_event().synchronize(),
        lambda: torch.ones(1, device="mydev").item(),
        lambda: torch.ones(1, device="mydev").cpu(),
    ],
)
def test_queued_error_surfaces_once_at_the_next_synchronisation(synchronize):
    logits, target = torch.zeros(1, 3, device="mydev"), torch.tensor([3], device="mydev")
    mydev._sleep(SHORT)
    F.cross_entropy(logits, target)
    later = torch.full((2,), 5, device="mydev")
    with pytest.raises(IndexError, match="cross_entropy: target 3"):
        synchronize()
    synchronize()
    assert later.tolist() == [5, 5]


def test_sync_debug_mode_sees_only_the_waits_that_cuda_makes():
    x = torch.ones(3, device="mydev")
    mydev.set_sync_debug_mode("error")
    try:
        (x + 1).sum().to("cpu", non_blocking=True)
        for wait in (x.sum().item, x.cpu, x.nonzero, lambda: x[x > 0], torch.ones(1).mydev):
            with pytest.raises(RuntimeError, match="synchronizing mydev operation"):
                wait()
        mydev.set_sync_debug_mode(1)
        with pytest.warns(UserWarning, match="synchronizing"):
            x.cpu()
        assert mydev.get_sync_debug_mode() == 1
    finally:
        mydev.set_sync_debug_mode("default")


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="cycles"):
        mydev._sleep(-1)
    with pytest.raises(ValueError, match="Expected a mydev device"):
        mydev.Stream("cpu")
    with pytest.raises(RuntimeError, match="invalid device ordinal 9"):
        mydev.synchronize(9)
    with pytest.raises(RuntimeError, match="debug_mode"):
        mydev.set_sync_debug_mode("loud")
    with pytest.raises(RuntimeError, match="not a mydev stream"):
        torch.Stream(stream_id=999, device_index=0, device_type=mydev.Stream().device_type).query()
    with pytest.raises(RuntimeError, match="device"):
        mydev.Stream(0).record_event().record(mydev.Stream(1))


def test_queued_error_of_a_side_stream_surfaces_on_another():
    logits, target = torch.zeros(1, 3, device="mydev"), torch.tensor([3], device="mydev")
    with busy(mydev.Stream()) as side:
        loss = F.cross_entropy(logits, target)
    mydev.current_stream().wait_stream(side)
    with pytest.raises(IndexError, match="cross_entropy: target 3"):
        loss.item()


def test_execute_on_streams_forks_and_joins():
    def scaled(factor):
        mydev._sleep(20_000_000)
        return mydev.current_stream(), x.clone().fill_(factor), x.clone()

    x, streams = torch.zeros(4, device="mydev"), [mydev.Stream(), mydev.Stream()]
    mydev._sleep(50_000_000)
    x.fill_(1)
    results = mydev.execute_on_streams(streams, scaled, [2, 3])
    found = [(stream, a.tolist(), b.tolist()) for stream, a, b in results]
    assert found == [(streams[0], [2] * 4, [1] * 4), (streams[1], [3] * 4, [1] * 4)]
    with pytest.raises(ValueError, match="each input must have 2 items"):
        mydev.execute_on_streams(streams, scaled, [2])
