"""Builds test drivers from wrapped_driver.c."""

import json
from pathlib import Path

from support import ROOT, run
from torch_mydev._backend import build


def build_driver(folder, change):
    """A driver that is the host's, after the C statement `change` on its `table`."""
    library = folder / "wrapped driver.so"
    host = build.library_of("host")
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", f"-I{ROOT / 'csrc'}"]
    flags += [f"-DHOST_DRIVER={json.dumps(str(host))}", f"-DCHANGE={change}"]
    run(["cc", *flags, Path(__file__).with_name("wrapped_driver.c"), "-o", library, "-ldl"])
    return library


VERSION_1_0 = "table.size = offsetof(MydevDriver, buffer_wrap); table.abi_minor = 0"
# Only the required slots: no mapping, pinning, fill, kernels or sleep.
MINIMAL = 'table.size = offsetof(MydevDriver, buffer_map); table.name = "minimal"'
