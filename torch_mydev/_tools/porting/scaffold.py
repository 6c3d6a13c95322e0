"""Writes a vendor's package, or this whole project again under another name."""

import io
import os
import re
import shutil
import tokenize
from collections.abc import Iterator
from pathlib import Path

from torch_mydev._backend import DEFAULT_NAME as NAME
from torch_mydev._backend import names, recipe
from torch_mydev._tools.porting import driver_package

_PACKAGE = Path(__file__).resolve().parents[2]
_TITLE = NAME.title().replace("_", "")
_SHORTEST = 3  # Macros start with the name, and those of a shorter one meet the system's.
# These tests start with `new`, or have a binary file, which keeps this project's name.
_LEFT_OUT = tuple(
    f"tests/porting/{start}"
    for start in (
        "test_forking",
        "test_guide",
        "test_package",
        "package/",
        "test_call_v1",
        "call_v1",
    )
)

_README = """\
# torch-mydev

A PyTorch backend for `torch.device("mydev")`. Every op already runs: those that the device has no
kernel for go through torch's CPU kernels. The driver to fill in is `csrc/drivers/starter/`, and
[the guide](docs/forking.md) gives the order.

You need Linux, Python 3.10 or later, torch 2.13 or later, and a C++20 compiler.

```sh
make demo                 # sets up .venv, builds, and trains a digit classifier on the device
make test                 # the runtime's tests, on the reference driver, and those of yours
make conformance-quick    # grades the device, on your driver, against the CPU
```

The new name has changed the length of lines. Run `make format` once, and then add `make lint` to
`.ci/run`. The figures in `docs/` were measured on the reference driver, `csrc/drivers/host/`.

"""


def create(name: str, out: Path, driver_only: bool = False) -> None:
    """Raises ValueError, before anything is written, for a name or a folder that won't do."""
    if NAME in name:
        raise ValueError(f'"{name}" holds this project\'s own name')
    names.check(name, _SHORTEST)
    _write(driver_package.files(name) if driver_only else _renamed_project(name), out)


def _renamed_project(name: str) -> dict[str, bytes]:
    files = {path: file for path, file in _sources() if not path.startswith(_LEFT_OUT)}
    if _would_clash_in_cxx(name) or any(_would_shadow(name, file) for file in files.values()):
        raise ValueError(f'"{name}" is taken: it is a word of Python or of the project\'s code')
    return {_rename(path, name): _contents(path, file, name) for path, file in files.items()}


def _write(files: dict[str, bytes], out: Path) -> None:
    out = Path(os.path.realpath(out))  # Or "absent/.." would pass for a new folder.
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ValueError(f"{out} is there already, and is not an empty folder")
    was_there = out.exists()
    try:
        for path, contents in files.items():
            (out / path).parent.mkdir(parents=True, exist_ok=True)
            (out / path).write_bytes(contents)
            if contents.startswith(b"#!"):
                (out / path).chmod(0o755)
    except (OSError, KeyboardInterrupt) as error:
        for made in list(out.iterdir()) if was_there else [out] * out.exists():
            shutil.rmtree(made) if made.is_dir() else made.unlink()
        if isinstance(error, KeyboardInterrupt):
            raise
        raise ValueError(f"can't write to {out}: {error.strerror}") from None


def _sources() -> Iterator[tuple[str, Path]]:
    """Each file's path in the project, and where it is now: in a checkout, or in the package."""
    rest = _PACKAGE.parent if recipe.IN_CHECKOUT else _PACKAGE / "_project"
    # The manifest has a line for each file or folder that is neither the package nor its modules.
    listed = [
        line.split()[1]
        for line in (rest / "MANIFEST.in").read_text("utf-8").splitlines()
        if line.startswith(("graft ", "include "))
    ]
    roots = {path: rest / path for path in listed}
    roots |= {"csrc": recipe.SOURCES, _PACKAGE.name: _PACKAGE}
    for module in ("_torch_mydev_entry.py", "_torch_mydev_pytest.py"):
        roots[module] = _PACKAGE.parent / module
    for path, root in roots.items():
        for file in sorted(root.rglob("*")) if root.is_dir() else [root]:
            parts = file.relative_to(root).parts
            is_shipped = root == _PACKAGE and parts[0] in ("csrc", "_project")
            if not is_shipped and not file.is_dir() and "__pycache__" not in parts:
                yield "/".join([path, *parts]), file


def _would_clash_in_cxx(name: str) -> bool:
    """Whether a renamed type or macro would be one that is there already."""
    texts = (
        file.read_text("utf-8")
        for file in recipe.SOURCES.rglob("*")
        if file.suffix in (".h", ".cpp")
    )
    words = {
        word for text in texts for word in re.findall(r"\b[A-Z]\w+", text) if word != NAME.upper()
    }
    return any(_rename(word, name) in words - {word} for word in words if NAME in word.lower())


def _would_shadow(name: str, file: Path) -> bool:
    """Whether a Python file uses both the old name and the new one as variables."""
    text = file.read_text("utf-8") if file.suffix == ".py" else ""
    if NAME not in text or name not in text:
        return False
    words = [token.string for token in tokenize.generate_tokens(io.StringIO(text).readline)]
    return {NAME, name} <= {
        word for last, word in zip(["", *words], words, strict=False) if last != "."
    }


def _contents(path: str, file: Path, name: str) -> bytes:
    try:
        text = _for_a_vendor(path, file.read_text("utf-8"))
    except UnicodeDecodeError:  # A picture.
        return file.read_bytes()
    if path.startswith(("csrc/", "docs/")):
        # As a C++ namespace, the bare name could be a keyword, or a function of the C library.
        text = re.sub(rf'(?<=namespace ){NAME}\b|(?<!["`])\b{NAME}(?=::)', f"torch_{NAME}", text)
    return _rename(text, name).encode()


def _for_a_vendor(path: str, text: str) -> str:
    if path == "README.md":
        return _README + text[text.index("## Documentation") :]
    if path == "CHANGELOG.md":  # The new project has had no release.
        return text.partition("\n## ")[0]
    if path == "torch_mydev/_backend/recipe.py":
        starter = '    "starter": [],\n'
        return re.sub(
            r"(?m)^DRIVERS.*\n", lambda line: line[0] + starter, text.replace(starter, "")
        )
    if path == "pyproject.toml":
        text = re.sub(r"(?m)^description = .*", 'description = "A PyTorch backend for mydev"', text)
        return text.replace('ignore = ["', 'ignore = ["E501", "')
    if path == "docs/forking.md":  # Its first step is done, and its example is this project now.
        text = re.sub(
            r"(?s) This guide makes.*?Install it", "\n\n## 1. Install\n\nInstall it", text
        )
        return text.replace("acme", NAME).replace("ACME", NAME.upper()).replace("Acme", _TITLE)
    if path == "docs/porting.md":  # Its example may have the new name.
        return text.replace("acme", "widget")
    if path == "Makefile":
        return re.sub(r"(?m)^# .*\ntest-(fork|port).*\n.*\n\n| test-(fork|port)\S*", "", text)
    if path == "docs/architecture.md":
        return re.sub(r"(?m)^\| `make test-(fork|port)`.*\n", "", text)
    if path == ".ci/run":
        return text.replace(" lint build", " build")
    return text


def _rename(text: str, name: str) -> str:
    forms = {
        NAME: name,
        NAME.upper(): name.upper(),
        _TITLE: name.title().replace("_", ""),
    }
    return re.sub("|".join(forms), lambda old: forms[old[0]], text)
