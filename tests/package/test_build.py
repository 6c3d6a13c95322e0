import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from support import ROOT, run, run_python
from torch_mydev._backend import build, limits, recipe

BUILD = "from torch_mydev._backend import build; build.folder()"


def test_another_torch_needs_another_build(monkeypatch):
    built = build.ensure_built(build.fingerprint())
    assert build.is_current(built, build.fingerprint())
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    assert not build.is_current(built, build.fingerprint())


def test_old_torch_gets_one_line(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cu128")
    with pytest.raises(ImportError, match=r"too old; run: pip install 'torch>=2\.13'$"):
        build.ensure_built(build.fingerprint())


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
        build.ensure_built(build.fingerprint())


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Sets a compiler that only notes what it is asked to make, and gives a reader of its notes."""
    compiler, log = tmp_path / "compiler", tmp_path / "log"
    compiler.write_text(f"#!/bin/sh\nfor out; do :; done\necho $out >> {log}\ntouch $out\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("MYDEV_BUILD_DIR", str(tmp_path / "it's a $folder"))
    monkeypatch.setenv("MYDEV_ACTIVATE", "0")
    return lambda: log.read_text().replace(".part", "").split()


def test_processes_that_start_together_build_once(compiled):
    processes = [subprocess.Popen([sys.executable, "-c", BUILD]) for _ in range(2)]
    assert [process.wait(120) for process in processes] == [0, 0]
    assert recipe.EXTENSION in compiled()
    assert len(compiled()) == len(set(compiled()))


def test_another_compiler_needs_another_build(compiled, monkeypatch):
    build.ensure_built(build.fingerprint())
    build.ensure_built(build.fingerprint())
    monkeypatch.setenv("CXX", os.environ["CXX"] + " -m64")
    build.ensure_built(build.fingerprint())
    assert compiled().count(recipe.EXTENSION) == 2


@pytest.mark.parametrize("file", ["conftest.py", "test_it.py"])
def test_a_build_says_so_under_pytest(compiled, tmp_path, file):
    (tmp_path / file).write_text(BUILD)
    result = run([sys.executable, "-m", "pytest"], check=False, cwd=tmp_path, PYTHONPATH=ROOT)
    assert "mydev: building for torch" in result.stderr


def test_only_builds_that_are_long_unused_are_removed(compiled):
    root, long_ago = Path(os.environ["MYDEV_BUILD_DIR"]), time.time() - 40 * 86400
    names = ["torch-2.1.0-0123abcd", "torch-2.2.0-0123abcd", "torch-notes"]
    for name in names:
        (root / name).mkdir(parents=True)
        (root / name / "lock").touch()
        os.utime(root / name / "lock", (long_ago, long_ago))
    (root / names[1] / build.STAMP).touch()
    built = build.ensure_built(build.fingerprint())
    for file in built.iterdir():
        os.utime(file, (long_ago, long_ago))
    build.ensure_built(build.fingerprint())
    assert {folder.name for folder in root.iterdir()} == {built.name, *names[1:]}


@pytest.mark.parametrize(("given", "expected"), [("/big", "/big"), ("here", "/home/me/.cache")])
def test_a_relative_cache_folder_is_ignored(monkeypatch, given, expected):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("XDG_CACHE_HOME", given)
    assert build.cache_folder() == Path(expected, "torch_mydev")


@pytest.mark.parametrize(
    ("group", "files", "jobs"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/memory.max": "max"}, 64),
        ("0::/a/b", {"a/cpu.max": "250000 100000"}, 3),
        ("0::/not/mounted", {"memory.max": str(5 << 20)}, 5),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "200", "cpu/cpu.cfs_period_us": "100"}, 2),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": "1000"}, 1),
    ],
)
def test_jobs_follow_the_containers_limits(tmp_path, monkeypatch, group, files, jobs):
    files = {"proc/self/cgroup": group} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(limits, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert limits.jobs(1 << 20) == jobs
