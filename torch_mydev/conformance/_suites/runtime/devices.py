"""Which devices may meet in one op, by CUDA's rules, and the current device."""

from collections.abc import Callable

import torch

from torch_mydev.conformance._judging.run import Run
from torch_mydev.conformance._suites.runtime import check, counting, expect_same, second_device

_BINARY: dict[str, Callable[[torch.Tensor, torch.Tensor], object]] = {
    "add": torch.add,
    "add_": lambda a, b: a.clone().add_(b),
    "mm": torch.mm,
    "dot": lambda a, b: torch.dot(a[0], b[0]),
    "cat": lambda a, b: torch.cat([a, b]),
    "where": lambda a, b: torch.where(a > 0, a, b),
    "gather": lambda a, b: a.gather(0, b.long() % 2),
    "neg with out=": lambda a, b: torch.neg(a, out=b.clone()),
    "cross_entropy": torch.nn.functional.cross_entropy,
}


def _expect_no_mixing(run: Run, first: torch.device, second: torch.device) -> None:
    host = counting(torch.float32, 2, 2)
    for name, op in _BINARY.items():
        a, b = host.to(first), host.to(second)
        op(a, a), op(b, b)
        with run.expect_error(f"{name} of {first} and {second}", RuntimeError, "(?i)device"):
            op(a, b)


@check(needs=[torch.float32, torch.int64, torch.bool])
def cpu_and_device(run: Run) -> None:
    _expect_no_mixing(run, run.device, torch.device("cpu"))
    _expect_no_mixing(run, torch.device("cpu"), run.device)


@check(needs=[torch.float32, torch.int64, torch.bool])
def two_devices(run: Run) -> None:
    _expect_no_mixing(run, run.device, second_device(run))


@check()
def cpu_scalars(run: Run) -> None:
    host, scalar = counting(torch.float32, 4), torch.tensor(2.0)
    there = host.to(run.device)
    expect_same(run, "a product with a 0-d CPU tensor", there * scalar, host * 2)
    expect_same(run, "a difference from a 0-d CPU tensor", scalar - there, 2 - host)
    with run.expect_error("writing to a 0-d CPU tensor", RuntimeError):
        scalar.add_(there[0])


@check(needs=[torch.float32, torch.int64])
def cpu_indices(run: Run) -> None:
    host, indices = counting(torch.float32, 4), torch.tensor([3, 0])
    expect_same(run, "a tensor at CPU indices", host.to(run.device)[indices], host[indices])
    there = indices.to(run.device)
    with run.expect_error("a CPU tensor at device indices", RuntimeError):
        host[there]


@check()
def numpy(run: Run) -> None:
    there = torch.ones(2).to(run.device)
    with run.expect_error("numpy()", TypeError):
        there.numpy()


@check()
def current_device(run: Run) -> None:
    other, first = second_device(run), torch.accelerator.current_device_index()
    with torch.accelerator.device_index(other.index):
        made = torch.ones(2, device=run.device.type)
    expect_same(run, "a tensor made with no index", made, torch.ones(2), on=other)
    expect_same(run, "a result away from the current device", made + made, 2 * made.cpu(), on=other)
    run.expect(torch.accelerator.current_device_index() == first, "the current device has changed")


@check()
def index_out_of_range(run: Run) -> None:
    missing = torch.device(run.device.type, torch.accelerator.device_count())
    with run.expect_error(f"making a tensor on {missing}", Exception):
        torch.empty(2, device=missing)
