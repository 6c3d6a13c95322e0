import re
import sys

import pytest

from support import ROOT, run

CONFTEST = "import torch\nassert torch.cuda.is_available()\n"
SUITE = """
import pytest, torch

kept = []

def test_fixture(mydev):
    x = torch.ones(1, device=mydev)
    assert x.is_mydev and x.device.type == mydev.type

@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda():
    assert torch.ones(1).cuda().is_cuda

def test_sanitizer_fails(mydev):
    torch.empty(1, device=mydev).sum()

@pytest.mark.mydev_memory("1 MiB")
@pytest.mark.parametrize("size", [1 << 18, 1 << 19], ids=["fits", "fails"])
def test_budget(mydev, size):
    torch.zeros(size, device="mydev:1")
    torch.mydev.reset_peak_memory_stats(1)

@pytest.mark.mydev_memory("lots")
def test_bad_marker_fails():
    pass

def test_with_a_tensor_fails(mydev):
    x = torch.zeros(1024, device=mydev)
    assert x is None

@pytest.mark.mydev_no_leaks
@pytest.mark.parametrize("leaks", [True, False], ids=["fails", "cycle"])
def test_leak(mydev, leaks):
    holder = kept if leaks else []
    holder += [torch.zeros(8, device=mydev), holder]

@pytest.mark.mydev_no_sync(allow=1)
@pytest.mark.parametrize("count", [1, 3], ids=["once", "fails"])
def test_waits(mydev, count):
    for _ in range(count):
        torch.ones(2, device=mydev).sum().item()

@pytest.mark.mydev_no_leaks
def test_own_error_fails(mydev):
    raise ValueError("the test's own")
"""


def run_pytest(folder, *options):
    command = [sys.executable, "-m", "pytest", "-rA", "--strict-markers", *options]
    return run(command, check=False, cwd=folder, PYTHONPATH=ROOT).stdout


@pytest.mark.parametrize("workers", ["0", "2"])
def test_options_fixture_and_markers(tmp_path, workers):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_it.py").write_text(SUITE)
    printed = run_pytest(tmp_path, "--mydev-as-cuda", "--mydev-sanitize", "-n", workers)
    verdicts = re.findall(r"^(PASSED|FAILED) test_it.py::(\S+)", printed, re.MULTILINE)
    assert len(verdicts) == 12, printed
    assert all((verdict == "FAILED") == ("fails" in name) for verdict, name in verdicts), printed
    for message in (
        "never written",
        "used 2.0 MiB (2,097,152 bytes) on mydev:1, which is over its budget of 1.0 MiB",
        "'lots' is not a size",
        "leaked 512 B on mydev:0",
        "3  item(), at",
        "ValueError: the test's own",
    ):
        assert message in printed


def test_the_plain_option_gives_only_the_device(tmp_path):
    (tmp_path / "test_it.py").write_text(SUITE)
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --mydev\n")
    assert "2 passed, 1 skipped" in run_pytest(tmp_path, "-k", "fixture or cuda or sanitizer")


def test_it_does_nothing_until_it_is_asked(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import sys, pytest\n"
        "@pytest.mark.mydev_no_sync\n"
        "def test_imports(): assert not {'torch', 'torch_mydev'} & set(sys.modules)\n"
        "def test_fixture(mydev): pass\n"
    )
    assert "1 passed, 1 skipped" in run_pytest(tmp_path)
