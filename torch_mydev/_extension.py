"""Finds or builds the extension for the installed torch, and loads it as torch_mydev._C."""

import functools
import importlib.util
import sys
from pathlib import Path

from torch_mydev import _build


@functools.cache
def load() -> Path:
    """Returns the folder that holds the extension and the built-in drivers."""
    expected = _build.fingerprint()
    # An install without build isolation leaves a build here, which fits until torch changes.
    folder = Path(__file__).parent / "_lib"
    if not _build.is_current(folder, expected):
        folder = _build.ensure_built(expected)

    spec = importlib.util.spec_from_file_location("torch_mydev._C", folder / _build.EXTENSION)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise _build.BuildError(
            f"mydev: the build in {folder} does not load; delete that folder to rebuild"
        ) from error
    sys.modules[spec.name] = module
    return folder
