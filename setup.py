"""Ships the project inside the package, and builds csrc/ too where the user's torch is in sight.

pip's isolated build can't see that torch, so it makes a pure wheel, which builds at first import.
"""

import importlib.util
import runpy
import shutil
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
BUILD = None
if importlib.util.find_spec("torch"):
    BUILD = runpy.run_path(str(ROOT / "torch_mydev" / "_build.py"))
    if BUILD["find_ninja"]() is None:  # pip installs it with the package, in time for the import.
        BUILD = None


class BuildPackage(build_py):
    def run(self) -> None:
        if self.editable_mode:
            return
        package = Path(self.build_lib, "torch_mydev")
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        for line in (ROOT / "MANIFEST.in").read_text("utf-8").splitlines():
            verb, _, name = line.partition(" ")
            target = package / name if name == "csrc" else package / "_project" / name
            if verb == "graft":
                shutil.copytree(ROOT / name, target, ignore=shutil.ignore_patterns("__pycache__"))
            elif verb == "include":
                shutil.copy(ROOT / name, target)
        if BUILD is not None:
            folder = BUILD["ensure_built"](BUILD["fingerprint"]())
            (package / "_lib").mkdir()
            for name in (*BUILD["products"](), BUILD["STAMP"]):
                shutil.copy(folder / name, package / "_lib")


class Wheel(Distribution):
    def has_ext_modules(self) -> bool:
        return BUILD is not None


setup(cmdclass={"build_py": BuildPackage}, distclass=Wheel)
