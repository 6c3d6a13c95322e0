"""Each program of examples/gallery passes by luck, is caught at its line, and has a clean twin."""

import json

import pytest

from support import ROOT, run_python
from support.ranks import LOOPBACK

GALLERY = ROOT / "examples/gallery"
CAUGHT = {
    "forgotten_device": "Expected all tensors to be on the same device",
    "unregistered_buffer": "Expected all tensors to be on the same device",
    "numpy_of_a_device_tensor": "to numpy",
    "generator_on_the_cpu": "device type for generator",
    "accumulating_into_empty": "never written",
    "last_batch_left_out": "never written",
    "nan_in_backward": "SqrtBackward0",
    "overflow_in_half": "made an infinity",
    "result_used_too_early": "a race between streams",
    "side_stream_starts_too_early": "a race between streams",
    "prefetch_overwrites_the_batch": "a race between streams",
    "missing_record_stream": "record_stream()",
    "download_read_too_early": "non_blocking copy",
    "pinned_buffer_refilled": "non_blocking copy",
    "collective_not_waited_for": "wait() on the collective",
}

# One process runs them all, since each start takes seconds.
RUN_ALL = """
import contextlib, gc, json, runpy, sys, traceback, torch

def outcome(path, context):
    try:
        with context, contextlib.redirect_stdout(sys.stderr):
            runpy.run_path(path)
    except Exception as error:
        return str(error), traceback.format_exc()
    finally:
        gc.collect()

def outcomes(paths, make_context=contextlib.nullcontext):
    return {path: outcome(path, make_context()) for path in paths}
"""


def outcomes(expression, **environment):
    code = f"{RUN_ALL}\nprint(json.dumps({expression}))"
    return json.loads(run_python(code, cwd=GALLERY, PYTHONPATH=ROOT, **environment).stdout)


def picks_its_device(name):
    return "is_available()" in (GALLERY / f"{name}.py").read_text()


@pytest.fixture(scope="module")
def on_device():
    files = sorted(file.name for file in GALLERY.glob("*.py"))
    sanitized = f"outcomes({files}, lambda: sys.modules['torch_mydev'].sanitize(nan=True))"
    settings = {"MYDEV_AUTOLOAD": 1, "MYDEV_AS_CUDA": 1, **LOOPBACK}
    return outcomes(f"[{sanitized}, outcomes({files})]", **settings)


@pytest.fixture(scope="module")
def on_cpu():
    return outcomes(f"outcomes({[f'{name}.py' for name in CAUGHT if picks_its_device(name)]})")


def test_every_program_is_listed():
    expected = {f"{name}{twin}" for name in CAUGHT for twin in ("", "_fixed")}
    assert {file.stem for file in GALLERY.glob("*.py")} == expected


@pytest.mark.parametrize("name", CAUGHT)
def test_the_bug_passes_on_the_cpu_or_by_luck(name, on_cpu, on_device):
    assert (on_cpu if picks_its_device(name) else on_device[1])[f"{name}.py"] is None


@pytest.mark.parametrize("name", CAUGHT)
def test_the_bug_is_caught_at_its_line(name, on_device):
    message, traceback = on_device[0][f"{name}.py"]
    assert CAUGHT[name] in message
    assert "# Caught here." in (message if "SanitizerError" in traceback else traceback)


@pytest.mark.parametrize("name", CAUGHT)
def test_the_twin_runs_clean(name, on_device):
    assert on_device[0][f"{name}_fixed.py"] is None
