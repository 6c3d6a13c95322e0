"""Which ops a workload runs, and so which kernels to write next."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from torch_mydev._activation import activate

_VERSION = 1


@dataclass(frozen=True)
class Row:
    op: str
    path: str  # "bridged", "native", "compiled", "copy" or "collective"
    calls: int
    seconds: float
    bytes: int
    dtypes: list[str]


@dataclass
class Census:
    """The bridged ops first, and within each kind the one that took longest. `str()` is a table."""

    rows: list[Row] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        rows = [asdict(row) for row in self.rows]
        return {"format": "torch-mydev census", "version": _VERSION, "rows": rows}

    def __str__(self) -> str:
        if not self.rows:
            return "nothing ran on the device"
        total = sum(row.seconds for row in self.rows) or 1
        ops = max(len(row.op) for row in self.rows)
        paths = max(len(row.path) for row in self.rows)
        line = f"{{:<{ops}}}  {{:<{paths}}}  {{:>8}}  {{:>10}}  {{:>6}}  {{:>15}}  {{}}".format
        lines = [line("op", "path", "calls", "ms", "share", "bytes", "dtypes")]
        for row in self.rows:
            figures = (f"{row.calls:,}", f"{row.seconds * 1e3:,.2f}", f"{row.seconds / total:.1%}")
            lines.append(line(row.op, row.path, *figures, f"{row.bytes:,}", " ".join(row.dtypes)))
        bridged = [row for row in self.rows if row.path == "bridged"]
        share = sum(row.seconds for row in bridged) / total
        lines.append(f"bridged: {len(bridged)} of {len(self.rows)} rows, {share:.1%} of the time")
        return "\n".join(text.rstrip() for text in lines)


@contextlib.contextmanager
def census() -> Iterator[Census]:
    """Counts what runs on the device in the block, on all threads. The result is filled at its end.

    Each launch is waited for, so that it can be timed, and streams do not overlap meanwhile.
    """
    activate()
    from torch_mydev import _C

    counter, result = _C.Census(), Census()
    counter.start()
    try:
        yield result
    finally:
        counter.stop()
        order = ("bridged", "native", "compiled", "copy", "collective")
        rows = [Row(*fields) for fields in counter.rows()]
        result.rows = sorted(rows, key=lambda row: (order.index(row.path), -row.seconds))
