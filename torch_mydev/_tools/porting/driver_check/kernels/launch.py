"""Puts a case on a device, launches its kernel, and judges what comes back."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from torch_mydev._tools.porting.driver_check import abi
from torch_mydev._tools.porting.driver_check.driver import MIB, Driver, Fault
from torch_mydev._tools.porting.driver_check.huge_buffer import TAIL
from torch_mydev._tools.porting.driver_check.kernels.case import (
    Case,
    Declined,
    NoCase,
    label_of,
    name_of,
)
from torch_mydev._tools.porting.driver_check.kernels.compare import wrong_element
from torch_mydev._tools.porting.driver_check.kernels.entry import SIZES, Entry
from torch_mydev._tools.porting.driver_check.kernels.placement import GUARD, Placement

_NO_ROOM = "the device has no room for the operands"


class Bench:
    """A stream, and buffers that one launch after another uses."""

    def __init__(self, d: Driver, device: int = 0) -> None:
        self.d, self.device, self.stream = d, device, d.stream(device)
        self._buffers: dict[int, tuple[int, int]] = {}

    def buffer(self, number: int, size: int) -> int:
        size += -size % (2 * MIB)
        buffer, has = self._buffers.get(number, (0, 0))
        if has < size:
            if self.d.room(size, device=self.device) < size:
                raise NoCase(_NO_ROOM)
            if buffer:
                self.d.buffer_destroy(buffer)
            self._buffers[number] = (buffer := self.d.buffer(size, self.device)), size
        return buffer


class Launch:
    def __init__(
        self,
        bench: Bench,
        entry: Entry,
        dtype: torch.dtype,
        case: Case,
        shift: int = 0,
        far: tuple[int, int] | None = None,
    ) -> None:
        """Raises Declined or NoCase. `far` is a buffer and an offset to start at."""
        self.bench, self.entry, self.case, self.d = bench, entry, case, bench.d
        self.label = label_of(entry.name, dtype)
        self.kernel = self.d.find(entry.name, dtype, bench.device)
        written = [output.before if output else None for output in case.outputs]
        self.operands = [*case.inputs, *written]
        self.names = entry.operand_names(len(self.operands))
        self.call = self._describe()
        self.d.on_subject(f"{self.label}\n{self.call}")
        dtypes = {x.dtype for x in self.operands if x is not None}
        dtypes -= {dtype} if entry.dtypes == SIZES else set()
        if not self.kernel:
            raise NoCase(f"it needs {entry.name}, which the driver lacks")
        if lacking := [name_of(each) for each in dtypes if not self.d.has(each, bench.device)]:
            raise NoCase(f"it needs {lacking[0]}, which the device lacks")

        self._places: dict[int, tuple[int, int]] = {}  # Of each operand's image, by its id.
        if self.d.table.kernel_accepts and not self._call("kernel_accepts", bench.device):
            raise Declined
        size = self._call("kernel_workspace", bench.device) if self.d.table.kernel_workspace else 0
        ids = {id(x) for x in written}
        # Shifts differ, since a kernel may look at only one operand's alignment.
        self._placed = {
            id(x): Placement(x, id(x) in ids, (shift + i) % 4 * bool(shift))
            for i, x in enumerate(self.operands)
            if x is not None
        }
        if size:
            if size > self.d.room(size + 2 * MIB, device=bench.device):
                raise NoCase(_NO_ROOM)
            self.operands.append(workspace := torch.full((size,), 0xFF, dtype=torch.uint8))
            self.names.append("the workspace")
            self._placed[id(workspace)] = Placement(workspace, True, 0)
        self._assign_places(far)

    def _assign_places(self, far: tuple[int, int] | None) -> None:
        """Neighbours are in different buffers, and some operands share one."""
        alignment = max(GUARD, self.d.infos[self.bench.device].capabilities.alignment)
        ends, offsets = [far[1]] if far else [0, 0, 0], {}
        for i, (key, placed) in enumerate(self._placed.items()):
            number = i % len(ends)
            offset = ends[number] + -(ends[number] + GUARD) % alignment
            offsets[key], ends[number] = (number, offset), offset + len(placed.image)
        if far and ends[0] > far[1] + TAIL:
            raise NoCase(_NO_ROOM)
        buffers = [far[0]] if far else [self.bench.buffer(*each) for each in enumerate(ends)]
        self._places = {key: (buffers[number], at) for key, (number, at) in offsets.items()}

    def _describe(self) -> str:
        parts = [
            f"no {name}"
            if x is None
            else f"{name} in place"
            if i >= len(self.case.inputs) and any(x is other for other in self.case.inputs)
            else f"{name} {name_of(x.dtype)} {list(x.shape)} strides {list(x.stride())}"
            for i, (name, x) in enumerate(zip(self.names, self.operands, strict=True))
        ]
        scalars = zip(
            self.entry.scalar_names(len(self.case.scalars)), self.case.scalars, strict=True
        )
        settings = [f"{name}={value}" for name, value in scalars]
        return ", ".join(_first(parts) + _first(settings))

    def _arrays(self) -> list[Any]:
        """The operands and the scalars for a slot, and then the arrays that the operands name."""
        operands = (abi.Operand * len(self.operands))()
        scalars = (abi.Scalar * len(self.case.scalars))()
        arrays: list[Any] = [operands, scalars]
        for i, x in enumerate(self.operands):
            if x is not None:
                shape = [(ctypes.c_int64 * x.dim())(*each) for each in (x.shape, x.stride())]
                arrays += shape
                operands[i] = abi.Operand(abi.Ptr(), abi.DTYPES[x.dtype], x.dim(), *shape)
                if self._places:
                    buffer, offset = self._places[id(x)]
                    operands[i].data = abi.Ptr(buffer, offset + self._placed[id(x)].lead)
        for scalar, value in zip(scalars, self.case.scalars, strict=True):
            setattr(scalar, "real" if isinstance(value, float) else "integer", value)
        return arrays

    def _call(self, slot: str, first: int, repeats: int = 1) -> Any:
        borrowed = self._arrays()
        operands, scalars = borrowed[:2]
        call = first, self.kernel, operands, len(operands), scalars, len(scalars)
        for _ in range(repeats):
            result = self.d.raw(slot, *call)
        for array in borrowed:
            ctypes.memset(array, 0, ctypes.sizeof(array))
        self._scribbled = borrowed  # A kernel that reads them late finds zeros, in every run.
        return result

    def upload(self) -> None:
        for key, placed in self._placed.items():
            to, image = abi.Ptr(*self._places[key]), placed.image
            self.d.copy_to_device(self.bench.stream, to, image.data_ptr(), len(image))

    def start(self, stream: int | None = None, repeats: int = 1) -> int:
        return int(self._call("kernel_launch", stream or self.bench.stream, repeats))

    def download(self, stream: int) -> list[Tensor]:
        """Gives the images, which are whole once the stream is done."""
        images = [torch.empty_like(placed.image) for placed in self._placed.values()]
        for key, image in zip(self._placed, images, strict=True):
            self.d.copy_to_host(stream, image.data_ptr(), abi.Ptr(*self._places[key]), len(image))
        return images

    def run(self) -> list[Tensor]:
        self.d.on_subject(f"{self.label}\n{self.call}")
        self.upload()
        status = self.start()
        images = self.download(self.bench.stream)
        while (later := self.d.raw("stream_synchronize", self.bench.stream, 50)) != abi.OK:
            if later != abi.NOT_READY:
                status = status or later
                self.d.wait(self.bench.stream)
        if status == abi.OK and self.case.is_out_of_range:
            raise Fault(self.label, f"an index out of range gives no error, for {self.call}")
        if status != (abi.INDEX_ERROR if self.case.is_out_of_range else abi.OK):
            reason = f"it failed with status {status} ({self.d.message()})"
            raise Fault(self.label, f"{reason}, for {self.call}")
        return images

    def outputs(self, images: list[Tensor]) -> list[Tensor]:
        """Those that are present."""
        by_id = dict(zip(self._placed, images, strict=True))
        keys = [id(output.before) for output in self.case.outputs if output]
        return [self._placed[key].values(by_id[key]) for key in keys]

    def problem(self, images: list[Tensor]) -> str | None:
        names = {id(x): name for name, x in zip(self.names, self.operands, strict=True)}
        for (key, placed), image in zip(self._placed.items(), images, strict=True):
            if where := placed.stray_write(image):
                return f"it writes {where} {names[key]}"
        results = self.outputs(images)
        for got, output in zip(results, filter(None, self.case.outputs), strict=True):
            if wrong := wrong_element(got, output):
                return names[id(output.before)] + wrong
        return self.case.judge(results) if self.case.judge else None


def _first(parts: list[str]) -> list[str]:
    return parts if len(parts) <= 12 else [*parts[:12], f"{len(parts) - 12} more"]
