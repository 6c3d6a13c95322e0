import json
import os
import signal
import subprocess
import time

import pytest

from support.command import main
from support.conformance import COMMAND, conformance

RUNTIME = ("--suite", "runtime", "--jobs", "1")


def test_another_backend_gets_the_slot_and_a_grade(tmp_path):
    process, results = conformance(
        tmp_path,
        *("--module", "toy", *RUNTIME, "--dtype", " Torch.Float32, bf16"),
        *("-k", "COPIES.round_trip, *.strided"),
        MYDEV_AUTOLOAD=1,
    )
    assert {case: result["verdict"] for case, result in results.items()} == {
        "runtime/copies.round_trip/float32": "pass",
        "runtime/copies.round_trip/bfloat16": "pass",
        "runtime/copies.strided/float32": "unsupported",
        "runtime/copies.strided/bfloat16": "unsupported",
    }, process.stderr
    assert "toy:0 on torch" in process.stdout
    assert process.returncode == 1


def test_with_a_baseline_only_new_failures_count(tmp_path):
    options = ("--module", "toy", "--device", "toy", *RUNTIME, "-k", "copies.strided")
    conformance(tmp_path, *options, "--dtype", "int8")
    (tmp_path / "report.json").rename(tmp_path / "old.json")

    same, _ = conformance(tmp_path, *options, "--dtype", "int8", "--baseline", "old.json")
    assert (same.returncode, "0 new, 1 known" in same.stdout) == (0, True)
    more, _ = conformance(tmp_path, *options, "--dtype", "int8,int16", "--baseline", "old.json")
    assert (more.returncode, "1 new, 1 known" in more.stdout) == (1, True)
    assert "strided/int16" in more.stdout
    assert "strided/int8" not in more.stdout


WAITS_AT_A_GATE = """
import os, pathlib, time, torch, torch_mydev

def record_stream(tensor, stream):
    pathlib.Path("waiting").write_text(str(os.getpid()))
    while not os.path.exists("open"):
        time.sleep(0.05)
    raise NotImplementedError

class Stream(torch.Stream):
    def __enter__(self):
        import loaded_late
        return super().__enter__()

torch.Stream = Stream
library = torch.library.Library("aten", "IMPL")
library.impl("record_stream", record_stream, "PrivateUse1", allow_override=True)
"""


@pytest.mark.parametrize("backend_changes", [False, True])
def test_resumes_after_ctrl_c_unless_the_backend_changed(tmp_path, backend_changes):
    (tmp_path / "gated.py").write_text(WAITS_AT_A_GATE)
    (tmp_path / "loaded_late.py").write_text("")
    options = ("--module", "gated", *RUNTIME, "-k", "streams.")
    process = subprocess.Popen(
        [*COMMAND, "--json", "report.json", *options],
        cwd=tmp_path,
        env=os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")},
        stderr=subprocess.PIPE,
        # A shell's background jobs, and so perhaps these tests, ignore Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        text=True,
    )
    waiting = tmp_path / "waiting"
    while not (waiting.exists() and waiting.read_text()):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    assert "the same command resumes" in process.communicate()[1]
    assert process.returncode == 130
    assert not (tmp_path / "report.json").exists()
    with pytest.raises(ProcessLookupError):
        os.kill(int(waiting.read_text()), 0)

    (tmp_path / "open").touch()
    if backend_changes:
        (tmp_path / "loaded_late.py").write_text("changed = True")
    again, results = conformance(tmp_path, *options)
    assert ("resuming after 4 of 6 cases" in again.stderr) != backend_changes
    assert ("the backend has changed" in again.stderr) == backend_changes
    verdicts = [result["verdict"] for result in results.values()]
    assert verdicts == [*["pass"] * 4, "unsupported", "pass"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--module", "absent"], "No module named 'absent'"),
        (["--device", "npu"], "name the package that registers it with --module"),
        (["-k", "numpy,nonesuch"], "no case matches -k nonesuch"),
        (["--dtype", "qint8"], "no case of these suites has the dtype qint8"),
        (["--device", "cpu", "-k", "pinning"], "every case was skipped"),
    ],
)
def test_a_run_that_grades_nothing_is_no_success(tmp_path, arguments, words):
    process, _ = conformance(tmp_path, *RUNTIME, *arguments)
    assert process.returncode == 2
    assert words in process.stderr


def test_a_backend_that_hangs_in_its_first_copy_is_named(tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import signal, torch\ntorch.Tensor.to = lambda *args: signal.pause()"
    )
    options = ("--module", "stuck", "--device", "cpu", "--timeout", "1")
    process, _ = conformance(tmp_path, *RUNTIME, *options)
    assert process.returncode == 2
    assert "first copy to the device took longer than --timeout" in process.stderr
    assert "stuck.py" in process.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--suite", "ops,layers"], "'layers' is not one of ops, overloads"),
        (["--dtype", "float31"], "'float31' is not a dtype"),
        (["--dtype", "tensor"], "'tensor' is not a dtype"),
        (["--jobs", "0"], "not a whole number from 1 to"),
        (["--module", "os; print(1)"], "not a name that Python can import"),
        (["--baseline", "absent.json"], "can't read the baseline absent.json"),
        (["--html", "."], "can't write --html ."),
        (["--json", "a", "--junit", "./a"], "the same file"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(tmp_path, monkeypatch, capsys, arguments, words):
    monkeypatch.chdir(tmp_path)
    assert main("conformance", *arguments) == 2
    assert words in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("flag", ["--json", "--html", "--junit"])
def test_a_report_does_not_replace_another_kind_of_file(tmp_path, capsys, flag):
    (tmp_path / "mine").write_text("<!doctype html>")
    assert main("conformance", flag, tmp_path / "mine") == 2
    assert "not such a report" in capsys.readouterr().err
    assert (tmp_path / "mine").read_text() == "<!doctype html>"


def test_a_list_written_by_hand_loses_nothing_to_an_empty_or_a_partial_run(tmp_path):
    known = {"case": "ops/add/float32", "verdict": "wrong", "message": "our reason"}
    text = json.dumps({"format": "torch-mydev conformance", "version": 1, "results": [known]})
    (file := tmp_path / "known.json").write_text(text)
    options = (*RUNTIME, "--device", "cpu", "--json", file, "--dtype", "int8", "-k")
    assert conformance(tmp_path, *options, "pinning")[0].returncode == 2
    assert file.read_text() == text
    assert conformance(tmp_path, *options, "copies.round_trip")[0].returncode == 0
    old, new = json.loads(file.read_text())["results"]
    assert (old, new["case"], new["verdict"]) == (known, "runtime/copies.round_trip/int8", "pass")


def test_known_failures_of_mydev_have_reasons(pytestconfig):
    known = json.loads((pytestconfig.rootpath / "tests/known_failures.json").read_text())
    assert [result for result in known["results"] if not result.get("message")] == []
