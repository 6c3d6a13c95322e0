"""Mixed work with varying shapes, streams and failing allocations leaks nothing."""

import gc
import random
import resource
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import mydev


def train(rng):
    x = torch.randn(rng.randint(1, 64), rng.randint(1, 3000), device="mydev", requires_grad=True)
    logits = F.dropout(F.rms_norm(x, x.shape[1:]), 0.1)
    F.cross_entropy(logits, x.argmax(1)).backward()
    assert x.grad.isfinite().all()


def convolve(rng):
    # Few shapes, since oneDNN keeps a compiled kernel for each on the host.
    x = torch.ones(rng.choice([2, 4]), 3, 16, rng.choice([8, 16]), device="mydev")
    assert F.conv2d(x, torch.ones(8, 3, 3, 3, device="mydev")).max().item() == 27


def transfer(rng):
    size, value = int(2 ** rng.uniform(0, 21)), rng.randrange(100)
    x = torch.full((size,), value, dtype=torch.int32).to("mydev", non_blocking=True)
    back = x.to(f"mydev:{1 - x.device.index}").to(x.device).to("cpu", non_blocking=True)
    mydev.current_stream().synchronize()
    assert back[-1] == value


def hand_over(rng):
    x, side = torch.ones(rng.randint(1, 500_000), device="mydev"), mydev.Stream()
    side.wait_stream(mydev.current_stream())
    x.record_stream(side)
    with side:
        mydev._sleep(rng.randrange(50_000))
        y = x.clone()
        del x
        torch.zeros(len(y), device="mydev")
        assert y[-1].item() == 1


def resize(rng):
    x = torch.arange(rng.randint(1, 9000), device="mydev")
    assert torch.cat([x, x], out=x.new_empty(0)).resize_(rng.randint(1, 10**6))[0].item() == 0


def fail(rng):
    with pytest.raises(IndexError):
        F.cross_entropy(
            torch.ones(1, 2, device="mydev"), torch.full((1,), 2, device="mydev")
        ).item()


def replay(rng):
    x, graph = torch.ones(rng.randint(1, 9000), device="mydev"), mydev.Graph()
    with mydev.graph(graph):
        y = x.add_(1) * 2
    graph.replay()
    assert y[0].item() == 4


def settled_bytes():
    """The process's memory once the caches are empty."""
    gc.collect()
    for device in range(2):
        mydev.synchronize(device)
    mydev.empty_cache()
    torch.accelerator.empty_host_cache()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.mark.parametrize("steps", [1000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_soak(steps):
    rng, failures, samples = random.Random(0), 0, []
    kinds = [train, convolve, transfer, hand_over, resize, fail, replay]
    settled_bytes()
    before = [(mydev.memory_allocated(i), mydev.memory_reserved(i)) for i in range(2)]

    for step in range(1, steps + 1):
        device = rng.randrange(2)
        if rng.random() < 0.05:
            # Room for so little more that some allocation within the step fails.
            mydev.empty_cache()
            room = mydev.memory_reserved(device) + rng.choice([0, 2, 4]) * 2**20
            mydev.set_per_process_memory_fraction(room / mydev.mem_get_info(device)[1], device)
        try:
            with mydev.stream(rng.choice([mydev.default_stream, mydev.Stream])(device)):
                rng.choice(kinds)(rng)
        except torch.OutOfMemoryError:
            failures += 1
        finally:
            mydev.set_per_process_memory_fraction(1.0, device)
        if step % (steps // 10) == 0:
            samples.append(settled_bytes())

    print(f"{failures} failed allocations; MiB: {[round(s / 2**20) for s in samples]}")
    assert failures > steps / 200
    assert [(mydev.memory_allocated(i), mydev.memory_reserved(i)) for i in range(2)] == before
    if steps > 10_000:  # A short run is all warm-up.
        assert min(samples[-3:]) - min(samples[1:4]) < 8 * 2**20
