"""Running the user's program with the device active, for `run`, `fit` and `census`."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from typing import Any

import _torch_mydev_entry
from torch_mydev import _backend
from torch_mydev._backend import settings
from torch_mydev._tools.checking import figures

USAGE = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGS]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--as-cuda", action="store_true", help="code that asks for CUDA gets the device")
    add("--gpu", metavar="NAME", help="as --as-cuda, on a card of `mydev gpus` or of a file")
    add("--memory", metavar="SIZE", help="each device's capacity, like 2GiB")
    add("--devices", metavar="N", help="how many devices there are")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    add("script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the script and its arguments")
    parser.set_defaults(needs_device=False, sanitize=False)


def prepare(arguments: argparse.Namespace) -> list[str]:
    """Returns the command that runs the program. Raises ValueError."""
    command = [sys.executable, *_program(arguments)]
    _configure(arguments)
    return command


def run(command: list[str], folder_variable: str) -> tuple[int, list[Any]]:
    """Returns the program's status as a shell reports it, and the figures of its processes."""
    with tempfile.TemporaryDirectory(prefix="mydev-run-", ignore_cleanup_errors=True) as folder:
        os.environ[folder_variable] = folder
        status = _wait_for(command)
        processes = figures.read(folder)
    if status < 0:
        print(
            f"{_backend.name}: the program ended by a signal: {signal.strsignal(-status)}",
            file=sys.stderr,
        )
    return (status if status >= 0 else 128 - status), processes


def _program(arguments: argparse.Namespace) -> list[str]:
    words: list[str] = arguments.script
    if arguments.module:
        return ["-m", *arguments.module, *words]
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise ValueError("give a script, or -m and a module")
    script = os.path.expanduser(words[0])
    if not os.path.exists(script):
        raise ValueError(f"there is no file {script}")
    return ["--", script, *words[1:]]


def _configure(arguments: argparse.Namespace) -> None:
    """Through the environment, so that the program's own processes follow."""
    if arguments.gpu is not None and not arguments.gpu.strip():
        raise ValueError("--gpu needs a name; `mydev gpus` lists them")
    flags = {"MYDEV_GPU": "gpu", "MYDEV_MEMORY": "memory", "MYDEV_DEVICE_COUNT": "devices"}
    given = {name: flag for name, flag in flags.items() if getattr(arguments, flag) is not None}
    os.environ.update({name: getattr(arguments, flag) for name, flag in given.items()})
    _torch_mydev_entry.ask_for_device(arguments.as_cuda, arguments.sanitize, gpu=None)
    try:
        settings.read()
    except ValueError as error:
        message = str(error).removeprefix(f"{_backend.name}: ")
        for name, flag in given.items():
            message = message.replace(f"{name}=", f"--{flag} ")
        raise ValueError(message) from None


def _wait_for(command: list[str]) -> int:
    with subprocess.Popen(command, close_fds=False) as process:

        def pass_on(number: int, frame: object) -> None:
            # A terminal sends Ctrl-C to the program too.
            if number != signal.SIGINT or not _is_in_the_foreground():
                process.send_signal(number)

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
            signal.signal(number, pass_on)
        return process.wait()


def _is_in_the_foreground() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
