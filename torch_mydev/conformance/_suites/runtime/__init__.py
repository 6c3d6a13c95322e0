"""The contract that torch's databases leave out. Each module registers its checks with `check`."""

import importlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar
from unittest import SkipTest

import torch

from torch_mydev.conformance._judging import snapshots
from torch_mydev.conformance._judging.run import Run
from torch_mydev.conformance._judging.tolerances import Tolerance
from torch_mydev.conformance._judging.values import difference
from torch_mydev.conformance._suites import Entry

Check = TypeVar("Check", bound=Callable[..., None])

_TOPICS = ("copies", "streams", "events", "generators", "saving", "pinning", "autocast", "devices")
_entries: dict[str, Entry] = {}

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
DTYPES = (
    *(torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(*FLOAT8, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex32, torch.complex64, torch.complex128),
)


def entries() -> dict[str, Entry]:
    for topic in _TOPICS:
        importlib.import_module(f"{__name__}.{topic}")
    return _entries


def check(
    dtypes: Iterable[torch.dtype] | None = None,
    *,
    accelerator_only: bool = True,
    needs: Iterable[torch.dtype] | None = None,
) -> Callable[[Check], Check]:
    """Registers function(run), or function(run, dtype), under its module's name and its own.

    `needs` are the dtypes that it puts on the device besides its own; float32 if it has none.
    """
    if needs is None:
        needs = [torch.float32] if dtypes is None else []

    def register(function: Check) -> Check:
        topic = function.__module__.rpartition(".")[2]

        def run_check(run: Run, dtype: torch.dtype | None) -> None:
            if accelerator_only and run.device.type == "cpu":
                raise SkipTest("the CPU is not an accelerator")
            run.require(*needs)
            run.step(topic)
            function(run) if dtype is None else function(run, dtype)

        _entries[f"{topic}.{function.__name__}"] = Entry(run_check, dtypes)
        return function

    return register


def counting(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    """A CPU tensor of small whole numbers, which every dtype but bool holds exactly."""
    numbers = (torch.arange(torch.Size(shape).numel()) * 3 % 8).view(shape).double()
    return (torch.complex(numbers, 7 - numbers) if dtype.is_complex else numbers).to(dtype)


def expect_same(
    run: Run,
    what: str,
    actual: torch.Tensor,
    expected: torch.Tensor,
    *,
    on: torch.device | str | None = None,
    exact: bool = True,
) -> None:
    """`actual` is on the device, or on `on`, with the layout, dtype, shape and values expected."""
    device = run.device if on is None else torch.device(on)
    run.expect(actual.device == device, f"{what} is on {actual.device}, and should be on {device}")
    (ours,), (theirs,) = snapshots.take(actual), snapshots.take(expected)
    run.expect(ours.traits == theirs.traits, f"{what} is {ours.traits}, not {theirs.traits}")
    assert ours.values is not None and theirs.values is not None
    tolerance = Tolerance() if exact else Tolerance().for_dtype(expected.dtype)
    fault = difference(ours.values, theirs.values, tolerance)
    run.expect(fault is None, f"in {what}, {fault}")


def device_function(run: Run, name: str) -> Any:
    """Of the device's module, such as torch.cuda."""
    module = torch.get_device_module(run.device)
    if not hasattr(module, name):
        raise NotImplementedError(f"torch.{run.device.type} has no {name}")
    return getattr(module, name)


def second_device(run: Run) -> torch.device:
    count = device_function(run, "device_count")()
    if count < 2:
        raise SkipTest("it needs two devices")
    return torch.device(run.device.type, (run.device.index + 1) % count)


def slow_fill(tensor: torch.Tensor, value: float) -> None:
    """Queues enough work before the fill that a missing wait is likely to show."""
    filler = torch.empty(1 << 22, device=tensor.device)
    twin = torch.empty_like(filler)
    for _ in range(8):
        twin.copy_(filler.fill_(value))
    tensor.fill_(value)
