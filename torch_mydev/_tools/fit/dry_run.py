"""The dry run in the program's own process."""

import atexit
import contextlib
import functools
import multiprocessing
import os
import signal
import sys
from typing import Any, NoReturn

from _torch_mydev_entry import read_setting
from torch_mydev import _C
from torch_mydev._backend.gpus import Gpu
from torch_mydev._compat import patches
from torch_mydev._tools.checking import figures, sites
from torch_mydev._tools.fit import cards, ending, files, ledger, ranks, roles, steps


def start(folder: str, gpu: Gpu) -> None:
    sites.track()
    # A capacity that the user gives is the cache's own.
    _C.start_dry_run(0 if read_setting("MYDEV_MEMORY") else cards.context_of(gpu), steps.look_in)
    ending.end_process = functools.partial(_end, figures.Writer(folder, _gather))
    for part in (roles, steps, files, ranks, cards):
        patches.apply(part.install)
        patches.require(part.install)


@functools.cache
def _gather() -> dict[str, Any]:
    roles.label_what_is_left()
    return ledger.analyse(roles.labels, steps.ends) | {"ending": ending.describe(steps.ends)}


def _end(writer: figures.Writer) -> NoReturn:
    """Not by an exception, on which a program may save its model, or try again."""
    writer.write()
    with contextlib.suppress(ValueError):  # Only the main thread may.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # A data loader raises when a worker ends.
    for child in multiprocessing.active_children():
        child.terminate()
    _flush()
    atexit._run_exitfuncs()
    _flush()
    os._exit(0)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
