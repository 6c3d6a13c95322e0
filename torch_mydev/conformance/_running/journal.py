"""The results of a run that has not finished, so that the same command can go on from them."""

import fcntl
import hashlib
import json
import os
from pathlib import Path

from torch_mydev.conformance._results import VERSION, Case, Result


class Journal:
    """One file a command. Its first line says which backend the results below it are of.

    Raises OSError if there is nowhere to keep it, or if the same command is running already.
    """

    def __init__(self, command: object, backend: str, *, fresh: bool) -> None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        name = hashlib.sha256(repr((VERSION, os.getcwd(), command)).encode()).hexdigest()[:16]
        self._path = cache / "torch_mydev" / "conformance" / f"{name}.jsonl"
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._path.open("a+b", buffering=0)
        fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)

        self._file.seek(0)
        header, *lines = self._file.read().split(b"\n")
        self.is_outdated = bool(header) and header != backend.encode() and not fresh
        self.results: dict[Case, Result] = {}
        self._file.truncate(0)
        self._file.write(backend.encode() + b"\n")
        for line in [] if fresh or self.is_outdated else lines:
            try:
                self.add(Result.from_json(json.loads(line)))
            except (ValueError, TypeError, KeyError):
                continue  # A line that was cut short; its case runs again.

    def add(self, result: Result) -> None:
        self.results[result.case] = result
        self._file.write(json.dumps(result.to_json()).encode() + b"\n")

    def delete(self) -> None:
        self._path.unlink(missing_ok=True)
        self._file.close()
