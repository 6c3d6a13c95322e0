"""Importing this builds the C++ extension if need be, and gives that module in place of this."""

import importlib.util
import sys

from torch_mydev import _backend
from torch_mydev._backend import build, recipe

_spec = importlib.util.spec_from_file_location(__name__, build.folder() / recipe.EXTENSION)
assert _spec is not None and _spec.loader is not None
try:
    _extension = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(_extension)
except ImportError as error:
    raise build.BuildError(
        f"{_backend.name}: the build in {build.folder()} does not load; delete that folder to "
        "rebuild"
    ) from error
sys.modules[__name__] = _extension
