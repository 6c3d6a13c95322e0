"""A dry run allocates what a real run does, for programs far larger than the machine."""

import json
import sys
from pathlib import Path

import pytest

from support import run

HERE = Path(__file__).parent
MYDEV = [sys.executable, "-m", "torch_mydev"]
FIT = [*MYDEV, "fit", "--steps", 1000]


def test_what_a_program_meets():
    tests = ["-m", "pytest", "-qpno:cacheprovider", HERE / "within_a_dry_run.py"]
    result = run([*FIT, "--gpu", "a100", *tests], check=False)
    assert "does not fit" in result.stderr, result.stdout + result.stderr  # One test overdraws.


@pytest.mark.parametrize(
    ("gpu", "settings"),
    [("a100", ""), pytest.param("h100", "expandable_segments:True", marks=pytest.mark.slow)],
)
def test_its_peaks_are_a_real_runs(gpu, settings):
    dry, real = (
        json.loads(
            run([*command, "--gpu", gpu, HERE / "programs.py"], PYTORCH_ALLOC_CONF=settings).stdout
        )
        for command in (FIT, [*MYDEV, "run"])
    )
    assert dry == real and len(dry) == 8


def test_libraries_and_ranks(tmp_path):
    options = ["--gpu", "a100", "--world-size", 4, "--json", "report.json"]
    printed = run([*FIT, *options, HERE / "libraries.py"], cwd=tmp_path).stdout
    found = json.loads(printed.splitlines()[0])
    assert found["backend"] == "nccl"
    assert found["length with 1 beams"] == found["length with 2 beams"] == 260
    # A quarter of the weights, of their gradients and of Adam's two moments.
    assert found["sharded"] == pytest.approx(found["weights"], rel=0.01)

    report = json.loads((tmp_path / "report.json").read_text())
    assert report["world_size"] == 4 and report["peak_allocated"] > found["weights"]
    assert report["ending"]["reason"] == "save" and report["ending"]["steps"] == 3
    assert not list(tmp_path.glob("out/**/*.safetensors"))
