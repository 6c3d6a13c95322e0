"""When and where the C++ is built. recipe.py says what."""

import contextlib
import fcntl
import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch

import _torch_mydev_entry
from torch_mydev import _backend
from torch_mydev._backend import limits, recipe
from torch_mydev._backend.recipe import BuildError

STAMP = "fingerprint"
_OLDEST_TORCH = (2, 13)
_BYTES_PER_JOB = 2 << 30
_DAYS_KEPT = 30
_Lines = Callable[[], Iterable[str]]  # Of a ninja file.


@functools.cache
def folder() -> Path:
    """The folder that holds the extension. It builds that if need be."""
    return ensure_built(fingerprint())


def everything() -> Path:
    """As folder(), with all the built-in drivers."""
    return ensure_built(fingerprint(), *map(recipe.driver_file, recipe.DRIVERS))


def library_of(driver: str | Path) -> Path:
    """Of a built-in driver's name, a folder of sources, or a library. It builds if need be."""
    if isinstance(driver, str):
        return ensure_built(fingerprint(), recipe.driver_file(driver)) / recipe.driver_file(driver)
    if not driver.is_dir():
        return driver
    return _build_package_driver(_backend.package.name, driver, _backend.package.flags)


def _build_package_driver(name: str, sources: Path, flags: Sequence[str]) -> Path:
    library = recipe.driver_file(name)
    where = f"{recipe.toolchain()} {sources} {recipe.SOURCES}"
    folder = _root(in_checkout=False) / f"torch-driver-{name}-{_digest(where)}"
    expected = _digest(where + repr(flags), sources, recipe.SOURCES / "driver")
    _ensure(folder, expected, [library], lambda: recipe.package_ninja_lines(name, sources, flags))
    return folder / library


def is_built() -> bool:
    expected = fingerprint()
    return is_current(_build_folder(expected), expected, [recipe.EXTENSION])


def fingerprint() -> str:
    """Changes with anything that makes a finished build unfit."""
    return _digest(recipe.toolchain(), recipe.SOURCES)


def _digest(text: str, *roots: Path) -> str:
    digest = hashlib.sha256(text.encode() + (Path(recipe.__file__).read_bytes() if roots else b""))
    for root in roots:
        for path in sorted(root.rglob("*")):
            if path.is_file() and not path.name.startswith("."):  # Editors leave such files.
                digest.update(path.relative_to(root).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()[:16]


def is_current(folder: Path, expected: str, products: Sequence[str] = ()) -> bool:
    try:
        stamped = (folder / STAMP).read_bytes() == expected.encode()
    except OSError:
        return False
    return stamped and all((folder / name).is_file() for name in products)


def cache_folder() -> Path:
    chosen = os.environ.get("XDG_CACHE_HOME", "")  # Its standard says to ignore a relative path.
    return Path(chosen if os.path.isabs(chosen) else os.path.expanduser("~/.cache"), "torch_mydev")


def ensure_built(expected: str, *drivers: str) -> Path:
    """Returns the folder of a build with this fingerprint, and makes one if there is none."""
    folder = _build_folder(expected)
    _ensure(folder, expected, [recipe.EXTENSION, *drivers], lambda: recipe.ninja_lines(folder))
    return folder


def _ensure(folder: Path, expected: str, products: list[str], lines: _Lines) -> None:
    if not is_current(folder, expected, products):
        _check_requirements()
        with _torch_mydev_entry.uncaptured():
            _build(folder, expected, products, lines)
    with contextlib.suppress(OSError):  # The cache may be read-only.
        os.utime(folder / STAMP)
        _remove_unused(folder.parent)


def _build(folder: Path, expected: str, products: list[str], lines: _Lines) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / "lock").open("w")
    except OSError as error:
        raise BuildError(
            f"{_backend.name}: can't build in {folder} ({error.strerror}); "
            "set MYDEV_BUILD_DIR to a folder that you can write to"
        ) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(
                f"{_backend.name}: waiting for another process's build in {folder}", file=sys.stderr
            )
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_current(folder, expected):
            # A library that is not asked for now must not pass for a current one later.
            for stale in (folder / STAMP, *folder.glob("*.so")):
                stale.unlink(missing_ok=True)
        if missing := [name for name in products if not (folder / name).is_file()]:
            (folder / "build.ninja").write_text("\n".join(lines()) + "\n", "utf-8")
            _run_ninja(folder, missing)
        if not is_current(folder, expected):
            (folder / STAMP).write_text(expected)


