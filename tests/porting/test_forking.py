"""Follows docs/forking.md as a new vendor would: from an installed wheel, in an empty folder."""

import os
import re
import sys
import time

import pytest

from support import ROOT, run
from support.environments import Environment, copy_working_tree

pytestmark = pytest.mark.slow
BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs/forking.md").read_text(), re.S | re.M)

# What the guide only tells of: a composite op with two results and a gradient, and one with none.
VAR_MEAN = """
#include "ops/native.h"

namespace torch_acme {

using Pair = std::tuple<at::Tensor, at::Tensor>;

static std::optional<Saving<Pair>> var_mean(const at::Tensor& x, bool unbiased) {
  if (unbiased) return std::nullopt;
  const at::Tensor mean = x.mean(), centred = x.sub(mean);
  return Saving{Pair(centred.mul(centred).mean(), mean), {centred}};
}

static std::optional<Tensors> var_mean_backward(const Backward& call, const at::Tensor& x, bool) {
  return Tensors{call.saved[0].mul(call.grads[0]).mul(2).add(call.grads[1]).div(x.numel())};
}

static Maybe negative(const at::Tensor& x) {
  return x.mul(-1);
}

ACME_NATIVE("var_mean", var_mean, nullptr, .backward = var_mean_backward);
ACME_NATIVE("negative", negative, nullptr);

}  // namespace torch_acme
"""
USE_VAR_MEAN = """
import torch, torch_acme
x = torch.randn(5, dtype=torch.float64, device="acme", requires_grad=True)
for unbiased in (False, True):
    assert ("CppNode" in torch.var_mean(x, unbiased)[1].grad_fn.name()) != unbiased
    call = lambda x: torch.var_mean(x.negative(), unbiased)
    torch.autograd.gradcheck(call, x, check_forward_ad=True)
    torch.autograd.gradgradcheck(call, x)
with torch.no_grad(), torch_acme.census() as census:
    assert x.negative().tolist() == (-x.cpu()).tolist()
assert "aten::mul.Tensor" in [row.op for row in census.rows]
"""


@pytest.fixture(scope="module")
def vendor(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vendor")
    source = copy_working_tree(tmp_path_factory.mktemp("wheel") / "source")
    run([sys.executable, "-m", "build", "--outdir", source / "dist", source])
    flags = [os.environ.get(name, "") for name in ("MYDEV_CXXFLAGS", "PORT_CXXFLAGS")]
    python = Environment(folder, ACME_CXXFLAGS=" ".join(flags))
    python("python", "-m", "pip", "install", *source.glob("dist/*.whl"))
    return python


@pytest.fixture(scope="module")
def printed(vendor):
    """What each shell block of the guide prints. The other blocks are files, named in line one."""
    (_, scaffold), *rest = BLOCKS
    start, outputs = time.monotonic(), []
    vendor("bash", "-ec", scaffold.splitlines()[0])
    vendor("python", "-m", "pip", "uninstall", "--yes", "torch-mydev")
    project = vendor.folder / "torch_acme"
    (project / "csrc/ops/var_mean.cpp").write_text(VAR_MEAN)
    for language, text in rest:
        if language == "sh":
            process = vendor("bash", "-ec", text, cwd=project, timeout=1500)
            outputs.append((text, process.stdout + process.stderr))
            print(f"{time.monotonic() - start:.0f} s after `new`: {text.splitlines()[-1]}")
        elif language != "text":
            (project / text.split()[1]).write_text(text)
    return lambda words: [output for text, output in outputs if words in text]


def test_the_new_backend_trains_the_demo_on_its_own_driver(printed):
    (output,) = printed(" demo")
    assert float(re.search(r"^acme +([\d.]+)%", output, re.M)[1]) >= 95
    assert re.search(r"^driver +starter", output, re.M)
    assert "the driver keeps the contract" in printed("check-driver")[0]


def test_each_step_moves_an_op_off_the_bridge(printed):
    paths = [dict(re.findall(r"^aten::(\S+) +(\w+)", out, re.M)) for out in printed("census")]
    assert [found["hardsigmoid"] for found in paths] == ["bridged", "native", "native"]
    assert [found.get("square") for found in paths] == [None, None, "native"]
    assert ["dot" in found for found in paths] == [True, True, False]


def test_several_results_with_and_without_a_gradient(vendor, printed):
    vendor("python", "-c", USE_VAR_MEAN, cwd=vendor.folder / "torch_acme", ACME_COMPARE=1)


def test_the_new_kernels_conform(printed):
    assert re.search(r"^all .* 100\.00%$", printed(" conformance ")[0], re.M)


def test_the_new_project_passes_its_own_tests(vendor, printed):
    project = vendor.folder / "torch_acme"
    for added in (
        "ops/dot",
        "ops/square",
        "ops/var_mean",
        "drivers/starter/hardsigmoid",
        "drivers/starter/square",
    ):
        (project / "csrc" / f"{added}.cpp").unlink()
    vendor("python", "-m", "pytest", "-q", cwd=project, timeout=3000)
