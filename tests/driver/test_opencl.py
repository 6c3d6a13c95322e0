"""The OpenCL driver. The slow tests need a platform; with PoCL they get two devices."""

import sys

import pytest

from support import ROOT, run, run_python, run_tests
from support.conformance import conformance

OPENCL = {"MYDEV_DRIVER": "opencl", "POCL_DEVICES": "pthread pthread"}


def test_without_opencl_there_is_no_device_and_the_error_says_what_to_install(tmp_path):
    code = """
        import pytest, torch, torch_mydev
        assert not torch.mydev.is_available()
        pytest.raises(RuntimeError, torch.ones(2).mydev).match("apt install pocl-opencl-icd")
    """
    run_python(code, MYDEV_DRIVER=" OpenCL", OCL_ICD_VENDORS=tmp_path)


@pytest.mark.slow
def test_keeps_the_contract():
    kernels = "gather/int32,scatter_add/float32,sort/float32,avg_pool2d*/float32"
    run([sys.executable, "-m", "torch_mydev", "check-driver", "opencl", "-k", kernels], **OPENCL)


@pytest.mark.slow
def test_models_and_ops_run_on_its_kernels_alone():
    run_tests("tests/driver/on_kernels_alone.py", MYDEV_FALLBACK="error", **OPENCL)


@pytest.mark.slow
def test_unknown_platform_is_named():
    process = run_python("import torch_mydev", check=False, MYDEV_OPENCL_PLATFORM="none", **OPENCL)
    assert "is part of no platform's name; there are: " in process.stderr


@pytest.mark.slow
def test_each_kernel_of_an_mlp_is_compared():
    code = """
        import copy, sys, torch, torch_mydev
        sys.path.append("tests")
        from support.comparing import compared
        from torch import nn

        torch.manual_seed(0)
        start = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
        x, target = torch.randn(64, 784), torch.randint(10, (64,))

        def train(device):
            model, losses = copy.deepcopy(start).to(device), []
            optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=1e-3)
            for _ in range(4):
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(x.to(device)), target.to(device))
                loss.backward()
                optimizer.step()
                losses.append(loss.detach().cpu())
            return losses, [parameter.detach().cpu() for parameter in model.parameters()]

        torch.testing.assert_close(train("mydev"), train("cpu"))
        expected = {"addmm", "mm", "relu", "sum.dim_IntList", "cross_entropy_loss backward"}
        assert expected <= set(compared)
    """
    assert run_python(code, MYDEV_FALLBACK="error", MYDEV_COMPARE=1, **OPENCL).stderr == ""


@pytest.mark.slow
def test_odd_numbers_get_the_cpus_errors():
    code = """
        import pytest, torch, torch_mydev
        x, two = torch.ones(2, 2, device="mydev"), torch.tensor(2)
        for call in (lambda: x.addcdiv(two, two), lambda: x.addmm(x, x, alpha=1e300)):
            pytest.raises(RuntimeError, call)
        assert (x * torch.inf).addmm(x, x, beta=1e-50).tolist() == [[2, 2], [2, 2]]
    """
    run_python(code, **OPENCL)


@pytest.mark.slow
def test_a_forked_child_gets_an_error_and_no_hang():
    code = """
        import os, torch, torch_mydev
        if os.fork() == 0:
            torch.ones(2, device="mydev")
        else:
            os.wait()
    """
    assert "use the 'spawn' start method" in run_python(code, timeout=60, **OPENCL).stderr


@pytest.mark.slow
def test_cross_entropy_in_all_its_forms():
    run_tests("tests/autograd/test_cross_entropy.py", **OPENCL)


@pytest.mark.slow
def test_its_runtime_conforms(tmp_path):
    process, _ = conformance(tmp_path, "--quick", "--suite", "runtime", **OPENCL)
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.slow
def test_what_a_decomposition_would_get_wrong_goes_over_the_bridge():
    code = """
        import pytest, torch, torch_mydev, torch.nn.functional as F
        from support import assert_same_as_cpu

        x, index = torch.ones(2, 2, device="mydev"), torch.tensor([1, 0], device="mydev")
        assert (x[0, 0].bool() + x[0, 0].bool()).item() is True
        assert x.addmm(x * torch.nan, x, alpha=0).tolist() == x.tolist()
        assert_same_as_cpu(lambda x: F.interpolate(x, scale_factor=2.2), torch.rand(1, 1, 4, 4))
        assert x.to_sparse_csr().neg().to_dense().tolist() == (-x).tolist()
        for words, call in {
            "Sizes of tensors must match": lambda: torch.cat([x, x[:, :1]]),
            "between 0 and 1": lambda: F.binary_cross_entropy(x / 2, x * 2),
            "out of bounds": lambda: x.index_add(0, index - 1, x).cpu(),
            "shape": lambda: x.index_add(0, index, x[:, :1]),
            "single memory location": lambda: x.index_put_([index], x),
            "not implemented for": lambda: F.gelu(index),
            "Long": lambda: F.nll_loss(x, index.int()),
        }.items():
            pytest.raises((RuntimeError, IndexError), call).match(words)
    """
    run_python(code, cwd=ROOT / "tests", **OPENCL)


@pytest.mark.slow
def test_large_values_neither_overflow_nor_miss_their_limit():
    code = """
        import torch, torch_mydev, torch.nn.functional as F
        from support import assert_same_as_cpu

        x = torch.tensor([-1e30, -1e10, -100, 100, 1e10, 1e25])
        assert_same_as_cpu(lambda x: F.gelu(x[1:-1], approximate="tanh"), x)
        assert_same_as_cpu(lambda x: x.std(), x)
        assert_same_as_cpu(lambda x: x.cumprod(0), torch.ones(2**20))
        masked = torch.full((1, 3, 4, 4), -torch.inf).to(memory_format=torch.channels_last)
        for dilation in (1, 2):
            assert_same_as_cpu(lambda x: F.max_pool2d_with_indices(x, 3, 2, 1, dilation), masked)
        assert_same_as_cpu(lambda x: x.half() >= 1e5, x)
        assert_same_as_cpu(lambda x: x.half() == 1e5, x)
    """
    run_python(code, cwd=ROOT / "tests", **OPENCL)


@pytest.mark.slow
def test_full_check_of_every_kernel():
    run([sys.executable, "-m", "torch_mydev", "check-driver", "opencl"], **OPENCL)


@pytest.mark.slow
def test_full_quick_conformance(tmp_path):
    process, _ = conformance(tmp_path, "--quick", **OPENCL)
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.slow
def test_full_oclgrind_finds_no_breach_of_the_specification(tmp_path):
    """It simulates OpenCL 1.2, and checks each call of the API and each access to memory."""
    log = tmp_path / "oclgrind.log"
    checks = {"OCLGRIND_CHECK_API": 1, "OCLGRIND_DATA_RACES": 1, "OCLGRIND_LOG": log}
    run_tests(
        *("tests/driver/on_kernels_alone.py", "-k", "not large and not beams and not loss"),
        OCL_ICD_VENDORS="/usr/lib/oclgrind/liboclgrind-rt-icd.so",
        MYDEV_DRIVER="opencl",
        MYDEV_FALLBACK="error",
        **checks,
    )
    assert log.read_text() == ""
