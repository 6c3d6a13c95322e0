"""Virtual environments and copies of the project, for the tests that install it."""

import os
import shutil
import sys
from importlib.metadata import distribution
from pathlib import Path

from support import ROOT, run


def copy_working_tree(folder):
    not_sources = (".git", ".venv*", "build", "dist", "*.egg-info", "__pycache__", ".*_cache")
    return shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(*not_sources))


class Environment:
    """A new one in `folder`, with links to the packages of this one, but not to ours."""

    def __init__(self, folder, **settings):
        self.folder, self.bin = folder, folder / "venv/bin"
        run([sys.executable, "-m", "venv", "--without-pip", self.bin.parent])
        (self.packages,) = self.bin.parent.glob("lib/*/site-packages")
        for path in Path(distribution("torch").locate_file("")).iterdir():
            if "torch_mydev" not in path.name:
                (self.packages / path.name).symlink_to(path)
        # This environment's scripts have ninja.
        self.settings = settings | {"PATH": f"{self.bin}:{sys.prefix}/bin:{os.environ['PATH']}"}

    def __call__(self, program, *arguments, **options):
        return run([program, *arguments], **{"cwd": self.folder} | self.settings | options)
