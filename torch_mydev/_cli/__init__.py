"""`python -m torch_mydev`, which is also the `mydev` command."""

import argparse
import os
import sys

import torch

import torch_mydev
from torch_mydev import _activation, _backend
from torch_mydev._cli import (
    census,
    check_driver,
    conformance,
    demo,
    fit,
    gpus,
    info,
    new,
    replay,
    run,
)


def main() -> int:
    try:
        _activation.import_package()
    except (ImportError, RuntimeError, ValueError) as error:
        print(error, file=sys.stderr)
        return 2
    package = _backend.package
    if package.driver is not None:  # The processes that a command starts get the same device.
        os.environ["MYDEV_PACKAGE"] = package.module
    parser = argparse.ArgumentParser(
        prog="mydev" if package.driver is None else f"python -m {package.module}",
        description=f'Tools for the PyTorch device "{package.name}".',
    )
    parser.add_argument("--version", action="version", version=torch_mydev.__version__)
    parser.set_defaults(needs_device=True, status_without_device=1)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")
    for command in (info, demo, run, fit, gpus, conformance, new, check_driver, census, replay):
        command.add_to(commands)

    arguments, unknown = parser.parse_known_args()
    if unknown:  # parse_args() would show the top level's usage, which lacks the command's options.
        commands.choices.get(arguments.command, parser).error(
            f"unrecognized arguments: {' '.join(unknown)}"
        )
    if arguments.command is None:
        parser.print_help()
        return 0
    try:
        if arguments.needs_device:
            torch_mydev.activate()
            if not (device := torch.get_device_module(_backend.name)).is_available():
                device.init()  # It raises the reason.
    except (ImportError, RuntimeError, ValueError) as error:
        print(error, file=sys.stderr)
        return int(arguments.status_without_device)
    status: int = arguments.run(arguments)
    return status
