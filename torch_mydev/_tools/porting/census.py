"""Which ops a workload runs, and so which kernels to write next."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from torch_mydev._backend import reports
from torch_mydev._tools.checking import figures

_FORMAT, _VERSION = "torch-mydev census", 1
_PATHS = ("bridged", "native", "compiled", "copy", "collective")


@dataclass(frozen=True)
class Row:
    op: str
    path: str  # One of _PATHS.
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
        return {"format": _FORMAT, "version": _VERSION, "rows": rows}

    def __str__(self) -> str:
        if not self.rows:
            return "nothing ran on the device"
        total = sum(row.seconds for row in self.rows) or 1
        ops = max(len(row.op) for row in self.rows)
        paths = max(len(row.path) for row in self.rows)
        line = f"{{:<{ops}}}  {{:<{paths}}}  {{:>8}}  {{:>10}}  {{:>6}}  {{:>15}}  {{}}".format
        lines = [line("op", "path", "calls", "ms", "share", "bytes", "dtypes")]
        for row in self.rows:
            cells = (f"{row.calls:,}", f"{row.seconds * 1e3:,.2f}", f"{row.seconds / total:.1%}")
            lines.append(line(row.op, row.path, *cells, f"{row.bytes:,}", " ".join(row.dtypes)))
        bridged = [row for row in self.rows if row.path == "bridged"]
        share = sum(row.seconds for row in bridged) / total
        lines.append(f"bridged: {len(bridged)} of {len(self.rows)} rows, {share:.1%} of the time")
        return "\n".join(text.rstrip() for text in lines)


@contextlib.contextmanager
def count() -> Iterator[Census]:
    from torch_mydev import _C

    counter, result = _C.Census(), Census()
    counter.start()
    try:
        yield result
    finally:
        counter.stop()
        result.rows = sum_of([counter.rows()]).rows


def count_until_exit(folder: str) -> None:
    """This process's part of `mydev census`."""
    from torch_mydev import _C

    counter = _C.Census()
    counter.start()
    figures.Writer(folder, counter.rows).write_if_terminated()


def sum_of(processes: Iterable[Iterable[Sequence[Any]]]) -> Census:
    """Each process has the fields of each of its rows."""
    alike = defaultdict(list)
    for process in processes:
        for row in (Row(*fields) for fields in process):
            alike[row.op, row.path].append(row)
    rows = [
        Row(
            op,
            path,
            sum(row.calls for row in parts),
            sum(row.seconds for row in parts),
            sum(row.bytes for row in parts),
            list(dict.fromkeys(dtype for row in parts for dtype in row.dtypes)),
        )
        for (op, path), parts in alike.items()
    ]
    return Census(sorted(rows, key=lambda row: (_PATHS.index(row.path), -row.seconds)))


def is_report(contents: bytes) -> bool:
    return reports.is_json_of(_FORMAT, contents)
