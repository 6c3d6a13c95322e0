from pathlib import Path

import pytest

from support import run_python, run_tests

NEEDS = {"portable": "", "avx2": "avx2", "avx512": "avx512vl"}
KERNELS = "attention batch_norm convolution dropout foreach matmul max_pool recurrent"
NAME = "import torch, torch_mydev; print(torch.mydev.get_device_name())"


def supported():
    flags = Path("/proc/cpuinfo").read_text()
    return [name for name, flag in NEEDS.items() if flag in flags]


def test_best_set_is_the_default():
    assert f"({supported()[-1]})" in run_python(NAME, MYDEV_HOST_ISA="").stdout


# The rest of the suite runs on the best one.
@pytest.mark.parametrize("name", supported()[:-1])
def test_kernels_are_right_on_each_lesser_set(name):
    assert f"({name})" in run_python(NAME, MYDEV_HOST_ISA=f" {name.upper()}\r").stdout
    kernels = ["tests/autograd/test_cross_entropy.py", "tests/autograd/test_rms_norm.py"]
    kernels += [f"tests/driver/test_{kernel}.py" for kernel in KERNELS.split()]
    run_tests(*kernels, MYDEV_HOST_ISA=name)


def test_unknown_set_is_named():
    assert 'MYDEV_HOST_ISA="sse9"' in run_python(NAME, check=False, MYDEV_HOST_ISA="sse9").stderr
