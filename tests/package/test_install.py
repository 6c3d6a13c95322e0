"""Each way to install gives a package that trains outside the checkout."""

import os
import shutil
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest

from support import ROOT, run
from torch_mydev import _extension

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
    folder = tmp_path_factory.mktemp("source") / "my clone"
    for name in run(["git", "ls-files", "-co", "--exclude-standard"]).stdout.splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
        run(["git", *command], cwd=folder)
    return folder


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """Installs of the same sources share a build, so only the first compiles."""
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def venv(tmp_path, cache):
    """Runs a command of a new environment, which has links to this one's packages, but not ours."""
    folder = tmp_path / "venv"
    run([sys.executable, "-m", "venv", "--without-pip", folder])
    (packages,) = folder.glob("lib/*/site-packages")
    here = Path(distribution("torch").locate_file(""))
    for path in here.iterdir():
        if "torch_mydev" not in path.name:
            (packages / path.name).symlink_to(path)

    def in_venv(program, *arguments, **settings):
        # This environment's scripts have ninja.
        settings |= {"XDG_CACHE_HOME": cache, "PATH": f"{sys.prefix}/bin:{os.environ['PATH']}"}
        return run([folder / "bin" / program, *arguments], cwd=tmp_path, **settings)

    in_venv.packages = packages
    return in_venv


def install_and_use(venv, *arguments, **settings):
    installed = venv("python", "-m", "pip", "install", *arguments, **settings).stdout.splitlines()[
        -1
    ]
    assert installed.startswith("Successfully installed torch")
    assert len(installed.split()) == 3, "pip installed more than this package"
    used = venv("python", "-c", USE)
    assert used.stdout == f"[[-0.5, 0.5]] {venv.packages}/torch_mydev/__init__.py\n"
    assert "mydev:0" in venv("mydev", "info").stdout
    return used


def test_plain_install(venv, source):
    install_and_use(venv, source)


def test_git_url(venv, source):
    install_and_use(venv, "git+" + source.as_uri())


def test_wheel_from_an_sdist(venv, source, tmp_path):
    run([sys.executable, "-m", "build", "--outdir", tmp_path, source])
    install_and_use(venv, *tmp_path.glob("*-py3-none-any.whl"))


def test_install_without_isolation_builds_ahead_and_rebuilds_for_another_torch(venv, source):
    # The sources are this checkout's, so its build spares the installer from compiling again.
    built = _extension.load().parent
    used = install_and_use(venv, "--no-build-isolation", source, MYDEV_BUILD_DIR=built)
    assert "building" not in used.stderr
    assert f"{venv.packages}/torch_mydev/_lib" in venv("mydev", "info").stdout

    other_torch = "import os, torch; torch.__version__ = '2.99.0'; os.environ['CXX'] = 'false'; "
    with pytest.raises(AssertionError, match=r"building for torch 2\.99\.0"):
        venv("python", "-c", other_torch + "import torch_mydev")
