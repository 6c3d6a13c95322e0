"""Which kernels the runtime asks for, and which of them a driver has."""

import difflib
import functools

import torch

from torch_mydev._tools.porting.driver_check import abi
from torch_mydev._tools.porting.driver_check.driver import Absent, Driver, Fault
from torch_mydev._tools.porting.driver_check.kernels.entry import ANY, SIZES, Entry
from torch_mydev._tools.porting.driver_check.kernels.families.pointwise import (
    aten_overloads,
    pointwise_entries,
)
from torch_mydev._tools.porting.driver_check.kernels.table import TABLE

_MOST_NAMES = 100_000


@functools.cache
def all_entries() -> dict[str, Entry]:
    return {entry.name: entry for entry in (*TABLE, *pointwise_entries())}


def listed_names(d: Driver) -> list[str]:
    names: list[str] = []
    while d.table.kernel_name and (name := d.kernel_name(len(names))) is not None:
        names.append(name.decode(errors="replace"))
        if len(names) > _MOST_NAMES:
            raise Fault("kernel_name", f"it gives no NULL in {_MOST_NAMES} names")
    return list(dict.fromkeys(names))


def dtypes_of(d: Driver, name: str | None, device: int = 0) -> list[torch.dtype]:
    """Those that the runtime would ask this kernel for, and find. With no name, the device's."""
    on_device = [dtype for dtype in abi.DTYPES if d.has(dtype, device)]
    if name is None:
        return [dtype for dtype in ANY if dtype in on_device]
    entry, is_1_1 = all_entries().get(name), d.table.abi_minor >= 1
    if entry is None:
        asked = on_device
    elif entry.minor > d.table.abi_minor:
        asked = []
    elif entry.dtypes == SIZES:
        asked = [t for t in SIZES if any(t.itemsize == other.itemsize for other in on_device)]
    else:
        asked = [t for t in entry.dtypes + entry.dtypes_from_1_1 * is_1_1 if t in on_device]
    return [dtype for dtype in asked if d.find(name, dtype, device)]


def offered_kernels(d: Driver) -> list[tuple[str, torch.dtype]]:
    if not d.table.kernel_find:
        raise Absent("no kernel_find")
    others = [
        name for name in listed_names(d) if name not in all_entries() and not why_unused(name)
    ]
    return [(name, dtype) for name in (*all_entries(), *others) for dtype in dtypes_of(d, name)]


def why_unused(name: str) -> str | None:
    """Why nothing would ever launch a kernel of this name."""
    if name in all_entries() or name in aten_overloads() or name.startswith("custom::"):
        return None
    if f"aten::{name}" in aten_overloads():
        return f'which is no pointwise op of tensors and numbers, and so is named "aten::{name}"'
    known = aten_overloads() if name.startswith("aten::") else all_entries()
    similar = difflib.get_close_matches(name, known, 1)
    hint = f'did you mean "{similar[0]}"?' if similar else 'your own start with "custom::"'
    return f"which the runtime never asks for ({hint})"


def why_unchecked(name: str) -> str:
    if name.startswith("aten::"):
        return "its cases can't be made from a schema; run `conformance` on the op"
    return "only the driver's author knows what it computes"
