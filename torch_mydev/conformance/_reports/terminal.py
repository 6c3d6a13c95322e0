"""The summary that the command prints."""

import textwrap

from torch_mydev.conformance._baseline import Baseline
from torch_mydev.conformance._reports import place, reach, title
from torch_mydev.conformance._results import SUITES, VERDICTS, Report, Result, count, rate

_MOST_LISTED, _LONGEST_SCRIPT = 40, 6000
# An op that is wrong matters more than one that says it is missing.
_GRAVEST_FIRST = ("crash", "timeout", "wrong", "error", "unsupported")


def render(report: Report, baseline: Baseline) -> str:
    new = list(filter(baseline.is_new_failure, report.results))
    new.sort(key=lambda result: _GRAVEST_FIRST.index(result.verdict))
    lines = [line for result in new[:_MOST_LISTED] for line in _failure(result, baseline)]
    if len(new) > _MOST_LISTED:
        lines.append(f"... and {len(new) - _MOST_LISTED} more")
    if shown := next((r for r in new if r.script and len(r.script) <= _LONGEST_SCRIPT), None):
        lines += ["", f"This script reproduces {shown.case}. The reports have one for each.", ""]
        lines.append(textwrap.indent(shown.script or "", "    "))

    lines.append(f"{title(report)}, {report.seconds:.0f} s")
    lines.append(_row("suite", [*VERDICTS, "rate"]))
    groups = {suite: [r for r in report.results if r.case.suite == suite] for suite in SUITES}
    for label, results in (groups | {"all": report.results}).items():
        if results:
            lines.append(_row(label, [*count(results).values(), rate(results)]))

    if report.overloads:
        lines.append(f"{reach(report)}; --json and --html list the others")
    unseen = list(filter(baseline.has_never_seen, report.results))
    if baseline.failures or unseen:
        known = sum(result.failed for result in report.results) - len(new)
        fixed = [str(result.case) for result in report.results if baseline.is_fixed(result)]
        lines.append(f"against the baseline: {len(new)} new, {known} known, {len(fixed)} fixed")
        if unseen:
            failed = sum(result.failed for result in unseen)
            lines.append(
                f"it has never seen {len(unseen)} of the cases; {failed} of the new are there"
            )
        lines += [f"fixed: {case}" for case in fixed[:_MOST_LISTED]]
    return "\n".join(lines)


def _failure(result: Result, baseline: Baseline) -> list[str]:
    heading = f"{result.verdict}: {result.case} ({place(result)})"
    heading += ", which the baseline has never seen" * baseline.has_never_seen(result)
    details = [result.arguments, *(result.message or "").splitlines()[:1]]
    return [heading, *(f"    {detail}" for detail in details if detail)]


def _row(label: str, cells: list[object]) -> str:
    widths = [max(len(name), 7) + 2 for name in (*VERDICTS, "rate")]
    return f"{label:<9}" + "".join(f"{c:>{w}}" for c, w in zip(cells, widths, strict=True))
