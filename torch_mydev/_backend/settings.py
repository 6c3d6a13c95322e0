"""The MYDEV_* environment variables that configure the device."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from _torch_mydev_entry import names_a_file, read_flag, read_setting
from torch_mydev import _backend
from torch_mydev._backend import gpu_file, gpus, recipe

_MAX_DEVICES = 64
_FALLBACKS = ("allow", "warn", "error")
_LEAST_MEMORY = 2 << 20  # The cache takes memory from the driver in steps of this size.
_SIZE = re.compile(
    r"([0-9]+\.?[0-9]*(?:e[0-9]{1,2})?|\.[0-9]+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE
)


@dataclass(frozen=True)
class Settings:
    driver: str | Path  # The name of a built-in driver, or a library's path.
    device_count: int
    memory: int  # Bytes per device; 0 leaves it to the driver.
    link_bandwidth: float  # Bytes per second; 0 is no limit.
    fallback: int  # An index into _FALLBACKS.
    forced_fallbacks: list[str]  # Globs of ops' names.
    compare: bool
    sanitizer: int  # 0 is off, and 2 looks for NaNs too.
    as_cuda: bool  # Also with a `gpu`, of whatever kind.
    gpu: gpus.Gpu | None


def read() -> Settings:
    """Raises ValueError, naming the variable, for one that can't be used."""
    try:
        return _read()
    except ValueError as error:
        cause = str(error).removeprefix(f"{_backend.DEFAULT_NAME}: ")
        raise ValueError(f"{_backend.name}: {cause}") from None


def _read() -> Settings:
    gpu = _gpu()
    memory = _memory(default=gpu.memory if gpu else 0)
    return Settings(
        _driver(),
        _device_count(gpu),
        memory,
        _link_bandwidth(),
        _fallback(),
        _forced_fallbacks(),
        read_flag("MYDEV_COMPARE", default=False),
        _sanitizer(),
        read_flag("MYDEV_AS_CUDA", default=False) or gpu is not None,
        replace(gpu, memory=memory) if gpu and memory else gpu,
    )


def find_gpu(text: str) -> gpus.Gpu:
    """By its name, or in a file. Raises ValueError, with a message that goes on from `text`."""
    return gpu_file.read(text) if names_a_file(text) else gpus.named(text)


def _gpu() -> gpus.Gpu | None:
    text = read_setting("MYDEV_GPU")
    try:
        return find_gpu(text) if text else None
    except ValueError as error:
        raise ValueError(f'MYDEV_GPU="{text}" {error}') from None


def _driver() -> str | Path:
    text = read_setting("MYDEV_DRIVER") or next(iter(recipe.DRIVERS))
    if text.lower() in recipe.DRIVERS:
        return text.lower()
    path = Path(os.path.expanduser(text)).absolute()
    if not os.path.isfile(path):
        raise ValueError(
            f'MYDEV_DRIVER="{text}" is not a built-in driver '
            f"({', '.join(recipe.DRIVERS)}), and there is no file {path}"
        )
    return path


def _device_count(gpu: gpus.Gpu | None) -> int:
    if gpu and gpu.kind == "mps":
        if (text := read_setting("MYDEV_DEVICE_COUNT")) not in ("", "1"):
            raise ValueError(f'MYDEV_DEVICE_COUNT="{text}" is not 1, and MPS has one device')
        return 1
    # Under torchrun, each of this machine's ranks gets a device.
    ranks = read_setting("LOCAL_WORLD_SIZE")
    default = min(max(2, int(ranks)), _MAX_DEVICES) if ranks.isdecimal() else 2
    text = read_setting("MYDEV_DEVICE_COUNT") or str(default)
    if not re.fullmatch(r"\+?[0-9]{1,9}", text) or not 1 <= int(text) <= _MAX_DEVICES:
        raise ValueError(
            f'MYDEV_DEVICE_COUNT="{text}" is not a whole number from 1 to {_MAX_DEVICES}'
        )
    return int(text)


def _fallback() -> int:
    text = read_setting("MYDEV_FALLBACK") or "allow"
    if text.lower() not in _FALLBACKS:
        raise ValueError(f'MYDEV_FALLBACK="{text}" is not one of {", ".join(_FALLBACKS)}')
    return _FALLBACKS.index(text.lower())


def _sanitizer() -> int:
    if read_setting("MYDEV_SANITIZE").lower() == "nan":
        return 2
    try:
        return int(read_flag("MYDEV_SANITIZE", default=False))
    except ValueError as error:
        raise ValueError(f"{error}, or nan to look for NaNs and infinities too") from None


def _forced_fallbacks() -> list[str]:
    patterns = read_setting("MYDEV_FORCE_FALLBACK").lower().replace(",", " ").split()
    return [re.sub(r"^(torch\.)?(ops\.)?(aten(::|\.))?", "", pattern) for pattern in patterns]


def parse_bytes(text: str) -> float | None:
    """KB, MB, GB and TB are powers of 1000, with or without the B; KiB and its kin of 1024."""
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        return None
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return float(number) * (1024.0 if binary else 1000.0) ** power


def _memory(default: int) -> int:
    text = read_setting("MYDEV_MEMORY")
    if text.lower() in ("", "unlimited"):
        return 0 if text else default
    size = parse_bytes(text)
    if size is None:
        raise ValueError(f'MYDEV_MEMORY="{text}" is not a size; write it like 512MiB or 2GB')
    if not _LEAST_MEMORY <= size < 2**63:
        raise ValueError(
            f'MYDEV_MEMORY="{text}" is {size:.0f} bytes, but must be from 2MiB to 2**63; '
            "write it like 512MiB or 2GB"
        )
    return int(size)


def _link_bandwidth() -> float:
    text = read_setting("MYDEV_LINK_BANDWIDTH")
    if text.lower() in ("", "unlimited"):
        return 0
    rate = parse_bytes(re.sub(r"/\s*s(ec)?$", "", text, flags=re.IGNORECASE))
    # Gb/s is bits to most who write it, and a guess could be wrong by a factor of 8.
    if rate is None or rate < 1000 or re.search(r"[KMGT]i?b", text):
        raise ValueError(
            f'MYDEV_LINK_BANDWIDTH="{text}" is not a rate in bytes of 1KB/s or more; '
            "write it like 12GB/s"
        )
    return rate
