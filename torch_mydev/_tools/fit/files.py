"""A dry run reads no weights, and writes none: it ends where the program would save some."""

import functools
import io
import mmap
import os
import pickle
import sys
import time
import zipfile
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from torch_mydev import _C
from torch_mydev._compat.importing import after_import
from torch_mydev._tools.fit import ending, roles, steps

_CHECKPOINTS = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".distcp", ".pt.tar", ".pth.tar")
_LARGEST_READ = 256 << 20  # A smaller file of torch.save's may well be a program's data.
_MAP_NORESERVE = 0x4000  # Without it, Linux refuses to map a file that is larger than its RAM.
_started = time.time()


def install(device_type: str) -> None:
    _wrap(torch.UntypedStorage, "from_file", _from_file, staticmethod)
    for module in (torch, torch.serialization):
        _wrap(module, "load", _load)
        _wrap(module, "save", _save)
    for name in ("numpy", "tolist"):
        _wrap(torch.Tensor, name, _read_values)
    after_import("safetensors.torch", lambda module: _wrap(module, "save_file", _save_file))
    after_import(
        "torch.distributed.checkpoint.filesystem",
        lambda module: _wrap(module.FileSystemWriter, "reset", _start_saving),
    )
    sys.addaudithook(_guard_checkpoints)


def _wrap(owner: Any, name: str, instead: Callable[..., Any], kind: Any = lambda f: f) -> None:
    stock = getattr(owner, name)
    wrapper = functools.wraps(stock)(lambda *args, **more: instead(stock, *args, **more))
    setattr(owner, name, kind(wrapper))


def _from_file(stock: Any, filename: Any, shared: bool = False, nbytes: int = 0) -> Any:
    """safetensors and torch.load(mmap=True) cut their tensors from such a storage."""
    if shared or not nbytes:
        return stock(filename, shared, nbytes)
    with open(filename, "rb") as file:
        pages = mmap.mmap(file.fileno(), nbytes, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    _C.leave_unread(storage)
    return storage


def _load(stock: Any, f: Any, *args: Any, **options: Any) -> Any:
    path: Any = getattr(f, "name", None) if isinstance(f, io.BufferedReader) and not f.tell() else f
    is_file = isinstance(path, str | os.PathLike) and os.path.isfile(path)
    if is_file and os.path.getsize(path) > _LARGEST_READ and zipfile.is_zipfile(path):
        return stock(path, *args, **options | {"mmap": True})
    return stock(f, *args, **options)


def _read_values(stock: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """These read a CPU tensor's memory with no op."""
    if tensor.is_cpu and not _C.has_real_values(tensor):
        _C.note_guessed_value()
    return stock(tensor, *args, **kwargs)


def _save(stock: Any, obj: object, f: Any, *args: Any, **options: Any) -> Any:
    """pickle saves each storage to memory, in the old format, and that goes on."""
    if isinstance(f, io.BytesIO) and options.get("_use_new_zipfile_serialization") is False:
        return stock(obj, f, *args, **options)
    if _is_checkpoint(f) or _has_no_values(obj):
        _end_before_saving()
    return stock(obj, f, *args, **options)


def _has_no_values(obj: object) -> bool:
    """Whether something that torch.save would write is made up."""
    tensors: list[torch.Tensor] = []

    class Finder(pickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            if not isinstance(value, torch.Tensor):
                return None
            tensors.extend(roles.plain_tensors([value]))
            return 0

    Finder(io.BytesIO()).dump(obj)
    return not all(map(_C.has_real_values, tensors))


def _save_file(stock: Any, tensors: Any, filename: Any, *args: Any, **options: Any) -> Any:
    if _is_checkpoint(filename) or _has_no_values(tensors):
        _end_before_saving()
    return stock(tensors, filename, *args, **options)


def _start_saving(*args: Any, **kwargs: Any) -> NoReturn:
    _end_before_saving()


def _guard_checkpoints(event: str, args: tuple[Any, ...]) -> None:
    """A program may open, remove or replace the old checkpoint before it saves the new one."""
    if event == "open":
        is_lost = args[2] & os.O_TRUNC and _is_checkpoint(args[0])
    elif event == "os.remove":
        is_lost = _is_checkpoint(*args)
    elif event == "os.rename":
        is_lost = _is_checkpoint(args[1], args[3])
    else:
        return
    if is_lost:
        _end_before_saving()


def _is_checkpoint(path: object, folder: int = -1) -> bool:
    """Whether there is one from before this run."""
    if not isinstance(path, str | bytes | os.PathLike):
        return False
    try:
        status = os.stat(path, dir_fd=None if folder < 0 else folder)
    except (OSError, ValueError):
        return False
    return os.fsdecode(path).lower().endswith(_CHECKPOINTS) and status.st_ctime < _started


def _end_before_saving() -> NoReturn:
    ending.end("save", is_before_training=steps.is_before_training())
