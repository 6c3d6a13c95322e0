"""Splits a run among machines, and joins their reports."""

import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch_mydev.conformance._baseline import read_baseline, verdict_of
from torch_mydev.conformance._results import Case, Report, Result, Shard


def split(cases: list[Case], number: int, of: int) -> tuple[list[Case], Shard]:
    """Entries are dealt out in turn, so that each shard gets some of every kind."""
    entries = [list(group) for _, group in itertools.groupby(cases, lambda case: case.entry)]
    digest = hashlib.sha256(repr(cases).encode()).hexdigest()[:16]
    return [case for entry in entries[number - 1 :: of] for case in entry], Shard(
        number, of, digest
    )


def merge(paths: Sequence[Path]) -> Report:
    """As if one machine had run them all. Raises ValueError unless they are all of one run."""
    parts: dict[int, tuple[Path, Report]] = {}
    for path in paths:
        report, shard = _read(path)
        for other, known in parts.values():
            for name, value in _identity(report).items():
                if value != _identity(known)[name]:
                    raise ValueError(
                        f"{other} and {path} are not of one run: they differ in {name}"
                    )
        if shard.number in parts:
            raise ValueError(f"{parts[shard.number][0]} and {path} are both shard {shard.number}")
        parts[shard.number] = path, report
    if missing := [str(number) for number in range(1, shard.of + 1) if number not in parts]:
        raise ValueError(f"of {shard.of} shards, these are missing: {', '.join(missing[:20])}")

    reports = [parts[number][1] for number in sorted(parts)]
    dealt = [
        [list(group) for _, group in itertools.groupby(part.results, lambda r: r.case.entry)]
        for part in reports
    ]
    rounds = itertools.zip_longest(*dealt, fillvalue=[])
    results = [result for turn in rounds for entry in turn for result in entry]
    if split([result.case for result in results], 1, 1)[1].digest != shard.digest:
        raise ValueError("the shards' cases are not those that were run; was a report edited?")
    seconds = max(part.seconds for part in reports)
    return Report(report.device, report.module, report.torch, report.quick, seconds, results)


def _identity(report: Report) -> dict[str, Any]:
    assert report.shard is not None
    return {
        "the device": report.device.partition(":")[0],
        "the module": report.module,
        "the release of torch": report.torch,
        "--quick": report.quick,
        "the number of shards": report.shard.of,
        "the cases that were chosen": report.shard.digest,
    }


def _read(path: Path) -> tuple[Report, Shard]:
    fields = read_baseline(path, "report").fields
    if "shard" not in fields:
        raise ValueError(f"{path} is not the report of a shard; make those with --shard and --json")
    try:
        given = fields["shard"]
        shard = Shard(int(given["number"]), int(given["of"]), str(given["digest"]))
        run = str(fields["device"]), fields["module"], str(fields["torch"]), bool(fields["quick"])
        results = [Result.from_json(x | {"verdict": verdict_of(x)}) for x in fields["results"]]
        return Report(*run, float(fields["seconds"]), results, shard), shard
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"the report {path} is not as a run wrote it: {error}") from None
