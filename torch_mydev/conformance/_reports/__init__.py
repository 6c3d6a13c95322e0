"""The forms of a report. Each module has `render(report, baseline) -> str`.

Those that go to a file also have `is_report(contents) -> bool`, which knows such a file.
"""

from torch_mydev.conformance._results import Report, Result


def title(report: Report) -> str:
    shard = f", shard {report.shard.number} of {report.shard.of}" if report.shard else ""
    return f"{report.device} on torch {report.torch}{', quick run' * report.quick}{shard}"


def reach(report: Report) -> str:
    """Empty if the run had no overloads."""
    if not (total := len(report.overloads)):
        return ""
    reached = total - len(report.unreached)
    return f"{reached} of {total} ATen overloads were reached ({reached * 1000 // total / 10}%)"


def place(result: Result) -> str:
    """Where in its case a failure was."""
    sample = "" if result.sample is None else f", sample {result.sample}"
    return f"{result.check}{sample}"
