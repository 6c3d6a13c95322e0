"""A suite written on torch's own test framework runs on mydev, with no word of mydev in it."""

import re
import sys

import pytest

from support import run

SUITE = """
import torch
from torch.testing._internal.common_device_type import (
    deviceCountAtLeast, dtypes, instantiate_device_type_tests, ops,
)
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db, modules
from torch.testing._internal.common_optimizers import optim_db, optims
from torch.testing._internal.common_utils import TestCase, run_tests

class TestIt(TestCase):
    @dtypes(torch.float16, torch.int32)
    def test_plain(self, device, dtype):
        print("ran on", device)
        self.assertEqual(torch.ones(3, device=device, dtype=dtype).sum().item(), 3)

    @deviceCountAtLeast(2)
    def test_two(self, devices):
        self.assertEqual(torch.ones(1, device=devices[0]).to(devices[1]).device.index, 1)

    @ops([op for op in op_db if op.name == "mm"], allowed_dtypes=[torch.float32])
    def test_op(self, device, dtype, op):
        for sample in op.sample_inputs(device, dtype):
            a, b = sample.input, sample.args[0]
            self.assertEqual(op(a, b), a.cpu() @ b.cpu())

    @modules([m for m in module_db if m.name == "nn.ReLU"], allowed_dtypes=[torch.float32])
    def test_module(self, device, dtype, module_info, training):
        x = torch.tensor([-1.0, 2.0], device=device)
        self.assertEqual(module_info.module_cls()(x).tolist(), [0, 2])

    @optims([o for o in optim_db if o.name == "SGD"])
    def test_optim(self, device, dtype, optim_info):
        weight = torch.ones(1, device=device, requires_grad=True)
        weight.sum().backward()
        optim_info.optim_cls([weight], lr=0.25).step()
        self.assertEqual(weight.item(), 0.75)

    def test_fails(self, device):
        self.assertEqual(torch.ones(1, device=device), torch.zeros(1, device=device))

instantiate_device_type_tests(TestIt, globals())

if __name__ == "__main__":
    run_tests()
"""


@pytest.mark.parametrize(
    ("runner", "summary"),
    [
        ([], r"Ran 7 tests(?s:.*)FAILED \(failures=1\)"),
        (["-m", "pytest", "-s"], "1 failed, 6 passed"),
    ],
)
def test_torch_generates_and_runs_classes_for_mydev(tmp_path, runner, summary):
    (tmp_path / "test_it.py").write_text(SUITE)
    result = run(
        [sys.executable, *runner, "test_it.py"],
        check=False,
        cwd=tmp_path,
        CI="",  # With it, torch's runner wants to write the reports of torch's own CI.
        MYDEV_AUTOLOAD=1,
        PYTORCH_TESTING_DEVICE_ONLY_FOR="mydev",
    )
    printed = result.stdout + result.stderr
    assert re.search(summary, printed), printed
    assert re.findall(r"ran on (\S+)", printed) == ["mydev:0"] * 2
