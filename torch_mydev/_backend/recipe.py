"""What the C++ build compiles, and with which flags."""

import math
import os
import platform
import shlex
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from torch_mydev import _backend

# Each folder of csrc/drivers, with the flags that it needs. The first is the default.
DRIVERS: dict[str, list[str]] = {
    "host": [],
    "starter": [],
    "opencl": ["-ldl"],
}
EXTENSION = "_C" + sysconfig.get_config_var("EXT_SUFFIX")

_PACKAGE = Path(__file__).resolve().parents[1]
IN_CHECKOUT = not (_PACKAGE / "csrc").is_dir()
SOURCES = (_PACKAGE.parent if IN_CHECKOUT else _PACKAGE) / "csrc"

# The folders of the extension. Each includes only those before it.
LAYERS = "driver core memory torch bridge autograd ops distributed tools python".split()
_UNIT_BYTES = 75_000
# Each of these gets a unit of its own, so that its neighbours rebuild quickly.
_SLOW_FILES = {"ops/autocast.cpp", "drivers/host/kernels/cross_entropy.cpp"}
# These spend their time in torch or Gloo, so optimising them harder would only slow the build.
_GLUE = ("distributed", "python", "ops-autocast")
# A port's files compile one by one, since their private names may meet.
_JOINED_DRIVERS = ("host", "opencl")
_FLAGS = "-O2 -DNDEBUG -fPIC -fvisibility=hidden -fno-plt -pthread -Wall -Wextra".split()
_KERNEL_FLAGS = "-fno-math-errno -fno-strict-aliasing -ffp-contract=fast -Wno-psabi".split()
# In link order; see Note [One source, three instruction sets].
_INSTRUCTION_SETS = {
    "portable": "-O1" if platform.machine() == "x86_64" else "",  # Few x86 processors need it.
    "avx2": "-mavx2 -mfma -mf16c",
    "avx512": "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c",
}


class BuildError(ImportError):
    pass


def driver_file(name: str) -> str:
    return f"libmydev_{name}.so"


def _words_of(variable: str) -> list[str]:
    text = os.environ.get(variable, "")
    try:
        return shlex.split(text)
    except ValueError as error:
        raise BuildError(f"{_backend.name}: {variable}={text!r} can't be read: {error}") from None


def compiler() -> list[str]:
    return _words_of("CXX") or ["c++"]


def toolchain() -> str:
    """All that a build depends on, other than the sources."""
    torch_build = [torch.__version__, torch.version.git_version]
    return " ".join([*torch_build, EXTENSION, *compiler(), *_words_of("MYDEV_CXXFLAGS")])


def ninja_lines(folder: Path) -> Iterator[str]:
    yield from _rules()
    yield from _extension_lines(folder)
    for name in DRIVERS:
        yield from _driver_lines(folder, name)


def package_ninja_lines(name: str, sources: Path, flags: Sequence[str]) -> Iterator[str]:
    """For a vendor's driver, all of whose files compile one by one."""
    yield from _rules()
    own, for_linking = _split(flags)
    # A later ABI adds members at the end of its structs, and these may stay 0.
    own = ["-Wno-missing-field-initializers", f"-I{sources}", *own]
    objects = [
        _Object(file, own, f"{file.relative_to(sources)}.o")
        for file in sorted(sources.rglob("*"))
        if file.suffix in (".c", ".cc", ".cpp")
    ]
    if not objects:
        raise BuildError(f"{name}: the driver's folder {sources} has no C or C++ file")
    yield from _library_lines(driver_file(name), objects, [*for_linking, "-Wl,--no-undefined"])


def _split(flags: Sequence[str]) -> tuple[list[str], list[str]]:
    """Those for compiling, and those for linking."""
    for_linking = [flag for flag in flags if flag.startswith(("-l", "-L", "-Wl,"))]
    return [flag for flag in flags if flag not in for_linking], for_linking


def _rules() -> Iterator[str]:
    extra = _words_of("MYDEV_CXXFLAGS")
    yield f"cxx = {_words(compiler())}"
    yield "rule compile"
    common = _words([*_FLAGS, "-I", SOURCES])
    yield f"  command = $cxx {common} $flags {_words(extra)} -MMD -MF $out.d -c $in -o $out"
    yield "  depfile = $out.d"
    yield "  deps = gcc"
    yield "  description = $out"
    yield "rule link"
    # Other processes take a library that is there for a finished one.
    link = f"$cxx -shared -pthread $in $flags {_words(extra)} -o $out.part"
    yield f"  command = {link} && mv $out.part $out"
    yield "  description = $out"


