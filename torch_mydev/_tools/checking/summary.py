"""What `mydev run` prints at the end."""

import textwrap
from collections import Counter
from typing import Any

from torch_mydev import _backend
from torch_mydev._backend.sizes import size_text
from torch_mydev._tools.checking import figures, findings, sites

_MOST_FINDINGS = 5


def write_at_exit(folder: str) -> None:
    from torch_mydev import _C

    sites.track()
    _C.count_waits()
    # A finding is written at once, so that it counts even if its process is killed.
    findings.keep(figures.Writer(folder, _gather).write)


def _gather() -> dict[str, Any]:
    from torch_mydev import _C

    return {
        "peaks": [_C.high_water(device, False)[0] for device in range(_C.device_count())],
        "moved": _C.bytes_moved(),
        "waits": list(_C.waits().items()),
        "findings": Counter(findings.kept()),
    }


def describe(processes: list[dict[str, Any]]) -> str:
    if not processes:
        return f"{_backend.name}: no process used the device and then exited normally"
    found: Counter[str] = Counter()
    peaks: Counter[int] = Counter()
    waits: Counter[tuple[str, str, int]] = Counter()
    for process in processes:
        peaks |= Counter(dict(enumerate(process["peaks"])))
        waits.update({tuple(key): count for key, count in process["waits"]})
        found.update(process["findings"])
    to_device, to_host = (sum(process["moved"][way] for process in processes) for way in (0, 1))

    devices = [
        f"{size_text(peak)} on {_backend.name}:{device}" for device, peak in sorted(peaks.items())
    ]
    lines = [
        f"{_backend.name}: summary"
        + (f" of {len(processes)} processes" if len(processes) > 1 else ""),
        f"  peak device memory: {', '.join(devices) or '0 B'}",
        f"  moved: {size_text(to_device)} to the device, {size_text(to_host)} to the host",
        f"  host waits: {waits.total():,}",
        *sites.describe_waits(waits),
    ]
    if found:
        lines.append(f"  the sanitizer's findings, caught or not: {found.total():,}")
    for message, count in found.most_common(_MOST_FINDINGS):
        lines.append(f"{count:>8,}  {textwrap.indent(message, ' ' * 10).lstrip()}")
    return "\n".join(lines)
