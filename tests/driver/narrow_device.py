"""test_capabilities.py runs these on a driver with the limits of support/limits.h."""

import pytest
import torch
import torch.nn.functional as F

from support import assert_same_as_cpu, launches

LACKING = {torch.float64, torch.complex128, torch.int8, torch.float8_e5m2}


def test_a_dtype_that_it_lacks_is_refused_by_name():
    x = torch.ones(2, device="mydev")
    for make in (
        x.double,
        lambda: torch.empty(2, dtype=torch.float64, device="mydev"),
        lambda: torch.ones(2, dtype=torch.float64).mydev(),
        lambda: x.sum(dtype=torch.float64),
        lambda: x.float_power(2),
    ):
        with pytest.raises(
            TypeError, match=r"mydev:0 does not support float64; its dtypes .*float32"
        ):
            make()
    assert (x * 0.5).tolist() == [0.5, 0.5]


def test_torch_lists_its_dtypes():
    def listed(device):
        return set(torch.accelerator.get_device_capability(device)["supported_dtypes"])

    assert listed(0).isdisjoint(LACKING)
    assert listed(1) >= {torch.bool, torch.complex64, torch.float8_e4m3fn, torch.uint16}


def test_no_buffer_is_larger_than_the_largest():
    assert (
        torch.zeros(8 << 20, dtype=torch.uint8, device="mydev").sum(dtype=torch.uint8).item() == 0
    )
    assert torch.ones(3 << 20, dtype=torch.uint8, device="mydev")[-1].item() == 1
    with pytest.raises(torch.OutOfMemoryError, match=r"largest allocation is 8\.00 MiB"):
        torch.empty((8 << 20) + 1, dtype=torch.uint8, device="mydev")


def test_allocations_are_aligned():
    tensors = [torch.empty(size, device="mydev") for size in (1, 300, 5, 2000, 7)]
    assert [tensor.data_ptr() % 4096 for tensor in tensors] == [0] * 5


def test_free_memory_is_the_drivers():
    assert torch.mydev.mem_get_info()[0] == 5


@pytest.mark.parametrize(("source", "copies"), [(0, ["DtoH", "HtoD"]), (1, ["DtoD"])])
def test_a_copy_to_no_peer_goes_through_the_host(source, copies):
    assert torch.mydev.can_device_access_peer(source, 1 - source) == (copies == ["DtoD"])
    x = torch.arange(4.0).mydev(source)
    with launches() as names:
        y = x.mydev(1 - source)
    assert (names, y.tolist()) == ([f"Memcpy {copy}" for copy in copies], [0, 1, 2, 3])


def test_workspace_comes_from_the_cache_and_goes_back():
    assert_same_as_cpu(lambda x: F.rms_norm(x, [8]), torch.randn(4, 8, requires_grad=True))
    x = torch.randn(4, 8, device="mydev")
    before = torch.mydev.memory_allocated()
    torch.mydev.reset_peak_memory_stats()
    F.rms_norm(x, [8])
    assert torch.mydev.max_memory_allocated() >= before + (1 << 20)
    assert torch.mydev.memory_allocated() == before


def test_only_an_event_with_timing_is_a_timed_one():
    event = torch.mydev.Event()
    event.record()
    event.synchronize()
    with pytest.raises(RuntimeError, match="it failed"):
        torch.mydev.Event(enable_timing=True).record()


def test_a_permanent_error_ends_all_use():
    from torch_mydev import _C

    x = torch.ones(2, device="mydev")
    for use in (lambda: torch.mydev._sleep(1000), lambda: x + 1, x.cpu, torch.mydev.synchronize):
        with pytest.raises(
            torch.AcceleratorError, match=r"it failed\. The device can't be used again"
        ):
            use()
    assert _C.clear_fault()
