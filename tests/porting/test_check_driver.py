import sys

import pytest
from porting.planting import CHECKS, Planted

from support import ROOT, run
from support.drivers import build_driver
from torch_mydev._tools.porting.driver_check import check_driver, check_slots


def command(*arguments):
    return run([sys.executable, "-m", "torch_mydev", "check-driver", *arguments], check=False)


def test_host_driver_keeps_the_contract_in_float32(tmp_path):
    outcomes = list(check_driver(Planted(tmp_path).library, 60, ["*/float32", "random_mask"]))
    assert [each for each in outcomes if each.verdict not in ("ok", "absent")] == []
    passed = {each.check for each in outcomes if each.verdict == "ok"}
    assert passed >= {"large copies", "queued failure", "launch leaks", "matmul", "random_mask"}


@pytest.mark.slow
def test_host_driver_keeps_all_of_the_contract():
    process = command(" Host")
    assert process.returncode == 0, process.stdout
    assert "skipped" not in process.stdout


# Each slot's fault in faults.h, and the check that finds it.
FAULTS = {
    "copy_to_device": ("upload_aligned", "unaligned_uploads"),
    "stream_wait_event": ("ignore_event", "event_orders_streams"),
    "event_query": ("always_done", "event_waits"),
    "event_elapsed": ("elapsed_seconds", "event_times"),
    "last_error": ("one_message", "out_of_memory"),
    "buffer_map": ("map_aborts", "mapping"),
    "pinned_create": ("pinning_hangs", "pinned_memory"),
    "fill": ("fill_one_short", "fills"),
    "buffer_wrap": ("wrap_other_memory", "wrapping"),
}


def test_each_planted_fault_is_laid_at_its_slot(tmp_path):
    change = "; ".join(f"table.{slot} = {fault}" for slot, (fault, _) in FAULTS.items())
    library = build_driver(tmp_path, change)
    messages = [
        check_slots(CHECKS[check], library, 1 if fault == "pinning_hangs" else 30).message
        for fault, check in FAULTS.values()
    ]
    assert [message.split(":")[0] for message in messages] == list(FAULTS), messages
    assert "buffer_map: the process died in it (Aborted)" in messages
    assert "pinned_create: it is still not done after 1 s" in messages


@pytest.mark.parametrize(
    ("change", "slot"),
    [
        ("table.stream_synchronize = never_wait", "stream_synchronize"),
        ("table.event_record = 0", "event_record"),
        ("table.abi_major = 7", "abi_major"),
    ],
)
def test_a_basic_fault_is_the_only_one_named(tmp_path, change, slot):
    outcomes = check_driver(build_driver(tmp_path, change), 30)
    assert [each.message.split(":")[0] for each in outcomes if each.verdict != "ok"] == [slot]


def test_what_is_no_driver_is_named(tmp_path):
    (outcome,) = check_driver(ROOT / "LICENSE", 30)
    assert "can't be loaded" in outcome.message
    missing = command(tmp_path / "none.so")
    assert (missing.returncode, "there is no file" in missing.stderr) == (2, True)
