"""Derived samples, overloads and models find what torch's samples can't, and explain it briefly."""

import json

import pytest
import torch

from support import ROOT, run_python
from support.conformance import BACKENDS, conformance

CAUGHT = {
    "ops/softmax@large/float32": "wrong",
    "ops/neg@extreme/int64": "wrong",
    "ops/erfinv@layouts/float32": "wrong",
    "ops/cumsum@large/float32": "crash",
    "overloads/_foreach_cos/any": "wrong",
    "overloads/_foreach_tan/any": "wrong",
    "ops/logsumexp@extreme/float32": "wrong",
    "ops/linalg.qr/float32": "wrong",
    "models/llama/float32": "wrong",
}
SOUND = [
    "ops/softmax/float32",
    "ops/neg/int64",
    "ops/erfinv/float32",
    "ops/cumsum/float32",
    "ops/neg@extreme/float16",
    "ops/mode@extreme/float32",
    "overloads/_foreach_sin/any",
    "models/mlp@autocast/bfloat16",
]
UNREACHED = "overloads/_flash_attention_forward/any"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("subtle")


@pytest.fixture(scope="module")
def outcome(folder):
    patterns = ",".join([*CAUGHT, *SOUND, UNREACHED])
    return conformance(folder, "--module", "subtle", "--jobs", 1, "-k", patterns)


@pytest.fixture(scope="module")
def results(outcome):
    return outcome[1]


def test_only_the_new_kinds_of_case_fail(results):
    expected = CAUGHT | dict.fromkeys(SOUND, "pass") | {UNREACHED: "skipped"}
    assert {case: result["verdict"] for case, result in results.items()} == expected


def test_a_shape_shrinks_to_the_first_that_fails(results):
    script = results["ops/softmax@large/float32"]["script"]
    assert "1001" in results["ops/softmax@large/float32"]["arguments"]
    assert "torch.ones([1, 1001])" in script


def test_values_shrink_to_one_that_fails(results):
    assert "1 of 1 elements differ" in results["ops/neg@extreme/int64"]["message"]


def test_a_model_names_the_first_op_that_diverges(results):
    assert results["models/llama/float32"]["message"].startswith(
        "the first op that diverges is silu"
    )


def test_the_report_lists_what_was_not_reached(outcome, folder):
    report = json.loads((folder / "report.json").read_text())
    assert report["unreached"] == ["aten::_flash_attention_forward"]
    assert "3 of 4 ATen overloads were reached (75.0%)" in outcome[0].stdout


@pytest.mark.parametrize("case", CAUGHT)
def test_a_script_is_short_plain_torch_that_a_sound_device_passes(results, case):
    script = results[case]["script"]
    assert script.startswith("import torch\nimport subtle\n")
    assert "torch_mydev" not in script
    assert len(script) < 1500
    exec(script.replace("import subtle", ""), {"torch": torch})


def test_every_script_shows_its_failure(results, tmp_path):
    for number, case in enumerate(sorted(CAUGHT, key=lambda case: CAUGHT[case] == "crash")):
        (tmp_path / f"{number}.py").write_text(results[case]["script"])
    code = f"""
        import pytest, runpy
        for number in range({len(CAUGHT)}):
            pytest.raises(AssertionError, runpy.run_path, f"{{number}}.py")
            print(number, flush=True)
    """
    process = run_python(code, check=False, cwd=tmp_path, PYTHONPATH=f"{BACKENDS}:{ROOT}")
    assert (len(process.stdout.split()), process.returncode) == (len(CAUGHT) - 1, -11)
