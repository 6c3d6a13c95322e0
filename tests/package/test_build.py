import subprocess
import sys

import pytest
import torch

from support import run_python
from torch_mydev import _build


def test_another_torch_needs_another_build(monkeypatch):
    built = _build.ensure_built(_build.fingerprint())
    assert _build.is_current(built, _build.fingerprint())
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    assert not _build.is_current(built, _build.fingerprint())


def test_old_torch_gets_one_line(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cu128")
    with pytest.raises(ImportError, match=r"too old; run: pip install 'torch>=2\.13'$"):
        _build.ensure_built(_build.fingerprint())


@pytest.mark.parametrize(
    ("compiler", "message"), [("no-such-c++", "no-such-c++ was not found"), ("false", "failed")]
)
def test_compiler_trouble_is_named(tmp_path, compiler, message):
    result = run_python("import torch_mydev", check=False, CXX=compiler, MYDEV_BUILD_DIR=tmp_path)
    assert message in result.stderr.splitlines()[-1]
    assert result.stdout == ""


def test_folder_that_cannot_be_made_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MYDEV_BUILD_DIR", str(tmp_path / "file"))
    with pytest.raises(ImportError, match="set MYDEV_BUILD_DIR"):
        _build.ensure_built(_build.fingerprint())


def test_processes_that_start_together_build_once(tmp_path, monkeypatch):
    # This compiler only notes what it is asked to make.
    compiler = tmp_path / "compiler"
    compiler.write_text(
        f"#!/bin/sh\nfor out; do :; done\nsleep 0.05\necho $out >> {tmp_path}/log\ntouch $out\n"
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("MYDEV_BUILD_DIR", str(tmp_path / "it's a $folder"))
    monkeypatch.setenv("MYDEV_ACTIVATE", "0")
    code = "from torch_mydev._build import *; ensure_built(fingerprint())"
    processes = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(2)]
    assert [process.wait(120) for process in processes] == [0, 0]
    made = (tmp_path / "log").read_text().split()
    assert _build.EXTENSION in made
    assert len(made) == len(set(made))
