"""What `new` writes and refuses. test_forking.py builds and runs a project."""

import ast
import os
import re
import sys

import pytest

from support import run
from torch_mydev._tools.porting.scaffold import create


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("new")
    run([sys.executable, "-m", "torch_mydev", "new", "quux_chip"], cwd=folder)
    return folder / "torch_quux_chip"


def test_no_trace_of_the_old_name(project):
    files = [path for path in project.rglob("*") if path.is_file()]
    assert len(files) > 200
    assert [path for path in files if "mydev" in str(path.relative_to(project)).lower()] == []
    assert [path for path in files if b"mydev" in path.read_bytes().lower()] == []


def test_it_is_a_whole_project_on_the_driver_to_fill_in(project):
    for path in ("README.md", "docs/porting.md", "tests/conftest.py", ".gitignore", "Makefile"):
        assert (project / path).is_file()
    assert "namespace torch_quux_chip" in (project / "csrc/torch/profiler.cpp").read_text()
    assert os.access(project / ".ci/run", os.X_OK)
    assert "\nmake test\n" in (project / ".ci/run").read_text()
    for file in project.rglob("*.py"):
        ast.parse(file.read_text())
    assert 'name = "torch-quux_chip"' in (project / "pyproject.toml").read_text()
    assert (
        '{\n    "starter": [],\n    "host"'
        in (project / "torch_quux_chip/_backend/recipe.py").read_text()
    )
    assert (
        "QuuxChipDriver* quux_chip_get_driver"
        in (project / "csrc/driver/quux_chip_driver.h").read_text()
    )


def test_its_guide_and_targets_are_about_it(project):
    guide = (project / "docs/forking.md").read_text()
    assert 'QUUX_CHIP_NATIVE("dot"' in guide
    assert "namespace torch_quux_chip {" in guide
    assert "acme" not in guide.lower()
    assert " new " not in guide.split("## 2.")[0]
    for path in ("Makefile", ".ci/run", "docs/architecture.md"):
        assert not re.search("test-(fork|port)", (project / path).read_text())


@pytest.mark.parametrize(
    ("name", "words"),
    [
        *(
            (name, "can't be a device's name")
            for name in ("My-Dev", "npu2", "", "a b", "../x", "é")
        ),
        *(
            (name, "torch has a device")
            for name in ("cuda", "cpu", "xla", "privateuseone", "sparse", "onnx")
        ),
        *((name, "a word of Python") for name in ("class", "pytest", "native")),
        ("mydev_two", "this project's own name"),
    ],
)
def test_bad_name_is_refused_before_anything_is_written(tmp_path, name, words):
    with pytest.raises(ValueError, match=words):
        create(name, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_folder_must_be_empty_or_absent(tmp_path):
    (tmp_path / "notes").write_text("mine")
    for out in (tmp_path, tmp_path / "notes", tmp_path / "absent/.."):
        with pytest.raises(ValueError, match="not an empty folder"):
            create("quux", out)
    with pytest.raises(ValueError, match="can't write to"):
        create("quux", tmp_path / "notes/below")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("notes", "mine")]
    (tmp_path / "empty").mkdir()
    create("quux", tmp_path / "empty")
    assert (tmp_path / "empty/torch_quux/__init__.py").is_file()
