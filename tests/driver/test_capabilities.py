"""What a driver says of its devices, on the host driver with limits put in."""

from support import ROOT, run_python, run_tests
from support.conformance import conformance
from support.drivers import build_driver

NARROW = """table.device_info = narrow_device; table.buffer_create = small_buffer;
    table.memory_free = five_bytes_free; table.last_error = one_message;
    table.kernel_workspace = megabyte_of_workspace; table.kernel_launch = wipe_workspace"""
STRICT = """table.event_create_untimed = host.event_create; table.event_create = no_timed_event;
    table.sleep = sleep_for_good"""


def test_a_narrow_device(tmp_path):
    driver = build_driver(tmp_path, " ".join(f"{NARROW}; {STRICT}".split()))
    run_tests(ROOT / "tests/driver/narrow_device.py", MYDEV_DRIVER=driver)


def test_conformance_reports_a_dtype_that_it_lacks_as_declared(tmp_path):
    driver = build_driver(tmp_path, "table.device_info = narrow_device")
    options = ["--quick", "--jobs", 1, "--dtype", "float32,float64", "-k", "ops/sum/,ops/double/"]
    process, results = conformance(tmp_path, *options, MYDEV_DRIVER=driver)
    assert process.returncode == 0, process.stdout + process.stderr
    assert {case: result["verdict"] for case, result in results.items()} == {
        "ops/sum/float32": "pass",
        "ops/sum/float64": "declared",
        "ops/double/float32": "declared",
        "ops/double/float64": "declared",
    }


def test_with_no_device_the_import_works_and_leaves_the_cpu_usable(tmp_path):
    code = """
        import pytest, torch, torch_mydev
        assert not torch.mydev.is_available() and not torch.accelerator.is_available()
        assert torch.mydev.device_count() == torch.accelerator.device_count() == 0
        for use in (
            lambda: torch.ones(2, device="mydev"),
            lambda: torch.ones(2).mydev(),
            lambda: torch.empty(0, device="mydev:0"),
            lambda: torch.Generator("mydev"),
            torch.mydev.Stream,
            lambda: torch.mydev.synchronize(0),
            torch.mydev.get_device_name,
        ):
            pytest.raises(RuntimeError, use).match("No mydev devices are available.*it failed")

        torch.manual_seed(0)
        model = torch.nn.Linear(2, 2)
        for x in torch.utils.data.DataLoader(torch.ones(4, 2), pin_memory=True):
            torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False).sum().backward()
        torch.optim.Adam(model.parameters()).step()
        with torch.random.fork_rng(), torch.profiler.profile():
            model(x)
    """
    change = "table.init = no_device; table.last_error = one_message"
    run_python(code, MYDEV_DRIVER=build_driver(tmp_path, change))
