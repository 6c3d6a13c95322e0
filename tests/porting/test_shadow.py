import json
import re
import sys

import pytest
import torch

from support import ROOT, run, run_python
from support.command import main
from support.drivers import build_driver
from torch_mydev._tools.porting.shadow import Call

TRAIN = """\
import sys, torch, torch.nn.functional as F, torch_mydev
torch.autograd.set_multithreading_enabled("threads" in sys.argv)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.RMSNorm(16), torch.nn.Linear(16, 5))
model, x = model.to("mydev"), torch.randn(32, 8, device="mydev")
target = torch.randint(5, (32,), device="mydev")
for autocast in (False, True):
    with torch.autocast("mydev", torch.bfloat16, enabled=autocast):
        loss = F.cross_entropy(model(x), target, label_smoothing=0.1) / 1e6
    loss.backward()
for margin in (8, 12, 16) * 4:  # Confident predictions, whose loss is all rounding.
    sure = F.one_hot(target[:8], 10) * margin + torch.randn(8, 10, device="mydev")
    F.cross_entropy(sure.requires_grad_(), target[:8]).backward()
torch.func.grad(torch.sum)(x)
with torch.inference_mode():
    torch.zeros(7, device="mydev").fill_(3), F.cross_entropy(model(x), target)
print(loss.item(), model[0].weight.grad.sum().item(), torch.rand(1).item())
"""


def python(folder, *arguments, **settings):
    (folder / "train.py").write_text(TRAIN)
    return run([sys.executable, *arguments], check=False, cwd=folder, **settings)


def test_right_kernels_run_as_they_do_unwatched(tmp_path):
    watched = python(tmp_path, "train.py", MYDEV_COMPARE=1)
    assert (watched.returncode, watched.stderr) == (0, "")
    assert watched.stdout == python(tmp_path, "train.py").stdout


def test_every_call_of_a_native_op_is_compared():
    code = f"from support.comparing import compared\n{TRAIN}\nprint(json.dumps(compared))"
    result = run_python(f"import json\n{code}", cwd=ROOT / "tests", MYDEV_COMPARE=1)
    counts = json.loads(result.stdout.splitlines()[-1])
    assert (counts["cross_entropy_loss"], counts["cross_entropy_loss backward"]) == (15, 14)
    assert counts["rms_norm"] >= 2 and counts["rms_norm backward"] and counts["fill_.Scalar"]
    assert "not compared" not in result.stderr


def test_the_kernels_of_whole_models_agree_with_the_cpu():
    code = """
        from support.comparing import compared
        import torch
        from torch import nn

        layers = nn.Conv1d(4, 20, 3), nn.BatchNorm1d(20), nn.TransformerEncoderLayer(16, 2, 8, 0)
        model, cells = nn.Sequential(*layers), nn.ModuleList([nn.LSTM(16, 5), nn.GRU(16, 5)])
        optimizer = torch.optim.AdamW(nn.ModuleList([model, cells]).mydev().parameters())
        for half in (False, True):
            with torch.autocast("mydev", enabled=half):
                hidden = model(torch.randn(3, 4, 18, device="mydev"))
                sum(cell(hidden)[0].square().sum() for cell in cells).backward()
            optimizer.step()
        print(*compared, sep=",")
    """
    result = run_python(code, cwd=ROOT / "tests", MYDEV_COMPARE=1)
    expected = {"lstm_layer backward", "gru_layer", "_foreach_lerp_.Scalar", "convolution_backward"}
    assert expected <= set(result.stdout.strip().split(","))
    assert "not compared" not in result.stderr


@pytest.mark.parametrize(
    ("change", "arguments", "named", "line"),
    [
        (
            "table.kernel_launch = smooth_only_forward",
            [],
            "the backward of aten::cross_entropy",
            10,
        ),
        (
            "table.kernel_launch = smooth_only_forward",
            ["threads"],
            "in torch::autograd::CppNode",
            10,
        ),
        ("table.fill = fill_one_short", [], "aten::fill_.Scalar(float32[5], 1", 9),
    ],
)
def test_first_difference_is_named_and_replays(tmp_path, change, arguments, named, line):
    driver = build_driver(tmp_path, change)
    settings = {"MYDEV_DRIVER": driver, "MYDEV_FORCE_FALLBACK": "zero"}
    message = python(tmp_path, "train.py", *arguments, MYDEV_COMPARE=1, **settings).stderr
    assert named in message
    assert f"train.py:{line}: {TRAIN.splitlines()[line - 1].strip()}" in message
    if arguments:
        return

    command = re.search(r"replay it with: python (.*)", message)[1].split()
    faulty, mended = python(tmp_path, *command, **settings), python(tmp_path, *command)
    assert (faulty.returncode, "differs from the CPU" in faulty.stdout) == (1, True)
    assert (mended.returncode, "agrees with the CPU" in mended.stdout) == (0, True)


def test_a_difference_in_a_library_is_placed_at_the_programs_line(tmp_path):
    packages = tmp_path / "site-packages"
    packages.mkdir()
    (packages / "library.py").write_text("def reset(x):\n    x.fill_(3)")
    program = "import torch, torch_mydev, library\nlibrary.reset(torch.ones(5).to('mydev'))"
    (tmp_path / "program.py").write_text(program)
    driver = build_driver(tmp_path, "table.fill = fill_one_short")
    settings = {"MYDEV_DRIVER": driver, "PYTHONPATH": f"{ROOT}:{packages}"}
    message = python(tmp_path, "program.py", MYDEV_COMPARE=1, **settings).stderr
    assert "program.py:2: library.reset(" in message


def test_a_mask_or_a_small_scale_hides_no_difference():
    x, mask = torch.randn(8, 8), torch.full((8, 8), -1e9).triu(1)
    assert Call("aten::add.Tensor", [x, mask, 1]).fault_in(mask + x) is None
    assert "36 of 64" in Call("aten::add.Tensor", [x, mask, 1]).fault_in(mask - x)
    assert "64 of 64" in Call("aten::neg", [x * 1e-9]).fault_in(x * 1e-9)


def saved(**fields):
    return {"format": "torch-mydev call", "version": 1} | fields


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"", "is not a call that"),
        (b"some text", "is not a call that"),
        (b"PK\x03\x04 cut short", "is not a call that"),
        ([torch.ones(1)], "is not a call that"),
        (saved(version=2), "has version 2"),
        (saved(), "can't be run"),
        (saved(call={"op": "aten::of_next_year", "arguments": []}), "of_next_year"),
        (saved(call={"op": "aten::neg", "arguments": [], "new": 1}), "can't be run"),
        (saved(call={"op": "aten::mm", "arguments": [torch.ones(2, 3)] * 2}), "can't be run"),
    ],
)
def test_replay_names_a_file_that_it_can_not_run(tmp_path, capsys, contents, words):
    file = tmp_path / "call.pt"
    file.write_bytes(contents) if isinstance(contents, bytes) else torch.save(contents, file)
    assert main("replay", file) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert str(file) in line and words in line
