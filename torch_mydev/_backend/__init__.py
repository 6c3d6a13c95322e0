"""What all layers stand on: the device's name, the settings and the build."""

from dataclasses import dataclass
from pathlib import Path

DEFAULT_NAME = "mydev"


@dataclass(frozen=True)
class Package:
    """The Python package that provides the device: a vendor's, or this one."""

    name: str  # Of the device.
    module: str
    driver: Path | None = None  # A library, or a folder of sources. If None, the settings choose.
    flags: tuple[str, ...] = ()


# Activation sets these. Read them as `_backend.name`, since an imported copy would not follow.
package = Package(DEFAULT_NAME, "torch_mydev")
name = DEFAULT_NAME
is_active = False
