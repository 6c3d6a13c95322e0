"""mydev_driver.h, for ctypes. A test holds the two together."""

import ctypes
from ctypes import (
    POINTER,
    c_char_p,
    c_double,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
)
from ctypes import c_void_p as Handle
from typing import Any

import torch

ABI_MAJOR, ABI_MINOR = 1, 1
OK, NOT_READY, ERROR, OUT_OF_MEMORY, INDEX_ERROR, PERMANENT_ERROR = range(6)
ALL_BITS = 2**64 - 1

# torch has the same names. Their numbers start at 1, since 0 marks an absent operand.
_DTYPES_1_0 = "int64 float16 bfloat16 float32 float64 uint8 int16 int32".split()
_DTYPES_1_1 = """bool int8 uint16 uint32 uint64 complex32 complex64 complex128
    float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu""".split()
DTYPES: dict[torch.dtype, int] = {
    getattr(torch, name): number for number, name in enumerate(_DTYPES_1_0 + _DTYPES_1_1, 1)
}
LAST_DTYPE_OF_1_0 = len(_DTYPES_1_0)


def _struct(name: str, /, **fields: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


Ptr = _struct("Ptr", buffer=Handle, offset=c_size_t)
Operand = _struct(
    "Operand", data=Ptr, dtype=c_int, ndim=c_int32, sizes=POINTER(c_int64), strides=POINTER(c_int64)
)
Scalar: Any = type(
    "Scalar",
    (ctypes.Union,),
    {"_fields_": [("integer", c_int64), ("real", c_double), ("text", c_char_p)]},
)
DEFAULT_CAPABILITIES = {
    "dtypes": ALL_BITS,
    "largest_buffer": ALL_BITS,
    "alignment": 512,
    "peers": ALL_BITS,
    "is_cpu": 0,
}
Capabilities = _struct("Capabilities", **dict.fromkeys(DEFAULT_CAPABILITIES, c_uint64))
DeviceInfo = _struct(
    "DeviceInfo",
    size=c_size_t,
    name=ctypes.c_char * 128,
    total_memory=c_uint64,
    capabilities=Capabilities,
)
_Body = ctypes.CFUNCTYPE(None, c_int64, c_int64, Handle)
ParallelFor = ctypes.CFUNCTYPE(None, c_int64, c_int64, c_int64, _Body, Handle)
ThreadCount = ctypes.CFUNCTYPE(c_int)
Runtime = _struct(
    "Runtime",
    size=c_size_t,
    requested_devices=c_int32,
    link_bandwidth=c_double,
    parallel_for=ParallelFor,
    thread_count=ThreadCount,
)

_CALL = (Handle, POINTER(Operand), c_size_t, POINTER(Scalar), c_size_t)
# Each slot's result and parameters, in the table's order. c_int is a status, except from
# kernel_accepts.
REQUIRED: dict[str, tuple[Any, ...]] = {
    "init": (c_int, POINTER(Runtime), POINTER(c_int32)),
    "last_error": (c_char_p,),
    "device_info": (c_int, c_int32, POINTER(DeviceInfo)),
    "buffer_create": (c_int, c_int32, c_size_t, POINTER(Handle)),
    "buffer_destroy": (None, Handle),
    "copy_to_device": (c_int, Handle, Ptr, Handle, c_size_t),
    "copy_to_host": (c_int, Handle, Handle, Ptr, c_size_t),
    "copy_on_device": (c_int, Handle, Ptr, Ptr, c_size_t),
    "stream_create": (c_int, c_int32, c_int32, POINTER(Handle)),
    "stream_destroy": (None, Handle),
    "stream_query": (c_int, Handle),
    "stream_synchronize": (c_int, Handle, c_uint32),
    "stream_wait_event": (c_int, Handle, Handle),
    "event_create": (c_int, c_int32, POINTER(Handle)),
    "event_destroy": (None, Handle),
    "event_record": (c_int, Handle, Handle),
    "event_query": (c_int, Handle),
    "event_synchronize": (c_int, Handle, c_uint32),
    "event_elapsed": (c_int, Handle, Handle, POINTER(c_double)),
}
OPTIONAL: dict[str, tuple[Any, ...]] = {
    "buffer_map": (c_int, Handle, POINTER(Handle)),
    "pinned_create": (c_int, c_size_t, POINTER(Handle)),
    "pinned_destroy": (None, Handle, c_size_t),
    "fill": (c_int, Handle, Ptr, Handle, c_size_t, c_size_t),
    "kernel_find": (Handle, c_int32, c_char_p, c_int),
    "kernel_launch": (c_int, Handle, *_CALL),
    "sleep": (c_int, Handle, c_uint64),
    "shutdown": (None,),
}
FROM_1_1: dict[str, tuple[Any, ...]] = {
    "buffer_wrap": (c_int, c_int32, Handle, c_size_t, POINTER(Handle)),
    "kernel_accepts": (c_int, c_int32, *_CALL),
    "kernel_workspace": (c_size_t, c_int32, *_CALL),
    "kernel_name": (c_char_p, c_size_t),
    "event_create_untimed": (c_int, c_int32, POINTER(Handle)),
    "memory_free": (c_int, c_int32, POINTER(c_uint64)),
}
SLOTS = REQUIRED | OPTIONAL | FROM_1_1
Table = _struct(
    "Table",
    size=c_size_t,
    abi_major=c_uint32,
    abi_minor=c_uint32,
    name=c_char_p,
    **{slot: ctypes.CFUNCTYPE(*types) for slot, types in SLOTS.items()},
)
