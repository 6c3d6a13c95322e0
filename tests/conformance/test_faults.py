"""The runner can fail: one run over a backend with planted faults catches and names each."""

import json
from xml.etree import ElementTree

import pytest

from support import ROOT, run_python
from support.conformance import BACKENDS, conformance

CAUGHT = {
    "ops/erf/float32": ("wrong", "values", "elements differ"),
    "ops/cosh/float16": ("wrong", "values", "elements differ"),
    "ops/tanh/float32": ("wrong", "gradients", "elements differ"),
    "ops/sigmoid/float32": ("wrong", "non-contiguous", "elements differ"),
    "ops/unfold/float32": ("wrong", "aliasing", "new memory, and on the CPU a view of input 0"),
    "ops/flip/float32": ("wrong", "aliasing", "a view of input 0, and on the CPU new memory"),
    "ops/atan/float32": ("crash", "values", "SIGSEGV"),
    "ops/asin/float32": ("timeout", "values", "in hangs"),
    "ops/acos/float32": ("unsupported", "values", "no acos on this chip"),
    "ops/asinh/float32": ("error", "values", "ValueError: </script><b>DMA</b>"),
    "ops/ceil/float32": ("wrong", "values", "the dtype is torch.float64"),
    "ops/floor/float32": ("wrong", "values", "the shape is"),
    "ops/trunc/float32": ("wrong", "values", "it is on cpu"),
    "ops/frac/float32": ("wrong", "inputs", "elements differ"),
    "ops/expm1/float32": ("wrong", "out=", "elements differ"),
    "ops/log1p/float32": ("wrong", "in-place", "elements differ"),
    "ops/dot@errors/any": ("wrong", "errors", "raised nothing"),
    "ops/exponential/float32": ("wrong", "distribution", "of the values are at least"),
    "ops/cauchy/float32": ("wrong", "seeding", "the same seed gives other results"),
    "ops/log_normal/float32": ("wrong", "distribution", "repeats the one before"),
    "ops/geometric/float32": ("wrong", "distribution", "equal the next"),
    "ops/linalg.qr/float32": ("wrong", "gradients", "elements differ"),
    "ops/linalg.svd/float32": ("wrong", "values", "elements differ"),
    "ops/sinh/float32": ("wrong", "in-place", "elements differ"),
    "ops/nn.functional.avg_pool2d/float32": ("wrong", "non-contiguous", "elements differ"),
    "ops/tan/float32": ("wrong", "out=", "gaps"),
    "ops/to_sparse/float32": ("wrong", "values", "well formed"),
    "modules/nn.Hardswish/float32": ("wrong", "gradients", "elements differ"),
    "optim/Adagrad/float32": ("wrong", "parameters", "elements differ"),
    "runtime/streams.record_stream/any": ("unsupported", "streams", "no record_stream"),
}
SOUND = [
    "ops/cosh/float32",
    "ops/add/float32",
    "ops/normal/float32",
    "ops/linalg.eigh/float64",
    "ops/kthvalue/uint8",
    "ops/logcumsumexp/bfloat16",
    "ops/zeros_like@sparse_coo/float32",  # The database has a sampler for it that gives nothing.
    "optim/Adam/float32",
]
CUDA_ONLY = "ops/jiterator_unary/float32"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def outcome(folder):
    cases = ",".join([*CAUGHT, *SOUND, CUDA_ONLY])
    options = ["--timeout", 10, "--jobs", 2, "--junit", "junit.xml", "--html", "new/page.html"]
    return conformance(folder, "--module", "faulty", "-k", cases, *options)


@pytest.mark.parametrize("case", CAUGHT)
def test_fault_is_caught_and_named(outcome, case):
    process, results = outcome
    verdict, check, words = CAUGHT[case]
    assert (results[case]["verdict"], results[case]["check"]) == (verdict, check)
    assert words in results[case]["message"]
    assert f"{verdict}: {case} ({check}" in process.stdout


@pytest.mark.parametrize("case", SOUND)
def test_right_answers_pass_beside_them(outcome, case):
    assert outcome[1][case]["verdict"] == "pass"
    assert outcome[1][case]["compared"] > 0


def test_a_case_that_compares_nothing_is_skipped(outcome):
    result = outcome[1][CUDA_ONLY]
    assert (result["verdict"], result["compared"]) == ("skipped", 0)
    assert "the CPU can't run it" in result["message"]


def test_status_progress_and_files(outcome, folder):
    process, results = outcome
    assert process.returncode == 1
    assert set(results) == {*CAUGHT, *SOUND, CUDA_ONLY}
    assert f"{len(results)}/{len(results)}" in process.stderr
    assert json.loads((folder / "report.json").read_text())["device"] == "mydev:0"
    junit = ElementTree.parse(folder / "junit.xml").getroot()
    assert int(junit.get("failures")) + int(junit.get("errors")) == len(CAUGHT)
    assert "ops/erf/float32" in (folder / "new/page.html").read_text()
    assert not list(folder.glob("cache/torch_mydev/conformance/*"))


@pytest.mark.parametrize(
    ("case", "status", "words"),
    [("ops/tanh/float32", 1, "are not close"), ("ops/atan/float32", -11, "")],
)
def test_script_reproduces_the_failure(outcome, folder, case, status, words):
    script = outcome[1][case]["script"]
    process = run_python(script, check=False, cwd=folder, PYTHONPATH=f"{BACKENDS}:{ROOT}")
    assert process.returncode == status
    assert words in process.stderr


def test_script_passes_once_the_fault_is_mended(outcome):
    run_python(outcome[1]["ops/tanh/float32"]["script"].replace("faulty", "torch_mydev"))
