"""The report of `mydev fit`, as data and as text. docs/fit.md has the format."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch_mydev._backend import reports
from torch_mydev._backend.gpus import Gpu
from torch_mydev._backend.sizes import size_text

ROLES = "parameters", "gradients", "optimizer state", "activations", "temporaries", "other"
_FORMAT, _VERSION = "torch-mydev fit", 1
_MOST_LINES = 5

Report = dict[str, Any]


def of(processes: Sequence[Report], gpu: Gpu, world_size: int, command: Sequence[str]) -> Report:
    """Raises ValueError if the run has no answer."""
    used = [process for process in processes if "device" in process]
    for ending in (process["ending"] for process in processes):
        if ending["reason"] == "save" and not ending["steps"]:
            raise ValueError(f"{_SAVE.format_map(ending)}, and that is before its first step")
    if not used:
        raise ValueError("the program put nothing on the GPU")
    worst = max(used, key=lambda process: (process["short_by"], process["peak_reserved"]))
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "command": list(command),
        "gpu": gpu.name,
        "capacity": gpu.memory,
        "world_size": world_size,
        "fits": not worst["short_by"],
        **worst,
    }


def is_report(contents: bytes) -> bool:
    return reports.is_json_of(_FORMAT, contents)


def as_page(report: Report) -> str:
    """One page that needs no other file. page.html draws the data that this puts into it."""
    data = report | {"verdict": verdict(report), "notes": list(_notes(report))}
    return reports.fill_page(Path(__file__).with_name("page.html"), data)


def is_page(contents: bytes) -> bool:
    return reports.is_page_of(_FORMAT, contents)


def verdict(report: Report) -> str:
    who = f"Each of {report['world_size']} ranks" if report["world_size"] > 1 else "It"
    if not report["fits"]:
        return (
            f"{who} does not fit on {report['gpu']}: it misses by {size_text(report['short_by'])}."
        )
    if report["ending"]["reason"] == "unsettled":
        return f"No answer for {report['gpu']}: it fits so far, but its peak keeps growing."
    spare = size_text(report["free"] - report["peak_reserved"])
    return f"{who} fits on {report['gpu']}, with {spare} to spare."


def as_text(report: Report) -> str:
    def row(name: str, size: int, more: str = "") -> str:
        return f"  {name:<18}{size_text(size):>11}  {more}".rstrip()

    peak = report["peak_allocated"]
    lines = [
        f"mydev fit: {verdict(report)}",
        row("peak allocated", peak),
        row("peak reserved", report["peak_reserved"]),
        row("free on the card", report["free"], f"of {size_text(report['capacity'])}"),
        f"  The smallest known card that it fits: {report['smallest_gpu'] or 'none'}",
        f"At the peak, in {_where(report['peak_at'])}",
        *(row(role, size, f"{size / peak:4.0%}") for role, size in report["peak_split"].items()),
        "The lines that hold most of it",
    ]
    for line in report["lines"][:_MOST_LINES]:
        lines.append(f"  {size_text(line['bytes']):>11}  {_place(line)}  {line['source']}")
        lines += (
            f"  {size_text(inner['bytes']):>15}  {_place(inner)}  {inner['source']}"
            for inner in line["within"]
            if inner["bytes"] > peak / 20
        )
    titles = {
        "guessed_values": "Values were made up for these lines, and the answer may depend on them",
        "guessed_sizes": "The sizes of these results depend on values that were made up",
    }
    for key, title in titles.items():
        lines += [title] if report[key] else []
        for guess in report[key]:
            op = f"{guess['op']} in " if "op" in guess else ""
            lines.append(f"  {guess['count']:>9,} x  {op}{_where(guess)}")
    return "\n".join([*lines, *_notes(report)])


_SAVE = "the dry run ended at {file}:{line}, where the program would have saved or replaced weights"
_ENDINGS = {
    "program": "the program ran to its end, with {steps}",
    "steps": "the dry run ended after {steps}, as asked",
    "settled": "the dry run ended after {steps}, when the peak had settled",
    "unsettled": "the peak was still growing after {steps}, so a longer run needs more",
    "save": _SAVE + ", after {steps}",
}


def _notes(report: Report) -> Iterator[str]:
    ending = report["ending"]
    steps = f"{ending['steps']} optimizer step{'s' * (ending['steps'] != 1)}"
    yield "T" + _ENDINGS[ending["reason"]].format_map(ending | {"steps": steps})[1:] + "."
    if ending["reason"] == "settled":
        later = (
            "Its steps differ in size, and later ones" if ending["steps_differ"] else "Later phases"
        )
        yield f"{later} do not count; --steps N runs more."
    if ending.get("an_optimizer_waits"):
        yield "An optimizer has not stepped yet, so its state does not count."
    if report["retries"] and report["peak_allocated"] <= report["free"]:
        yield (
            "Whether it fits depends on fragmentation, which may change in any step; "
            "PYTORCH_ALLOC_CONF=expandable_segments:True lessens it."
        )


def _where(line: Report) -> str:
    inner = line["within"][0] if line["within"] else line
    places = _place(line) + (f" > {_place(inner)}" if inner is not line else "")
    return f"{places}  {inner['source']}"


def _place(line: Report) -> str:
    file = line["file"].rpartition(f"-packages{os.sep}")[2].removeprefix(os.getcwd() + os.sep)
    return f"{file}:{line['line']}" if file else "no Python line"
