import re

import pytest

from support import ROOT, run, run_python, run_tests
from support.conformance import conformance
from support.drivers import MINIMAL, VERSION_1_0, build_driver
from torch_mydev._backend import build

TRY_THEN_RECOVER = """
    import os, torch, torch_mydev
    try:
        torch_mydev.activate()
    except (RuntimeError, ValueError) as error:
        print(error)
    assert not hasattr(torch, "mydev")
    del os.environ["MYDEV_DRIVER"]
    torch_mydev.activate()
    assert torch.ones(2, device="mydev").sum().item() == 2
"""


def failure_of(driver):
    return run_python(TRY_THEN_RECOVER, MYDEV_ACTIVATE=0, MYDEV_DRIVER=driver).stdout


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("table.abi_major = 7", "has ABI version 7.1, but this runtime has 1.1"),
        ("table.event_query = 0; table.copy_to_host = 0", "slots NULL: copy_to_host, event_query"),
        ("table.kernel_launch = 0", "slots NULL: kernel_launch"),
        ("table.size = 24", "size as 24 bytes"),
        ("return NULL", "returned NULL"),
    ],
)
def test_unfit_driver_is_named_and_leaves_torch_unchanged(tmp_path, change, message):
    driver = build_driver(tmp_path, change)
    printed = failure_of(driver)
    assert message in printed
    assert str(driver) in printed


def test_missing_file_is_named(tmp_path):
    assert f"there is no file {tmp_path}/none.so" in failure_of(tmp_path / "none.so")


def test_file_that_is_no_library_is_named():
    assert "LICENSE can't be loaded" in failure_of(ROOT / "LICENSE")


def test_library_that_is_no_driver_is_named(tmp_path):
    run(["cc", "-shared", "-xc", "/dev/null", "-o", tmp_path / "empty.so"])
    assert "does not export mydev_get_driver()" in failure_of(tmp_path / "empty.so")


def test_driver_of_a_later_minor_version_loads_by_relative_path(tmp_path):
    driver = build_driver(tmp_path, 'table.abi_minor = 9; table.name = "later"')
    code = "import torch_mydev._C as C; print(C.driver_name())"
    assert run_python(code, cwd=tmp_path, MYDEV_DRIVER=driver.name).stdout == "later\n"


@pytest.mark.slow
def test_driver_with_only_the_required_slots_runs_every_op(tmp_path):
    # The fused ops' tests insist on the driver's kernels, which this one lacks.
    suites = ["tests/bridge", "tests/ops", "tests/runtime/test_generator.py"]
    driver = build_driver(tmp_path, MINIMAL)
    run_tests(*suites, MYDEV_DRIVER=driver)
    options = ["--quick", "--dtype", "float32", "-k", "runtime/,optim/,ops/c*"]
    process, _ = conformance(tmp_path, *options, MYDEV_DRIVER=driver)
    assert process.returncode == 0, process.stdout + process.stderr


def test_host_driver_knows_nothing_of_torch():
    needed = run(["ldd", build.library_of("host")]).stdout
    assert "libstdc++" in needed
    assert not re.search("libtorch|libc10|libpython", needed)


def test_calls_that_the_driver_declines_take_torchs_path(tmp_path):
    code = """
        import torch, torch.nn.functional as F
        from support import assert_same_as_cpu, launches

        def step(x):
            pooled = F.max_pool2d(x, 2).flatten(1)
            logits = F.rms_norm(pooled, [256]).repeat(32, 1) @ pooled.repeat(32, 1).T
            return F.cross_entropy(logits / 100, torch.arange(256, device=x.device))

        with launches() as names:
            assert_same_as_cpu(step, torch.randn(8, 4, 16, 16, requires_grad=True))
        print(*sorted({name for name in names if name.islower() and "::" not in name} - {"fill"}))
    """
    kernels = {
        change: run_python(
            code, cwd=ROOT / "tests", MYDEV_DRIVER=build_driver(tmp_path, change)
        ).stdout.split()
        for change in (
            VERSION_1_0,
            "table.kernel_accepts = decline_all",
            "table.kernel_accepts = decline_backward",
        )
    }
    everything, nothing, forward = kernels.values()
    assert forward == ["cross_entropy_forward", "matmul", "max_pool2d", "rms_norm_forward"]
    assert everything == sorted([*forward, "cross_entropy_backward", "rms_norm_backward"])
    assert nothing == []
