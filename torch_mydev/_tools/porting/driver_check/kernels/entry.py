"""What is known of one kernel."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torch_mydev._tools.porting.driver_check.kernels.case import Case

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
# Each stands for every dtype of its size.
SIZES = (torch.int32, torch.int64, torch.int16, torch.uint8)
NUMBERS = (*FLOATS, *SIZES, torch.int8)
ANY = (*NUMBERS, torch.bool)
INT64 = (torch.int64,)


class Cases(NamedTuple):
    make: Callable[..., Case]  # From a Draw, and the items of one of the tuples below.
    small: Sequence[tuple[Any, ...]]  # Each is tried in every layout.
    large: Sequence[tuple[Any, ...]]  # Each spans several of any usual block, tile or work-group.
    out_of_range: Sequence[tuple[Any, ...]] = ()


class Entry(NamedTuple):
    name: str
    minor: int  # The version of the ABI that it came with.
    dtypes: tuple[torch.dtype, ...]
    operands: str  # "inputs -> outputs", where ? marks an optional one, and * several.
    scalars: str  # * marks those that repeat.
    serves: str
    cases: Cases
    is_contiguous: bool = False
    dtypes_from_1_1: tuple[torch.dtype, ...] = ()

    def operand_names(self, count: int) -> list[str]:
        names = self.operands.replace("->", "").replace("?", "").split()
        lists = sum(name.endswith("*") for name in names)
        each = (count - len(names)) // max(lists, 1) + 1
        return [
            name.replace("*", f"[{i}]")
            for name in names
            for i in range(each if name.endswith("*") else 1)
        ]

    def scalar_names(self, count: int) -> list[str]:
        names = self.scalars.split()
        names += [name for name in names if name.endswith("*")] * count
        return [name.rstrip("*") for name in names[:count]]
