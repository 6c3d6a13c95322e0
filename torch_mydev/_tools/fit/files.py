"""A dry run reads no weights, writes none, and lets no older ones be lost."""

import functools
import io
import mmap
import os
import pickle
import sys
import time
import traceback
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch

from torch_mydev import _C
from torch_mydev._compat.importing import after_import
from torch_mydev._tools.fit import ending, roles, steps

_CHECKPOINTS = tuple(".pt .pth .bin .ckpt .safetensors .distcp .tar .pkl .pickle".split())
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
    _wrap(torch.nn.init, "_no_grad_trunc_normal_", _truncated_normal)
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


def _truncated_normal(stock: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """It draws again until no value is out of bounds, which a made-up one may stay for good."""
    is_small = tensor.is_meta or tensor.nbytes <= 1 << 20
    is_real = all(map(_C.has_real_values, roles.plain_tensors([tensor])))
    return (
        stock(tensor, *args, **kwargs)
        if is_small and is_real
        else torch.nn.init.normal_(tensor, *args[:2])
    )


def _save(stock: Any, obj: object, f: Any, *args: Any, **options: Any) -> Any:
    """pickle saves each storage to memory, in the old format, and that goes on."""
    if isinstance(f, io.BytesIO) and options.get("_use_new_zipfile_serialization") is False:
        return stock(obj, f, *args, **options)
    return stock(obj, f, *args, **options) if _may_write(obj, f) else None


def _may_write(obj: object, file: Any) -> bool:
    if not (_is_checkpoint(file) or _has_no_values(obj)):
        return True
    if steps.ends:  # What follows may be the removal of older checkpoints.
        ending.end("save")
    print(f"mydev fit: a dry run does not write {getattr(file, 'name', file)}", file=sys.stderr)
    return False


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
    return stock(tensors, filename, *args, **options) if _may_write(tensors, filename) else None


def _start_saving(*args: Any, **kwargs: Any) -> NoReturn:
    ending.end("save")


def _guard_checkpoints(event: str, args: tuple[Any, ...]) -> None:
    """A program may open, remove or replace the old checkpoint before it saves the new one."""
    if event == "open" and args[2] & os.O_TRUNC and _is_older(args[0]):
        # Those write a model's configuration before its weights.
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
        is_lost = _is_checkpoint(args[0]) or "save_pretrained" in callers
    elif event == "os.remove":
        is_lost = _is_checkpoint(*args)
    elif event == "os.rename":
        is_lost = _is_checkpoint(args[1], args[3])
    elif event == "shutil.rmtree":
        is_lost = any(map(_is_checkpoint, Path(os.fsdecode(args[0])).rglob("*")))
    else:
        return
    if is_lost:
        ending.end("save")


def _is_checkpoint(path: Any, folder: int = -1) -> bool:
    return _is_older(path, folder) and os.fsdecode(path).lower().endswith(_CHECKPOINTS)


def _is_older(path: object, folder: int = -1) -> bool:
    """Whether there is such a file from before this run."""
    if not isinstance(path, str | bytes | os.PathLike):
        return False
    try:
        return os.stat(path, dir_fd=None if folder < 0 else folder).st_ctime < _started
    except (OSError, ValueError):
        return False
