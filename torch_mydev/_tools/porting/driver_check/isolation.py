"""Runs checks in a child process, so that a driver's crash or hang costs one of them."""

import ctypes
import faulthandler
import multiprocessing
import signal
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torch_mydev._tools.porting.driver_check.driver import Absent, Driver, Fault

Job = Callable[[Driver], Any]


class Result(NamedTuple):
    verdict: str  # "ok", "FAILED" or "absent"
    value: Any  # What the job returned, or else a message.


def run_jobs(path: Path, jobs: Sequence[Job], timeout: float) -> Iterator[Result]:
    """Only a child loads the driver. Jobs share one until a job fails and may have harmed it."""
    done = 0
    while done < len(jobs):
        for result in _in_a_child(path, jobs[done:], timeout):
            done += 1
            yield result


def _in_a_child(path: Path, jobs: Sequence[Job], timeout: float) -> Generator[Result, None, None]:
    forking = multiprocessing.get_context("fork")
    slot, subject = (forking.RawArray(ctypes.c_char, size) for size in (64, 2048))
    receiver, sender = forking.Pipe(duplex=False)
    child = forking.Process(target=_run, args=(path, jobs, slot, subject, sender), daemon=True)
    child.start()
    sender.close()

    def failure(reason: str) -> Result:
        blamed, _, call = subject.value.decode().partition("\n")
        where = f"{blamed}: " * bool(blamed) + slot.value.decode()
        return Result("FAILED", f"{where}: {reason}" + f", for {call}" * bool(call))

    try:
        for _ in jobs:
            is_done = receiver.poll(timeout)
            result = (
                receiver.recv() if is_done else failure(f"it is still not done after {timeout} s")
            )
            yield result
            if result.verdict == "FAILED":
                return
    except EOFError:
        child.join()
        status = child.exitcode or 0
        ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        yield failure(f"the process died in it ({ending})")
    finally:
        child.kill()
        child.join()
        receiver.close()


def _run(path: Path, jobs: Sequence[Job], slot: Any, subject: Any, sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends it.
    faulthandler.disable()  # The parent reports a crash.
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    driver = None
    for job in jobs:
        subject.value = b""
        try:
            if driver is None:
                driver = Driver(
                    path,
                    on_call=lambda name: setattr(slot, "value", name.encode()),
                    on_subject=lambda text: setattr(subject, "value", text.encode()[:2047]),
                )
                driver.start()
            result = Result("ok", job(driver))
        except Absent as reason:
            result = Result("absent", str(reason))
        except Fault as fault:
            result = Result("FAILED", str(fault))
        except Exception:
            result = Result("FAILED", f"check-driver itself failed:\n{traceback.format_exc()}")
        sender.send(result)
        if result.verdict == "FAILED":
            return
