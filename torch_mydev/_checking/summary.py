"""What `mydev run` prints at the end. Each process leaves its figures in a folder as it exits."""

import atexit
import contextlib
import json
import multiprocessing.util
import os
import tempfile
from collections import Counter
from pathlib import Path

from torch_mydev._checking import sites
from torch_mydev._sizes import size_text


def write_at_exit(folder: str) -> None:
    from torch_mydev import _C

    sites.track()
    _C.count_waits()
    atexit.register(_write, folder)
    # multiprocessing ends a forked child without atexit.
    multiprocessing.util.register_after_fork(
        _write, lambda write: multiprocessing.util.Finalize(None, write, (folder,), exitpriority=0)
    )


def _write(folder: str) -> None:
    from torch_mydev import _C

    if not _C.device_was_used() or _C.in_bad_fork():
        return
    figures = {
        "peaks": [_C.high_water(device, False)[0] for device in range(_C.device_count())],
        "moved": _C.bytes_moved(),
        "waits": list(_C.waits().items()),
    }
    # A process that outlives the command finds the folder gone.
    with contextlib.suppress(OSError):
        handle, name = tempfile.mkstemp(dir=folder)
        with open(handle, "w", encoding="utf-8") as file:
            json.dump(figures, file)
        os.replace(name, f"{name}.json")


def read(folder: str) -> str:
    processes = [json.loads(file.read_text("utf-8")) for file in Path(folder).glob("*.json")]
    if not processes:
        return "mydev: no process used the device and then exited normally"
    peaks: Counter[int] = Counter()
    waits: Counter[tuple[str, str, int]] = Counter()
    for process in processes:
        peaks |= Counter(dict(enumerate(process["peaks"])))
        waits.update({tuple(key): count for key, count in process["waits"]})
    to_device, to_host = (sum(process["moved"][way] for process in processes) for way in (0, 1))

    devices = [f"{size_text(peak)} on mydev:{device}" for device, peak in sorted(peaks.items())]
    lines = [
        "mydev: summary" + (f" of {len(processes)} processes" if len(processes) > 1 else ""),
        f"  peak device memory: {', '.join(devices) or '0 B'}",
        f"  moved: {size_text(to_device)} to the device, {size_text(to_host)} to the host",
        f"  host waits: {waits.total():,}",
        *sites.describe_waits(waits),
    ]
    return "\n".join(lines)
