"""What a vendor's package needs. docs/porting.md is the guide. Importing this activates nothing."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

import _torch_mydev_entry as entry
from torch_mydev import _activation, _backend
from torch_mydev._kernels import registration, schemas

__all__ = ["activate", "kernel", "launch", "main"]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def activate(
    name: str, *, package: str, driver: str | os.PathLike[str], flags: Sequence[str] = ()
) -> None:
    """Registers the device `name` with torch. `package` is the module whose import calls this.

    `driver` is a shared library, or a folder of C and C++ files. These are compiled with `flags`
    when they have changed. It raises as `torch_mydev.activate` does.
    """
    if not Path(driver).exists():
        raise ValueError(f"{name}: the driver {driver} does not exist")
    _refuse_if_active()
    _backend.package = _backend.Package(name, package, Path(driver).resolve(), tuple(flags))
    _backend.name = name
    # A command activates once it has read its arguments, if it needs the device.
    if not entry.is_command(package) and entry.read_flag("MYDEV_ACTIVATE", default=True):
        _activation.activate()


def kernel(
    op: str | torch._ops.OpOverload, *, backward: Callable[..., Any] | None = None
) -> Callable[[_Function], _Function]:
    """Makes the function the kernel of an op, such as "aten::dot". Use it before `activate`.

    The function gets all the op's arguments. If it returns NotImplemented, the call goes its usual
    way. Only a composite op takes a `backward`, which gets a gradient for each result and then the
    op's arguments. It returns a gradient or None for each tensor argument.
    """
    overload = (
        op
        if isinstance(op, torch._ops.OpOverload)
        else schemas.find(str(op).replace("aten.", "aten::", 1))
    )

    def register(function: _Function) -> _Function:
        _refuse_if_active()
        registration.add(overload, function, backward)
        return function

    return register


def launch(
    name: str,
    inputs: Sequence[torch.Tensor | None],
    outputs: Sequence[torch.Tensor | None],
    scalars: Sequence[int | float | str] = (),
) -> bool:
    """Queues a kernel of the driver on the current stream, for the dtype of the first operand.

    Returns False, and does nothing, if the driver lacks it or declines the call, or if an operand
    is empty or on another device. A kernel that is not in the ABI has a name like "custom::blur".
    """
    from torch_mydev import _C

    return _C.launch(name, inputs, outputs, scalars)


def main() -> int:
    """The package's command, which has those of `mydev`, for its device."""
    from torch_mydev import _cli

    return _cli.main()


def _refuse_if_active() -> None:
    if _backend.is_active:
        raise RuntimeError(
            f'the device is already active as "{_backend.name}". A vendor\'s package defines its '
            "kernels before it activates, and is imported before torch_mydev. For the tools, use "
            "`python -m` with the package's name, or set MYDEV_PACKAGE to that."
        )