def _extension_lines(folder: Path) -> Iterator[str]:
    root = Path(torch.__file__).parent
    flags: list[str | Path] = [
        *("-isystem", root / "include", "-isystem", root / "include" / "kineto"),
        *("-isystem", sysconfig.get_path("include")),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
    ]
    # GCC and Clang both look for a header's compiled form beside it.
    header = _join(folder, "all.h", [SOURCES / "precompiled.h"])
    compiled = _Object(header, [*flags, "-x", "c++-header"], f"{header}.gch")
    yield from compiled.lines()
    objects = [_Object(SOURCES / "driver/loader.cpp", flags, "loader.o")]  # It needs no torch.
    for layer in LAYERS[1:]:
        if layer != "distributed" or torch.distributed.is_available():
            for unit in _units(folder, layer, sorted((SOURCES / layer).rglob("*.cpp"))):
                level = ["-O1"] if unit.name.startswith(_GLUE) else []
                objects.append(
                    _Object(unit, [*flags, *level, "-include", header], f"{unit}.o", compiled)
                )
    # No run path is needed, since torch has loaded these by the time that the extension loads.
    libraries = ["-L", root / "lib", "-lc10", "-ltorch_cpu", "-ltorch_python", "-ldl"]
    yield from _library_lines(EXTENSION, objects, libraries)


def _units(folder: Path, prefix: str, sources: list[Path]) -> Iterator[Path]:
    """Joins one folder's files, several at a time.

    The compiler spends seconds per unit on headers, however little of ours it holds. So a name that
    is private to a file must still be unique in its folder.
    """
    slow = [file for file in sources if file.relative_to(SOURCES).as_posix() in _SLOW_FILES]
    yield from (_join(folder, f"{prefix}-{file.name}", [file]) for file in slow)
    rest = [file for file in sources if file not in slow]
    count = math.ceil(sum(file.stat().st_size for file in rest) / _UNIT_BYTES)
    for index in range(count):
        yield _join(folder, f"{prefix}-{index}.cpp", rest[index::count])


def _join(folder: Path, name: str, sources: Sequence[Path]) -> Path:
    text = "".join(f'#include "{file.relative_to(SOURCES).as_posix()}"\n' for file in sources)
    if not (folder / name).exists() or (folder / name).read_text("utf-8") != text:
        (folder / name).write_text(text, "utf-8")
    return Path(name)


def _driver_lines(folder: Path, name: str) -> Iterator[str]:
    own, for_linking = _split(DRIVERS[name])
    files = sorted(SOURCES.glob(f"drivers/{name}/*.cpp"))
    kernels = sorted(SOURCES.glob(f"drivers/{name}/kernels/*.cpp"))
    if name in _JOINED_DRIVERS:
        files, kernels = (
            list(_units(folder, name, files)),
            list(_units(folder, f"{name}-kernels", kernels)),
        )
    objects = [_Object(file, own, f"{name}/{file.stem}.o") for file in files]
    for isa, isa_flags in _INSTRUCTION_SETS.items():
        if isa == "portable" or platform.machine() == "x86_64":
            flags = [*own, *_KERNEL_FLAGS, f"-DMYDEV_ISA={isa}", *isa_flags.split()]
            objects += [_Object(file, flags, f"{name}/{isa}/{file.stem}.o") for file in kernels]
    yield from _library_lines(driver_file(name), objects, for_linking)


@dataclass
class _Object:
    source: Path
    flags: Sequence[str | Path]
    name: str
    after: "_Object | None" = None

    def lines(self) -> Iterator[str]:
        needed = f" | {_path(self.after.name)}" if self.after else ""
        yield f"build {_path(self.name)}: compile {_path(self.source)}{needed}"
        language = ["-x", "c"] if self.source.suffix == ".c" else ["-std=c++20"]
        yield f"  flags = {_words([*language, *self.flags])}"


def _library_lines(name: str, objects: list[_Object], flags: Sequence[object]) -> Iterator[str]:
    for item in objects:
        yield from item.lines()
    yield f"build {name}: link {' '.join(_path(item.name) for item in objects)}"
    yield f"  flags = {_words(flags)}"


def _words(words: Sequence[object]) -> str:
    """Quoted for the shell, then for ninja."""
    return shlex.join(map(str, words)).replace("$", "$$")


def _path(path: Path | str) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")