def _remove_unused(root: Path) -> None:
    """MYDEV_BUILD_DIR may hold other things, so a build is known by its name and its lock."""
    for lock in root.glob("torch-*/lock"):
        last_use = max(
            file.stat().st_mtime for file in (lock, lock.with_name(STAMP)) if file.exists()
        )
        is_ours = re.fullmatch(r"torch-.+-[0-9a-f]{8,16}", lock.parent.name)
        if is_ours and time.time() - last_use > _DAYS_KEPT * 86400:
            shutil.rmtree(lock.parent)


def _build_folder(expected: str) -> Path:
    # A checkout keeps its folder as the sources change, so that builds are incremental.
    key = (
        hashlib.sha256(recipe.toolchain().encode()).hexdigest()[:8]
        if recipe.IN_CHECKOUT
        else expected
    )
    return _root(recipe.IN_CHECKOUT) / f"torch-{torch.__version__}-{key}"


def _root(in_checkout: bool) -> Path:
    if chosen := os.environ.get("MYDEV_BUILD_DIR", "").strip():
        return Path(os.path.expanduser(chosen)).absolute()
    return recipe.SOURCES.parent / "build" if in_checkout else cache_folder()


def _check_requirements() -> None:
    if tuple(map(int, torch.__version__.split(".")[:2])) < _OLDEST_TORCH:
        oldest = ".".join(map(str, _OLDEST_TORCH))
        raise BuildError(
            f"{_backend.name}: torch {torch.__version__} is too old; run: pip install "
            f"'torch>={oldest}'"
        )
    if shutil.which(recipe.compiler()[0]) is None:
        raise BuildError(
            f"{_backend.name}: building for torch {torch.__version__} needs a C++20 compiler, and "
            f"{recipe.compiler()[0]} was not found; install g++, or set CXX"
        )
    if _find_ninja() is None:
        raise BuildError(f"{_backend.name}: building needs ninja; run: pip install ninja")
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        raise BuildError(f"{_backend.name}: building needs Python's headers; install python3-dev")


def _find_ninja() -> str | None:
    # A virtual environment's scripts are not on PATH unless it was activated.
    try:
        import ninja

        beside_python = shutil.which("ninja", path=ninja.BIN_DIR)
    except ImportError:
        beside_python = None
    return beside_python or shutil.which("ninja")


def _run_ninja(folder: Path, products: list[str]) -> None:
    name = _backend.package.name
    what = f"for torch {torch.__version__}" if recipe.EXTENSION in products else "of the driver"
    print(f"{name}: building {what.removeprefix('of ')} in {folder}", file=sys.stderr, flush=True)
    command = [str(_find_ninja()), f"-j{limits.jobs(_BYTES_PER_JOB)}", *products]
    environment = os.environ | {"NINJA_STATUS": f"{name}: [%f/%t] "}
    # Progress goes to standard error: standard output is the importing program's.
    if subprocess.run(command, cwd=folder, env=environment, stdout=2, check=False).returncode:
        raise BuildError(f"{name}: the build {what} failed; the compiler's messages are above")
    # An installed package's sources stay, so its objects can go.
    if not recipe.IN_CHECKOUT and recipe.EXTENSION in products:
        for leftover in (*folder.rglob("*.o"), *folder.glob("*.gch")):
            leftover.unlink()
