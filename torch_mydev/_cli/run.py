"""`mydev run`: runs a script with the device active, and sums up its use of the device."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile

import _torch_mydev_entry
from torch_mydev import _settings
from torch_mydev._activation import SUMMARY_FOLDER
from torch_mydev._checking import summary

_USAGE = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGS]"


def add_to(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser("run", usage=_USAGE, help="run a script with the device active")
    add = parser.add_argument
    add("--as-cuda", action="store_true", help="code that asks for CUDA gets the device")
    add("--sanitize", action="store_true", help="turn the sanitizer on")
    add("--memory", metavar="SIZE", help="each device's capacity, like 2GiB")
    add("--devices", metavar="N", help="how many devices there are")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    add("script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the script and its arguments")
    parser.set_defaults(run=run, needs_device=False)


def run(arguments: argparse.Namespace) -> int:
    try:
        program = _program(arguments)
        _configure(arguments)
    except ValueError as error:
        print(f"mydev run: {str(error).removeprefix('mydev: ')}", file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory(prefix="mydev-run-", ignore_cleanup_errors=True) as folder:
        os.environ[SUMMARY_FOLDER] = folder
        status = _wait_for([sys.executable, *program])
        print(summary.read(folder), file=sys.stderr)
    if status >= 0:
        return status
    print(f"mydev run: the program ended by a signal: {signal.strsignal(-status)}", file=sys.stderr)
    return 128 - status  # As a shell reports it.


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
    _torch_mydev_entry.ask_for_device(arguments.as_cuda, arguments.sanitize)
    flags = {"MYDEV_MEMORY": "memory", "MYDEV_DEVICE_COUNT": "devices"}
    given = {name: flag for name, flag in flags.items() if getattr(arguments, flag) is not None}
    os.environ.update({name: getattr(arguments, flag) for name, flag in given.items()})
    try:
        _settings.read()
    except ValueError as error:
        message = str(error)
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
