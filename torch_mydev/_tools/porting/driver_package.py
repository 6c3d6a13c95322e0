"""The files of a vendor's package: the starter driver, and a little Python on top of this one."""

from torch_mydev._backend import recipe

_FILES = {
    "README.md": """\
# torch-@name@

A PyTorch backend for `torch.device("@name@")`, on top of torch-mydev. Install that first.

```sh
python -m pip install --editable '.[test]'
python -m torch_@name@ demo
.ci/run
```

The driver is `torch_@name@/driver/`, where each line to replace is marked `PORT`. An import
compiles what has changed. Ops that it has no kernel for run on the CPU. torch-mydev's
`docs/porting.md` gives the order of the work, and its settings apply here too.
""",
    "pyproject.toml": """\
[build-system]
requires = ["setuptools>=77"]
build-backend = "setuptools.build_meta"

[project]
name = "torch-@name@"
version = "0.1.0"
description = "A PyTorch backend for @name@"
readme = "README.md"
requires-python = ">=3.10"
dependencies = ["torch-mydev"]

[project.optional-dependencies]
test = ["torch-mydev[demo,conformance]", "pytest"]

[tool.setuptools]
# Without this, in the folder above, this folder would hide an editable install of the package.
package-dir."" = "."
packages.find.include = ["torch_@name@*"]
package-data.torch_@name@ = ["driver/**/*"]

[tool.pytest.ini_options]
testpaths = ["tests"]
""",
    ".gitignore": "__pycache__/\n*.egg-info/\n.venv/\nbuild/\ndist/\n",
    ".ci/run": """\
#!/usr/bin/env bash
# Unless torch-mydev is installed, set TORCH_MYDEV to its wheel or its git URL.
set -euo pipefail
cd "$(dirname "$0")/.."

python -m pip install --quiet ${TORCH_MYDEV:+"$TORCH_MYDEV"} --editable '.[test]'
python -m torch_@name@ check-driver
python -m pytest
python -m torch_@name@ conformance --quick
""",
    "torch_@name@/__init__.py": '''\
"""Importing this makes `torch.device("@name@")` and `torch.@name@` work."""

from pathlib import Path

from torch_mydev import vendor

from torch_@name@ import kernels  # noqa: F401

vendor.activate(
    "@name@",
    package=__name__,
    driver=Path(__file__).with_name("driver"),
    flags=[],  # PORT: those of your runtime, like "-I/opt/sdk/include", "-L/opt/sdk/lib", "-lsdk".
)
''',
    "torch_@name@/__main__.py": """\
from torch_mydev import vendor

raise SystemExit(vendor.main())
""",
    "torch_@name@/kernels.py": '''\
"""Kernels in Python. Each may call other ops, or `vendor.launch` a kernel of the driver."""

import torch
from torch_mydev import vendor


@vendor.kernel("aten::clamp_min")
def clamp_min(x, least):
    """An example, on the driver's relu. Other calls go their usual way."""
    if least != 0 or x.dtype != torch.float32 or not x.is_contiguous():
        return NotImplemented
    y = torch.empty_like(x)
    return y if vendor.launch("relu", [x], [y]) else NotImplemented
''',
    "tests/test_device.py": """\
import copy

import pytest
import torch

import torch_@name@  # noqa: F401

pytestmark = pytest.mark.skipif(not torch.@name@.is_available(), reason="there is no device")


def test_a_model_trains_as_on_the_cpu():
    torch.manual_seed(0)
    start = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))
    x, target = torch.randn(32, 8), torch.randint(3, (32,))

    def train(device):
        model = copy.deepcopy(start).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x.to(device)), target.to(device)).backward()
            optimizer.step()
        return [parameter.cpu() for parameter in model.parameters()]

    torch.testing.assert_close(train("@name@"), train("cpu"))


def test_the_kernel_in_python_agrees_with_the_cpu():
    x = torch.randn(5, 7)
    for least in (0, 0.5):
        torch.testing.assert_close(x.@name@().clamp_min(least).cpu(), x.clamp_min(least))


def test_a_checkpoint_comes_back_to_the_device(tmp_path):
    torch.save(torch.arange(3, device="@name@"), tmp_path / "saved.pt")
    loaded = torch.load(tmp_path / "saved.pt")
    assert (loaded.device.type, loaded.tolist()) == ("@name@", [0, 1, 2])
""",
}


def files(name: str) -> dict[str, bytes]:
    texts = dict(_FILES)
    for file in sorted((recipe.SOURCES / "drivers/starter").glob("[!.]*")):
        texts[f"torch_@name@/driver/{file.name}"] = file.read_text("utf-8").replace(
            '"starter', '"@name@'
        )
    return {
        path.replace("@name@", name): text.replace("@name@", name).encode()
        for path, text in texts.items()
    }
