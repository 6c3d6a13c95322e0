"""A process finishes its queued work as it ends, and fails if that work does."""

import atexit
import multiprocessing.util
import os
import sys

from torch_mydev import _backend


def install(device_type: str) -> None:
    atexit.register(_finish)
    # multiprocessing ends a forked child without atexit, and this may be one already.
    if multiprocessing.parent_process() is not None:
        _finish_with_child()
    multiprocessing.util.register_after_fork(_finish, lambda _: _finish_with_child())


def _finish() -> bool:
    """Returns whether any work failed, in which case an exit through C's exit() has status 1."""
    from torch_mydev import _C

    failures = _C.finish_remaining_work()
    for failure in failures:
        print(
            f"{_backend.name}: work that the program left queued failed: {failure}", file=sys.stderr
        )
    return bool(failures)


def _finish_with_child() -> None:
    def finish() -> None:
        if _finish():
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)

    # After multiprocessing's own finalizers, which flush the child's queues.
    multiprocessing.util.Finalize(None, finish, exitpriority=-1000)
