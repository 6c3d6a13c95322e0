"""`mydev fit`: its answer, when it ends, and what it leaves alone."""

import json
import textwrap
from pathlib import Path

import pytest

from support import command
from torch_mydev._backend import gpus
from torch_mydev._tools.fit import report

TRAIN, STORED = Path(__file__).with_name("train.py"), Path(__file__).with_name("report_v1.json")
MIB, GIB = 2**20, 2**30


@pytest.fixture
def fit(tmp_path, monkeypatch, capfd):
    """Gives the status, the report if there is one, and what was printed."""
    monkeypatch.chdir(tmp_path)

    def fit(*arguments, code=None):
        if code:
            Path("script.py").write_text("import torch\n" + textwrap.dedent(code))
        script = ["script.py"] if code else []
        status = command.main("fit", "--json", "report.json", *arguments, *script)
        is_written = Path("report.json").exists()
        return (
            status,
            is_written and json.loads(Path("report.json").read_text()),
            capfd.readouterr(),
        )

    return fit


def test_a_program_that_fits(fit):
    status, answer, printed = fit("--gpu", "A100", "--html", "page.html", TRAIN, 32768)
    assert status == 0 and answer["fits"] and answer["smallest_gpu"] == "t4"
    assert "It fits on NVIDIA A100-SXM4-80GB" in printed.err
    assert answer["ending"]["reason"] == "settled"
    lines = printed.out.splitlines()
    assert len(lines) == answer["ending"]["steps"] < 10
    assert lines[-1] == "1.0 {peak_allocated} {peak_reserved}".format_map(answer)
    assert answer["free"] == gpus.KNOWN["a100"].memory - 518 * MIB

    # The last layer's backward has both inputs, a gradient for its own, and a dense copy of ones.
    split = {role: round(size / MIB) for role, size in answer["peak_split"].items()}
    assert split == dict(zip(report.ROLES, (512, 256, 1024, 2048, 2048, 16), strict=True))
    assert sum(answer["peak_split"].values()) == answer["peak_allocated"]
    assert {line["line"]: round(line["bytes"] / MIB) for line in answer["lines"]} == {
        12: 2312,
        11: 1032,
        10: 1024,
        13: 1024,
        7: 512,
    }
    assert [(g["line"], g["count"]) for g in answer["guessed_values"]] == [(15, len(lines))]
    assert [(g["line"], g["op"]) for g in answer["guessed_sizes"]] == [(16, "aten::index.Tensor")]
    assert "train.py:15" in printed.err and "aten::index.Tensor in" in printed.err
    assert report.is_page(Path("page.html").read_bytes())


def test_one_that_does_not_says_by_how_much(fit):
    Path("report.json").write_bytes(STORED.read_bytes())
    status, answer, printed = fit("--gpu", "t4", "--steps", 2, TRAIN, 200_000)
    assert status == 1 and not answer["fits"] and answer["smallest_gpu"] == "a100-40gb"
    assert answer["short_by"] == answer["peak_reserved"] - answer["free"] > 10 * GIB
    assert len(printed.out.splitlines()) == answer["ending"]["steps"] == 2
    assert "does not fit on Tesla T4: it misses by" in printed.err
    assert answer.keys() >= json.loads(STORED.read_text()).keys()


@pytest.mark.slow
def test_a_smaller_card_may_fit_by_freeing_its_cache(fit):
    code = """
        for gib in (9, 10, 11):
            torch.empty(gib << 30, dtype=torch.uint8, device="cuda")
    """
    _, answer, _ = fit("--gpu", "h100", code=code)
    assert answer["peak_reserved"] == 30 * GIB and answer["smallest_gpu"] == "t4"
    assert answer["ending"] == {"reason": "program", "steps": 0}


