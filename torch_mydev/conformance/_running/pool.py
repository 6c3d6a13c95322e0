"""The parent's side of the workers: starting them, feeding them, and burying them."""

import contextlib
import itertools
import json
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch_mydev._backend.limits import usable_cores
from torch_mydev.conformance._explaining.literals import with_drawn_values
from torch_mydev.conformance._results import Case, Result
from torch_mydev.conformance._running.target import Target

_LOG_LINES = 15
# glibc would map and unmap each large sample, which takes longer than most ops do.
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 28),
}


class WorkerError(RuntimeError):
    """A worker ended before it reached any case."""


@dataclass(frozen=True)
class Settings:
    quick: bool
    jobs: int
    timeout: int  # Seconds, for one step of a case.


class _Worker:
    def __init__(self, target: Target, settings: Settings) -> None:
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._place = tempfile.TemporaryFile()  # noqa: SIM115
        (requests, to_worker), (from_worker, answers) = os.pipe(), os.pipe()
        channels = {"requests": requests, "answers": answers, "place": self._place.fileno()}
        given = {"device": target.device, "quick": settings.quick, "timeout": settings.timeout}
        code = f"{target.preamble()}from {__package__}.worker import main\nmain()"
        threads = {"OMP_NUM_THREADS": str(max(1, usable_cores() // settings.jobs))}
        # In a session of its own, it does not get the user's Ctrl-C, which would look like a crash.
        self._process = subprocess.Popen(
            [sys.executable, "-c", code, json.dumps(given | channels)],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=list(channels.values()),
            env=threads | _KEEP_FREED_MEMORY | os.environ,
            start_new_session=True,
        )
        os.close(requests)
        os.close(answers)
        self._requests = open(to_worker, "wb", buffering=0)  # noqa: SIM115
        self.answers = open(from_worker, "rb")  # noqa: SIM115
        self._asked_at = 0.0
        self._may_die = False  # Without ending the run. One that has not judged yet may never.

    def ask(self, request: dict[str, Any]) -> None:
        self._log.truncate(0)
        self._log.seek(0)  # The worker shares this position.
        self._place.truncate(0)
        self._asked_at = time.monotonic()
        self._may_die |= "trials" in request or "program" in request
        with contextlib.suppress(BrokenPipeError):  # hear() tells why.
            self._requests.write(json.dumps(request).encode() + b"\n")

    def hear(self) -> dict[str, Any]:
        """Waits for the answer. If the worker died in a case, the answer says how and where."""
        line = self.answers.readline()
        if line.endswith(b"\n"):
            answer: dict[str, Any] = json.loads(line)
            self._may_die |= "verdict" in answer
            return answer

        status = self._process.wait()
        self._log.seek(0)
        log = self._log.read().decode(errors="replace").strip().splitlines()
        ending = f"exited with status {status}" if status >= 0 else f"got {_signal_name(-status)}"
        place = os.pread(self._place.fileno(), 1 << 16, 0).partition(b"\n")[0]
        timed_out = status == -signal.SIGALRM
        if not place and not self._may_die:
            cause = f"a worker {ending} as it started:"
            if timed_out:
                cause = "a worker's first copy to the device took longer than --timeout:"
            raise WorkerError("\n".join([cause, *log[-_LOG_LINES:]]))
        if place and "verdict" in (found := json.loads(place)):  # It died while it shrank that.
            return dict(found, is_spent=True)
        cause = "a step took longer than --timeout" if timed_out else f"the worker {ending}"
        return {
            "verdict": "timeout" if timed_out else "crash",
            "message": "\n".join([cause, *(line[:300] for line in log[:_LOG_LINES])]),
            "seconds": time.monotonic() - self._asked_at,
            "is_spent": True,
            **(json.loads(place) if place else {"check": "setup", "sample": None}),
        }

    def close(self) -> None:
        if self._process.returncode is None:
            # The group is the worker and what it started, such as a compiler.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        for file in (self._requests, self.answers, self._log, self._place):
            file.close()


class Pool:
    def __init__(self, target: Target, settings: Settings) -> None:
        self.target = target
        self._settings = settings
        self._workers: list[_Worker] = []
        self.loaded_files: list[str] = []  # Since the caller last cleared it.

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()

    def list_cases(
        self, suites: list[str], dtypes: list[str] | None, huge: bool
    ) -> tuple[list[Case], str]:
        """Also returns a digest of the device's variables, and settles which device it is."""
        worker = self._start()
        worker.ask({"suites": suites, "dtypes": dtypes, "huge": huge})
        answer = worker.hear()
        self.loaded_files += answer["files"]
        self.target = Target(answer["device"], self.target.module)
        return list(map(Case.parse, answer["cases"])), answer["variables"]

    def run(self, cases: Iterable[Case], jobs: int) -> Iterator[Result]:
        """Yields the results as they come. One worker gets all the cases of an entry."""
        groups = deque(deque(group) for _, group in itertools.groupby(cases, lambda c: c.entry))
        idle = list(self._workers)
        with selectors.DefaultSelector() as busy:
            while groups or busy.get_map():
                while groups and len(busy.get_map()) < jobs:
                    worker, group = idle.pop() if idle else self._start(), groups.popleft()
                    worker.ask({"case": str(group[0])})
                    busy.register(worker.answers, selectors.EVENT_READ, (worker, group))
                worker, group = busy.select()[0][0].data
                busy.unregister(worker.answers)
                case, answer = group.popleft(), worker.hear()
                self.loaded_files += answer.pop("files", [])
                if answer.pop("is_spent", False):
                    self._bury(worker)
                else:
                    idle.append(worker)
                if group:
                    groups.appendleft(group)
                if "check" in answer:
                    answer["script"] = self._script(case, answer, idle)
                yield Result(case, **answer)

    def _script(self, case: Case, answer: dict[str, Any], idle: list[_Worker]) -> str:
        """A worker that died could not write it, so another does, on the CPU."""
        body, trials = answer.pop("program", None), answer.pop("trials", 0)
        if answer["verdict"] in ("crash", "timeout") and trials and answer["check"] != "cpu":
            request = {"case": str(case), "sample": answer["sample"], "trials": trials}
            body = self._ask_aside(request, idle).get("program")
            shorter = body and with_drawn_values(body)
            if shorter != body and answer["verdict"] == "crash":
                dies = self._ask_aside({"program": shorter}, idle).get("verdict") == "crash"
                body = shorter if dies else body
        if body is None:
            return self.target.script_with_runner(case, answer["sample"])
        return self.target.plain_script(body)

    def _ask_aside(self, request: dict[str, Any], idle: list[_Worker]) -> dict[str, Any]:
        worker = idle.pop() if idle else self._start()
        worker.ask(request)
        answer = worker.hear()
        self.loaded_files += answer.get("files", [])
        self._bury(worker) if answer.get("is_spent") else idle.append(worker)
        return answer

    def _bury(self, worker: _Worker) -> None:
        self._workers.remove(worker)
        worker.close()

    def _start(self) -> _Worker:
        self._workers.append(_Worker(self.target, self._settings))
        return self._workers[-1]


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
