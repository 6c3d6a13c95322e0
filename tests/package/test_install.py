"""Each way to install gives a package that trains outside the checkout."""

import shutil
import sys

import pytest
import torch

from support import run
from support.environments import Environment, copy_working_tree
from torch_mydev._backend import build, recipe

pytestmark = pytest.mark.slow

USE = """
import torch, torch_mydev
x = torch.zeros(1, 2, device="mydev", requires_grad=True)
torch.nn.functional.cross_entropy(x, torch.tensor([0], device="mydev")).backward()
print(x.grad.tolist(), torch_mydev.__file__)
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working tree, in a folder with an awkward name."""
    folder = copy_working_tree(tmp_path_factory.mktemp("source") / "my clone")
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
        run(["git", *command], cwd=folder)
    return folder


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """It has this checkout's build, which an install finds only if its sources are whole."""
    folder = tmp_path_factory.mktemp("cache")
    kept = folder / "torch_mydev" / f"torch-{torch.__version__}-{build.fingerprint()}"
    kept.mkdir(parents=True)
    for name in (recipe.EXTENSION, recipe.driver_file("host"), build.STAMP):
        shutil.copy(build.folder() / name, kept)
    return folder


@pytest.fixture
def venv(tmp_path, cache):
    return Environment(tmp_path, XDG_CACHE_HOME=cache)


def install_and_use(venv, *arguments, **settings):
    installed = venv("python", "-m", "pip", "install", *arguments, **settings).stdout.splitlines()[
        -1
    ]
    assert installed.startswith("Successfully installed torch")
    assert len(installed.split()) == 3, "pip installed more than this package"
    used = venv("python", "-c", USE)
    assert "building" not in used.stderr
    assert used.stdout == f"[[-0.5, 0.5]] {venv.packages}/torch_mydev/__init__.py\n"
    assert "mydev:0" in venv("mydev", "info").stdout


def test_plain_install(venv, source):
    install_and_use(venv, source)


def test_git_url(venv, source):
    install_and_use(venv, "git+" + source.as_uri())


def test_wheel_from_an_sdist(venv, source, tmp_path):
    run([sys.executable, "-m", "build", "--outdir", tmp_path, source])
    install_and_use(venv, *tmp_path.glob("*-py3-none-any.whl"))


def test_install_without_isolation_and_a_new_build_for_another_torch(venv, source):
    install_and_use(venv, "--no-build-isolation", source)
    other_torch = "import os, torch; torch.__version__ = '2.99.0'; os.environ['CXX'] = 'false'; "
    with pytest.raises(AssertionError, match=r"building for torch 2\.99\.0"):
        venv("python", "-c", other_torch + "import torch_mydev")