@pytest.mark.slow
def test_it_waits_for_every_optimizer(fit):
    code = """
        small, large = (torch.randn(n, device="cuda", requires_grad=True) for n in (9, 2**28))
        often, seldom = torch.optim.SGD([small]), torch.optim.Adam([large], fused=True)
        for step in range(1000):
            optimizer, weight = (seldom, large) if step % 25 == 24 else (often, small)
            weight.sum().backward()
            optimizer.step()
    """
    _, answer, _ = fit("--gpu", "t4", code=code)
    assert answer["peak_split"]["optimizer state"] >= 2 * GIB
    assert answer["ending"]["reason"] == "settled"


@pytest.mark.slow
def test_a_loop_that_waits_for_a_value_ends(fit):
    code = """
        from torch_mydev._tools.fit import steps
        steps._STRETCH = 1000
        x = torch.randn(1000, 1000, device="cuda")
        while x.norm() > 1e-3:
            x = x / 2
    """
    status, answer, _ = fit("--gpu", "t4", code=code)
    assert status == 0 and answer["ending"]["reason"] == "settled"


def test_a_program_that_fails_keeps_its_error_and_status(fit):
    code = "torch.ones(1).cuda(); print('its own words'); raise SystemExit(7)"
    status, answer, printed = fit("--gpu", "t4", code=code)
    assert status == 7 and not answer and printed.out == "its own words\n"


@pytest.mark.parametrize(
    "saving",
    [
        "torch.save(torch.ones(1), 'old/w.pt')",
        "open('old/w.pt', 'wb')",
        *(
            pytest.param(code, marks=pytest.mark.slow)
            for code in (
                "torch.save({'w': weight}, 'new')",
                "import shutil; shutil.rmtree('old')",
                "import os; os.replace('script.py', 'old/w.pt')",
                "import safetensors.torch as s; s.save_file({'w': weight}, 'new')",
                "import transformers; transformers.GPT2Config().save_pretrained('old')",
            )
        ),
    ],
)
def test_it_ends_before_weights_are_saved_or_lost(fit, saving):
    Path("old").mkdir()
    for name in ("config.json", "w.pt"):
        Path("old", name).write_text("a week of training")
    code = f"""
        weight, log = torch.randn(2**28, device='cuda'), open('log', 'w')
        torch.save(weight, 'new')  # Before the first step it goes on, and writes nothing.
        torch.optim.SGD([weight]).step()
        log.write('one step')
        try:
            {saving}
        finally:
            1 / 0
    """
    status, _, printed = fit("--gpu", "t4", code=code)
    assert status == 0 and "script.py:8, where the program would have saved" in printed.err
    assert [file.read_text() for file in Path("old").iterdir()] == ["a week of training"] * 2
    assert not Path("new").exists() and Path("log").read_text() == "one step"


@pytest.mark.slow
def test_a_leak_has_no_answer(fit):
    code = """
        optimizer, kept = torch.optim.SGD([torch.ones(1, device="cuda")]), []
        while True:
            kept.append(torch.ones(1000, 1000, device="cuda"))
            optimizer.step()
    """
    status, _, printed = fit("--gpu", "t4", code=code)
    assert status == 2 and "its peak keeps growing" in printed.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([TRAIN], "give a CUDA card with --gpu"),
        (["--gpu", "mps", TRAIN], "give a CUDA card with --gpu"),
        (["--gpu", "t5", TRAIN], "is not a known GPU"),
        (["--gpu", "t4", "absent.py"], "there is no file absent.py"),
        (["--gpu", "t4", "--steps", 0, TRAIN], "not a whole number"),
        (["--gpu", "t4", "--html", TRAIN, TRAIN], "not such a report"),
        (["--gpu", "t4", "--html", "report.json", TRAIN], "name the same file"),
        (["--gpu", "t4", "-m", "this"], "put nothing on the GPU"),
    ],
)
def test_no_answer_is_status_2(fit, arguments, message):
    status, answer, printed = fit(*arguments)
    assert status == 2 and not answer and message in printed.err


def test_a_report_of_version_1_is_still_shown():
    assert report.is_report(STORED.read_bytes())
    assert "It does not fit on Tesla T4" in report.as_text(json.loads(STORED.read_text()))
