"""The MYDEV_* environment variables that configure the device."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from _torch_mydev_entry import read_setting
from torch_mydev import _build

_MAX_DEVICES = 64


@dataclass(frozen=True)
class Settings:
    driver: str | Path  # The name of a built-in driver, or a library's path.
    device_count: int


def read() -> Settings:
    """Raises ValueError, naming the variable, for one that can't be used."""
    return Settings(_driver(), _device_count())


def _driver() -> str | Path:
    text = read_setting("MYDEV_DRIVER") or "host"
    if text.lower() in _build.DRIVERS:
        return text.lower()
    path = Path(os.path.expanduser(text)).absolute()
    if not os.path.isfile(path):
        raise ValueError(
            f'mydev: MYDEV_DRIVER="{text}" is not a built-in driver '
            f"({', '.join(_build.DRIVERS)}), and there is no file {path}"
        )
    return path


def _device_count() -> int:
    text = read_setting("MYDEV_DEVICE_COUNT") or "2"
    if not re.fullmatch(r"\+?[0-9]{1,9}", text) or not 1 <= int(text) <= _MAX_DEVICES:
        raise ValueError(
            f'mydev: MYDEV_DEVICE_COUNT="{text}" is not a whole number from 1 to {_MAX_DEVICES}'
        )
    return int(text)
