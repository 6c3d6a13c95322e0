"""Pinned host memory, and the copies that do not block."""

import torch
from torch.utils.data import DataLoader, TensorDataset

from torch_mydev.conformance._judging.run import Run
from torch_mydev.conformance._suites.runtime import check, counting, expect_same, slow_fill


@check()
def pin_memory(run: Run) -> None:
    host = counting(torch.float32, 3, 4)
    pinned = host.pin_memory()
    expect_same(run, "a pinned copy", pinned, host, on="cpu")
    run.expect(pinned.is_pinned(), "pin_memory() gives a tensor that is not pinned")
    run.expect(pinned[1:].is_pinned(), "a view of a pinned tensor is not pinned")
    run.expect(not host.is_pinned(), "an ordinary tensor counts as pinned")
    run.expect(pinned.pin_memory() is pinned, "a pinned tensor is pinned again")
    run.expect(torch.empty(4, pin_memory=True).is_pinned(), "pin_memory=True does not pin")


@check()
def non_blocking(run: Run) -> None:
    host = counting(torch.float32, 1 << 16)
    slow_fill(torch.empty(1, device=run.device), 0)
    back = host.pin_memory().to(run.device, non_blocking=True).to("cpu", non_blocking=True)
    run.synchronize()
    expect_same(run, "a round trip that does not block", back, host, on="cpu")


@check()
def freed_while_copying(run: Run) -> None:
    pinned = torch.ones(1 << 16).pin_memory()
    slow_fill(torch.empty(1, device=run.device), 0)
    there = pinned.to(run.device, non_blocking=True)
    del pinned
    torch.zeros(1 << 16).pin_memory()  # It would get the same memory.
    expect_same(run, "a copy from pinned memory that was freed", there, torch.ones(1 << 16))


@check()
def pageable_is_read_at_once(run: Run) -> None:
    host = torch.ones(1 << 16)
    slow_fill(torch.empty(1, device=run.device), 0)
    there = host.to(run.device, non_blocking=True)
    host.zero_()
    expect_same(run, "a copy from pageable memory that then changed", there, torch.ones(1 << 16))


@check()
def data_loader(run: Run) -> None:
    host = counting(torch.float32, 4, 3)
    ((batch,),) = DataLoader(TensorDataset(host), batch_size=4, pin_memory=True)
    run.expect(batch.is_pinned(), "DataLoader(pin_memory=True) does not pin")
    expect_same(run, "a batch", batch, host, on="cpu")
