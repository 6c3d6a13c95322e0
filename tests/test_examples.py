"""The demo, the examples and the code in the docs all run, and the sanitizer finds nothing."""

import re
import sys

import pytest

from support import ROOT, run, run_python
from support.ranks import torchrun

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = {
    page.name: blocks
    for page in PAGES
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
}


# The sanitizer watches launches, which turns off the bridge's unboxed path.
@pytest.fixture(autouse=True, params=["0", "1"], ids=["plain", "sanitized"])
def _sanitizer(monkeypatch, request):
    monkeypatch.setenv("MYDEV_SANITIZE", request.param)


SANITIZED_IS_SLOW = pytest.mark.parametrize(
    "_sanitizer", ["0", pytest.param("1", marks=pytest.mark.slow)], indirect=True
)


@SANITIZED_IS_SLOW
def test_demo_reaches_95_percent():
    result = run([sys.executable, "-m", "torch_mydev", "demo"])
    accuracy = dict(re.findall(r"^(\w+) +([\d.]+)% .* trained in [\d.]+ s$", result.stdout, re.M))
    assert float(accuracy["mydev"]) >= 95
    assert "cpu" in accuracy
    assert "12/12" in result.stderr


@SANITIZED_IS_SLOW
def test_distilgpt2_fine_tunes_as_on_the_cpu():
    printed = run([sys.executable, "examples/finetune_gpt2.py"]).stdout
    losses = [list(map(float, row)) for row in re.findall(r"^ *\d+ +(\S+) +(\S+)$", printed, re.M)]
    assert len(losses) == 8
    assert all(abs(device - cpu) <= 1e-3 for device, cpu in losses)
    assert losses[-1][0] < losses[0][0]
    on_device, on_cpu = re.findall(r"^(?:mydev|cpu): +(.+)$", printed, re.M)
    assert on_device == on_cpu


@pytest.mark.slow
def test_the_ode_is_learnt():
    printed = run([sys.executable, "examples/neural_ode.py"]).stdout
    assert int(re.search(r"(\d+)%", printed)[1]) < 15


@pytest.mark.slow
def test_the_densities_tell_digits_apart():
    printed = run([sys.executable, "examples/kernel_density.py"]).stdout
    assert float(re.search(r"([\d.]+)%", printed)[1]) > 97


def test_ddp_finds_the_slopes():
    assert torchrun(2, "examples/train_ddp.py").stdout == "slopes: 1.00 2.00 3.00\n"


@pytest.mark.parametrize("page", BLOCKS)
def test_python_in_the_docs_runs(page, tmp_path):
    run_python("\n".join(BLOCKS[page]), cwd=tmp_path)
