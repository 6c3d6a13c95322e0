"""The report as data, which `--baseline` reads back."""

import json
from collections import Counter
from typing import Any

from torch_mydev._backend import reports
from torch_mydev.conformance._baseline import Baseline, verdict_of
from torch_mydev.conformance._results import FORMAT, UNGRADED, VERDICTS, Report

_OF_ONE_RUN = ("shard", "unreached")


def render(report: Report, baseline: Baseline) -> str:
    return _text(report.to_json())


def render_update(report: Report, old: Baseline) -> str:
    """The old file with this run's news. Its other entries stay, and so do their reasons."""
    # A quick run may not reach the sample that fails.
    is_shallower = report.quick and not old.fields.get("quick")
    entries = dict(old.entries)
    for result in report.results:
        is_unproven = result.verdict in UNGRADED or (is_shallower and old.is_fixed(result))
        if result.case not in entries or not (is_unproven or old.knows(result)):
            entries[result.case] = result.to_json()
    verdicts = Counter(map(verdict_of, entries.values()))
    # The entries are no longer those of one run, so what describes a run's choice of them goes.
    kept = {k: v for k, v in (old.fields | report.to_json()).items() if k not in _OF_ONE_RUN}
    return _text(
        kept
        | {
            "quick": report.quick and not is_shallower,
            "counts": {verdict: verdicts[verdict] for verdict in VERDICTS},
            "results": list(entries.values()),
        }
    )


def is_report(contents: bytes) -> bool:
    return reports.is_json_of(FORMAT, contents)


def _text(fields: dict[str, Any]) -> str:
    """One line per result, so that two reports can be compared with diff."""
    results = ",\n".join(f"    {json.dumps(result)}" for result in fields.pop("results"))
    head = "".join(f"  {json.dumps(key)}: {json.dumps(value)},\n" for key, value in fields.items())
    return f'{{\n{head}  "results": [\n{results}\n  ]\n}}\n'
