"""How a dry run ends before its program does."""

import atexit
import contextlib
import gc
import io
import multiprocessing
import os
import signal
import sys
import traceback
from typing import Any, Literal, NoReturn

from torch_mydev._tools.checking import figures, sites

writers: list[figures.Writer] = []
why: dict[str, Any] = {"reason": "program"}


def end(reason: Literal["settled", "steps", "unsettled", "save"], **details: Any) -> NoReturn:
    """Not by an exception, on which a program may save its model, or try again."""
    if why["reason"] == "program":  # Otherwise an exit handler of the program's would save.
        lines = [(f.f_code.co_filename, line) for f, line in traceback.walk_stack(sys._getframe())]
        file, line = sites.most_telling(lines)
        why.update(details, reason=reason, file=file, line=line)
        for writer in writers:
            writer.write()
        with contextlib.suppress(ValueError):  # Only the main thread may.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # A data loader raises if a worker ends.
        for child in multiprocessing.active_children():
            child.terminate()
        atexit._run_exitfuncs()
    # Not those that read, whose lock another thread may hold.
    kinds = io.TextIOWrapper, io.BufferedWriter
    files = (x for x in gc.get_objects() if type(x) in kinds)
    for stream in (*files, sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            if stream.writable():
                stream.flush()
    os._exit(0)
