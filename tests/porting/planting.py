"""The host driver with some slots and kernels replaced in Python, for check-driver to judge."""

import ctypes
import functools
import shutil
import traceback
from unittest import mock

import torch

from torch_mydev._backend import build, recipe
from torch_mydev._tools.porting import driver_check
from torch_mydev._tools.porting.driver_check import abi, checks, driver

DTYPES = {number: dtype for dtype, number in abi.DTYPES.items()}
CHECKS = {check.__name__: check for check in checks.BASIC + checks.OTHERS}
_load = driver.load


class Planted:
    """A slot is replaced by a function of the host's table and the slot's own arguments. A kernel
    is a function of its operands, as tensors, and of the array of its scalars."""

    def __init__(self, folder):
        # This process has started the library itself, and a copy is loaded afresh.
        self.library = shutil.copy(build.folder() / recipe.driver_file("host"), folder)

    def slots(self, check, kernels=None, **slots):
        with self._planting(kernels or {}, slots):
            return driver_check.check_slots(CHECKS[check], self.library, 30)

    def kernels(self, only, kernels=None, timeout=30, **slots):
        with self._planting(kernels or {}, slots):
            return list(driver_check.check_kernels(self.library, timeout, only, True))

    def everything(self, **slots):
        with self._planting({}, slots):
            return list(driver_check.check_driver(self.library, 30))

    def _planting(self, kernels, slots):
        def load(path):
            table = _load(path)
            if kernels:
                table = _replaced(table, _kernel_slots(kernels))
            return _replaced(table, slots)

        return mock.patch.object(driver, "load", load)


def _replaced(host, slots):
    table = abi.Table.from_buffer_copy(host)
    table.wraps = host  # It keeps that table's callbacks alive.
    for slot, function in slots.items():
        if slot in abi.SLOTS:
            result, *parameters = abi.SLOTS[slot]
            # ctypes can't return text from a callback, only an address.
            kind = ctypes.CFUNCTYPE(
                abi.Handle if result is ctypes.c_char_p else result, *parameters
            )
            callback = kind(functools.partial(function, host)) if function else None
            function = ctypes.cast(callback, type(getattr(table, slot)))
        setattr(table, slot, function)
    return table


def text(words):
    """An address that a slot can return."""
    return ctypes.addressof(_lasting(words))


@functools.cache
def _lasting(words):
    return ctypes.create_string_buffer(words.encode())


def listing(*names):
    return lambda host, index: text(names[index]) if index < len(names) else None


def as_tensor(host, operand):
    if not operand.dtype:
        return None
    dtype, address = DTYPES[operand.dtype], abi.Handle()
    sizes, strides = operand.sizes[: operand.ndim], operand.strides[: operand.ndim]
    host.buffer_map(operand.data.buffer, address)
    # With room to spare, for a kernel that runs past the end.
    count = 65 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    start = address.value + operand.data.offset
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(start)
    return torch.frombuffer(memory, dtype=dtype).as_strided(sizes, strides)


def _kernel_slots(kernels):
    """They take the place of the host's kernels, and wait for the stream."""
    names = list(kernels)

    def find(host, device, name, dtype):
        return names.index(name.decode()) + 1 if name.decode() in names else None

    def launch(host, stream, kernel, operands, count, scalars, scalar_count):
        while host.stream_synchronize(stream, 50) == abi.NOT_READY:
            pass
        try:
            kernels[names[kernel - 1]](*(as_tensor(host, x) for x in operands[:count]), scalars)
        except IndexError:
            return abi.INDEX_ERROR
        except Exception:
            traceback.print_exc()
            return abi.ERROR
        return abi.OK

    return {
        "kernel_find": find,
        "kernel_launch": launch,
        "kernel_accepts": None,
        "kernel_workspace": None,
        "kernel_name": listing(*names),
    }
