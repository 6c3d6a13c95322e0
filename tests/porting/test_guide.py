"""Follows docs/porting.md as a new vendor would: from an installed wheel, in an empty folder."""

import re
import shutil
import sys
import time

import pytest
import torch

from support import ROOT, run
from support.environments import Environment, copy_working_tree
from torch_mydev._backend import build, recipe

pytestmark = pytest.mark.slow
BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs/porting.md").read_text(), re.S | re.M)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return copy_working_tree(tmp_path_factory.mktemp("wheel") / "source")


def install_wheel(vendor, source):
    """With this checkout's build of the extension in the cache, which would take minutes."""
    shutil.rmtree(source / "dist", ignore_errors=True)
    run([sys.executable, "-m", "build", "--wheel", "--no-isolation", source])
    vendor("python", "-m", "pip", "install", "--upgrade", *source.glob("dist/*.whl"))
    code = "from torch_mydev._backend import build; print(build.fingerprint())"
    fingerprint = vendor("python", "-c", code, MYDEV_ACTIVATE=0).stdout.strip()
    kept = vendor.folder / "cache/torch_mydev" / f"torch-{torch.__version__}-{fingerprint}"
    kept.mkdir(parents=True)
    shutil.copy(build.folder() / recipe.EXTENSION, kept)
    (kept / build.STAMP).write_text(fingerprint)


@pytest.fixture(scope="module")
def vendor(tmp_path_factory, source):
    folder = tmp_path_factory.mktemp("vendor")
    python = Environment(folder, XDG_CACHE_HOME=folder / "cache")
    install_wheel(python, source)
    return python


@pytest.fixture(scope="module")
def printed(vendor):
    """What each shell block of the guide prints. The other blocks are files, named in line one."""
    (_, scaffold), *rest = BLOCKS
    start, outputs = time.monotonic(), []
    vendor("bash", "-ec", scaffold.splitlines()[0])
    project = vendor.folder / "torch_acme"
    for language, text in rest:
        if language == "sh":
            process = vendor("bash", "-ec", text, cwd=project)
            outputs.append((text, process.stdout + process.stderr))
            print(f"{time.monotonic() - start:.0f} s after `new`: {text.splitlines()[-1]}")
        else:
            (project / text.split()[1]).write_text(text)
    return lambda words: [output for text, output in outputs if words in text]


def test_the_package_trains_the_demo_on_its_own_driver(printed):
    (output,) = printed(" demo")
    assert float(re.search(r"^acme +([\d.]+)%", output, re.M)[1]) >= 95
    assert re.search(r"^driver +acme ", output, re.M)
    assert "building for torch" not in output
    assert all("the driver keeps the contract" in output for output in printed("check-driver"))
    assert re.search(r"^ok +hardsigmoid", printed("check-driver")[1], re.M)


def test_the_projects_folder_does_not_hide_the_package(vendor, printed):
    vendor("python", "-c", "import torch, torch_acme; torch.ones(1).acme()")


def test_each_step_moves_an_op_off_the_bridge(printed):
    paths = [dict(re.findall(r"^aten::(\S+) +(\w+)", out, re.M)) for out in printed("census")]
    assert [found["hardsigmoid"] for found in paths] == ["bridged", "native", "native"]
    assert [found["dot"] for found in paths] == ["bridged", "bridged", "native"]
    assert [found.get("square") for found in paths] == [None, None, "native"]


def test_the_new_kernels_conform(printed):
    assert re.search(r"^all .* 100\.00%$", printed(" conformance ")[0], re.M)


def test_the_package_passes_its_tests_unedited_under_a_later_release(vendor, source, printed):
    def edit(path, old, new):
        text = (source / path).read_text()
        assert old in text
        (source / path).write_text(text.replace(old, new))

    edit("torch_mydev/__init__.py", '__version__ = "', '__version__ = "99.')
    edit("csrc/driver/mydev_driver.h", "} MydevDriver;", "void (*later)(void);\n} MydevDriver;")
    edit("csrc/driver/mydev_driver.h", "ABI_MINOR 1", "ABI_MINOR 2")
    install_wheel(vendor, source)
    project = vendor.folder / "torch_acme"
    shown = vendor("python", "-m", "torch_acme", "info", cwd=project).stdout
    assert re.search(r"^torch-mydev +99\..*^driver +acme \(ABI 1\.2\)", shown, re.M | re.S)
    assert " passed" in vendor("python", "-m", "pytest", cwd=project).stdout
