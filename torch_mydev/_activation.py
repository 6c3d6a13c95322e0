"""The one place that wires the device into torch."""

import contextlib
import importlib.util
import os
import threading
import warnings
from pathlib import Path

import torch

import _torch_mydev_entry as entry
from torch_mydev import _backend, _compat, _compile, _distributed
from torch_mydev._backend import build, importer, names
from torch_mydev._backend.settings import Settings
from torch_mydev._backend.settings import read as read_settings
from torch_mydev._compat import patches, threads
from torch_mydev._distributed import data_parallel
from torch_mydev._kernels import registration
from torch_mydev._tools.checking import figures, sanitizer
from torch_mydev._tools.porting import census as counting

_NEED_NO_DEVICE = {"__version__", "autograd", "conformance", "nn", "ops"}
_LEAVE_INACTIVE = "To import torch_mydev without the device, set MYDEV_ACTIVATE=0."
_lock = threading.Lock()


def activate(name: str | None = None) -> None:
    """Registers the device with torch, as "mydev" or under `name`. Calling it again does nothing.

    Raises RuntimeError if another backend holds torch's one slot for out-of-tree devices, or if a
    backward pass has already run; ValueError for a bad name or setting. torch is then unchanged.
    """
    import_package()
    with _lock:
        if not _backend.is_active:
            _register(_backend.package.name if name is None else name)
        elif name not in (None, _backend.name):
            raise RuntimeError(
                f'{_backend.name}: the device is already active as "{_backend.name}". To call it '
                f'"{name}", make `from torch_mydev import activate` the first import of the '
                "package."
            )


def import_package() -> None:
    """The vendor's package that MYDEV_PACKAGE names, if there is none yet."""
    module = entry.read_setting("MYDEV_PACKAGE")
    if not module or _backend.package.driver is not None or _backend.is_active:
        return
    if importlib.util.find_spec(module.partition(".")[0]) is not None:
        importlib.import_module(module)
    if _backend.package.driver is None:
        raise ValueError(
            f'mydev: MYDEV_PACKAGE="{module}" is not an installed package that calls '
            "vendor.activate(); install it with pip"
        )


def activate_if_asked() -> None:
    """Called as the package is imported."""
    # The command activates once it has read its arguments, and reports a failure in one line.
    if entry.is_command() or not entry.read_flag("MYDEV_ACTIVATE", default=True):
        return
    requested = importer.requested_names()
    if requested & {"activate", "vendor"}:
        return
    if not requested or requested - _NEED_NO_DEVICE or entry.read_flag("MYDEV_AUTOLOAD", False):
        activate()
    elif _real_accelerator() is None and (build.is_built() or not _autograd_has_begun()):
        # A program may import only the toolkit and still use the device.
        with contextlib.suppress(ImportError, RuntimeError):
            activate()


def census() -> contextlib.AbstractContextManager[counting.Census]:
    """Counts what runs on the device in the block, on all threads. The result is filled at its end.

    Each launch is waited for, so that it can be timed, and streams do not overlap meanwhile.
    """
    activate()
    return counting.count()


def _autograd_has_begun() -> bool:
    """Then a backward may have run, and a build would be in vain. Only the extension can tell."""
    return torch.autograd._get_sequence_nr() > 0


def _real_accelerator() -> torch.device | None:
    # With this, asking does not keep forked children from using CUDA.
    variable = "PYTORCH_NVML_BASED_CUDA_CHECK"
    with contextlib.ExitStack() as stack:
        if variable not in os.environ:
            os.environ[variable] = "1"
            stack.callback(os.environ.pop, variable)
        return torch.accelerator.current_accelerator(check_available=True)


def _register(name: str) -> None:
    settings = read_settings()
    if (holder := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise _slot_taken(f"the backend '{holder}'")
    names.check(name)
    library = build.library_of(_backend.package.driver or settings.driver)
    _check_that_torch_is_free()
    displaced = _real_accelerator()
    _open_driver(name, library, settings)

    # The official calls.
    torch.utils.rename_privateuse1_backend(name)
    from torch_mydev import _device

    torch._register_device_module(name, _device)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    _backend.is_active = True

    # What goes beyond them. _compat/patch_list.py has it all.
    _compat.install()
    _distributed.install()
    _compile.offer_through(_device)
    if displaced is None:
        patches.apply(data_parallel.install)
        patches.apply(threads.install)
    else:
        warnings.warn(
            f"{name} replaces {displaced.type} as this process's accelerator: torch.accelerator, "
            f"pinned memory and default process groups now mean {name}. {_LEAVE_INACTIVE}",
            stacklevel=3,
        )
    _start_tools(settings)


def _check_that_torch_is_free() -> None:
    from torch_mydev import _C

    if _C.slot_is_taken():
        raise _slot_taken("another backend")
    if _C.autograd_engine_has_started():
        raise RuntimeError(
            f"{_backend.name}: it is too late to add the device. A backward pass has already run, "
            "and torch fixes its list of devices at the first one. Import torch_mydev before "
            f"that (in a notebook, restart the kernel). {_LEAVE_INACTIVE}"
        )


def _open_driver(name: str, library: Path, settings: Settings) -> None:
    from torch_mydev import _C

    _C.open_driver(
        name,
        str(library),
        settings.device_count,
        settings.memory,
        settings.link_bandwidth,
        settings.fallback,
        settings.forced_fallbacks,
    )
    registration.install()
    _C.activate()
    _backend.name = name


def _start_tools(settings: Settings) -> None:
    """Each is imported only if it is asked for."""
    from torch_mydev import _C

    _warn_of_unmatched_patterns(settings.forced_fallbacks)
    if settings.compare:
        from torch_mydev._tools.porting import shadow

        _C.compare_with(shadow.start)
    start_checking(settings)
    if folder := os.environ.get(figures.SUMMARY_FOLDER):
        from torch_mydev._tools.checking import summary

        summary.write_at_exit(folder)
    if folder := os.environ.get(figures.CENSUS_FOLDER):
        counting.count_until_exit(folder)
    if (folder := os.environ.get(figures.FIT_FOLDER, "")) and settings.gpu:
        from torch_mydev._tools.fit import dry_run

        dry_run.start(folder, settings.gpu)


def start_checking(settings: Settings) -> None:
    """Calling it again does no harm."""
    if settings.sanitizer:
        sanitizer.request(settings.sanitizer)
    if settings.as_cuda:
        from torch_mydev._tools import as_cuda

        as_cuda.install(settings.gpu)


def _warn_of_unmatched_patterns(patterns: list[str]) -> None:
    """A bad kernel would seem to be cleared by a pattern that does not touch it."""
    from torch_mydev import _C

    if not patterns:
        return
    ops, forcible = _C.native_ops(), registration.ops_to_force()
    for pattern in patterns:
        if not any(_C.pattern_matches(pattern, op) for op in forcible):
            known = sorted({op.partition("::")[2].partition(".")[0].rstrip("_") for op in ops})
            warnings.warn(
                f'{_backend.name}: "{pattern}" in MYDEV_FORCE_FALLBACK matches no native op; '
                f"they are {', '.join(known)}",
                stacklevel=5,
            )


def _slot_taken(holder: str) -> RuntimeError:
    return RuntimeError(
        f"{_backend.name}: torch has one slot for an out-of-tree device (PrivateUse1), and "
        f"{holder} has already taken it in this process. {_LEAVE_INACTIVE}"
    )
