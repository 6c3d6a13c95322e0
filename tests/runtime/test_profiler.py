import json

import pytest
import torch
import torch.nn.functional as F
from torch import mydev
from torch.profiler import ProfilerActivity, profile, schedule

from support.streams import SHORT

BOTH = [ProfilerActivity.CPU, ProfilerActivity.PrivateUse1]


@pytest.fixture(scope="module")
def profiled():
    with profile(activities=BOTH, profile_memory=True) as profiler:
        x = torch.randn(128, 128).mydev().requires_grad_()
        F.cross_entropy(x @ x, torch.arange(128, device="mydev")).backward()
        with mydev.Stream(1):
            mydev._sleep(SHORT)
        x.grad.cumsum(0).cpu()
    return profiler


def test_table_has_device_time_and_memory(profiled):
    rows = {row.key: row for row in profiled.key_averages()}
    for name in (
        "aten::mm",
        "aten::cross_entropy_loss",
        "aten::copy_",
        "Memcpy HtoD",
        "Memcpy DtoH",
    ):
        assert rows[name].device_time_total > 0, name
    assert rows["mydev::matmul"].count == 3
    assert rows["aten::mm"].device_time_total == pytest.approx(
        rows["mydev::matmul"].device_time_total
    )
    assert rows["mydev::cumsum"].device_time_total > 0  # A bridged op.
    assert rows["mydev::sleep"].device_time_total >= SHORT / 1e3
    assert rows["aten::mm"].device_memory_usage == 3 * 128 * 128 * 4
    table = profiled.key_averages().table(sort_by="self_device_time_total")
    assert "Self MYDEV" in table
    assert "MYDEV Mem" in table


def test_chrome_trace_has_a_track_for_each_stream(profiled, tmp_path):
    profiled.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    first = {}
    for event in sorted(events, key=lambda event: event.get("ts", 0)):
        first.setdefault(event.get("name"), event)
    kernel, op, sleep = first["mydev::matmul"], first["aten::mm"], first["mydev::sleep"]
    assert (kernel["cat"], kernel["pid"], kernel["tid"]) == ("kernel", 0, 0)
    assert kernel["args"]["External id"] == op["args"]["External id"]
    assert (sleep["pid"], sleep["tid"] > 0) == (1, True)
    assert first["Memcpy HtoD"]["args"]["bytes"] == 128 * 128 * 4
    assert first["Memcpy HtoD"]["ts"] < kernel["ts"] < first["mydev::cross_entropy_backward"]["ts"]
    assert any(e["args"]["Device Id"] == 0 for e in events if e.get("name") == "[memory]")


def test_schedule_records_only_the_active_steps():
    counts, x = [], torch.ones(2, device="mydev")

    def count(profiler):
        counts.append(sum(event.name == "mydev::sin" for event in profiler.events()))

    with profile(schedule=schedule(wait=1, warmup=1, active=2), on_trace_ready=count) as profiler:
        for _ in range(8):
            x.sin()
            profiler.step()
    assert counts == [2, 2]


def test_cpu_profile_has_no_device_activity():
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        torch.ones(2, device="mydev").sin()
    assert not any(event.name.startswith("mydev") for event in profiler.events())


def test_autograd_profiler_has_device_time():
    x = torch.ones(256, 256, device="mydev")
    with torch.autograd.profiler.profile(use_device="mydev") as profiler:
        x @ x
    assert {row.key: row for row in profiler.key_averages()}["aten::mm"].device_time_total > 0
