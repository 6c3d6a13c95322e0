"""Each process of a program leaves its figures in a folder, for the command that started it."""

import atexit
import contextlib
import json
import multiprocessing.util
import os
import secrets
import signal
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

# The commands set these variables for the processes that they start.
SUMMARY_FOLDER = "_MYDEV_SUMMARY_FOLDER"
CENSUS_FOLDER = "_MYDEV_CENSUS_FOLDER"
FIT_FOLDER, FIT_STEPS = "_MYDEV_FIT_FOLDER", "_MYDEV_FIT_STEPS"


class Writer:
    """Writes what `gather` returns as this process, or one forked from it, exits."""

    def __init__(self, folder: str, gather: Callable[[], object]) -> None:
        self._folder, self._gather = folder, gather
        self._token = secrets.token_hex(8)  # A process's id may be used again.
        atexit.register(self.write)
        # multiprocessing ends a forked child without atexit, and this may be one already.
        self._write_at_childs_end()
        multiprocessing.util.register_after_fork(self, Writer._write_at_childs_end)

    def write(self) -> None:
        """A later call replaces the figures of an earlier one."""
        from torch_mydev import _C

        if not _C.device_was_used() or _C.in_bad_fork():
            return
        # A process that outlives the command finds the folder gone.
        with contextlib.suppress(FileNotFoundError):
            handle, name = tempfile.mkstemp(dir=self._folder)
            with open(handle, "w", encoding="utf-8") as file:
                json.dump(self._gather(), file)
            os.replace(name, Path(self._folder, f"{self._token}-{os.getpid()}.json"))

    def write_if_terminated(self) -> None:
        """That is how a pool ends its workers. The program's own handler, if it has one, stays."""

        def write_and_end(number: int, frame: object) -> None:
            try:
                self.write()
            finally:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)

        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, write_and_end)

    def _write_at_childs_end(self) -> None:
        multiprocessing.util.Finalize(None, self.write, exitpriority=0)


def read(folder: str) -> list[Any]:
    return [json.loads(file.read_text("utf-8")) for file in sorted(Path(folder).glob("*.json"))]
