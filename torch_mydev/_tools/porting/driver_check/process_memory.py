"""What this process holds, as Linux and the C library count it."""

import ctypes
import os
from pathlib import Path


class _HeapInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks free keep".split()
    )


def _status(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"\n{field}:")[1].split()[0])


def resident_bytes() -> int:
    return _status("VmRSS") * 1024


def virtual_bytes() -> int:
    return _status("VmSize") * 1024


def thread_count() -> int:
    return _status("Threads")


def open_files() -> int:
    return len(os.listdir("/proc/self/fd"))


def heap_bytes() -> int:
    """What malloc has handed out. Only glibc says; elsewhere whole pages have to do."""
    if _mallinfo is None:
        return virtual_bytes()
    info = _mallinfo()
    return int(info.uordblks + info.hblkhd)


_mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
if _mallinfo is not None:
    _mallinfo.restype = _HeapInfo
