"""One page that needs no other file. page.html draws the data that this puts into it."""

from pathlib import Path

from torch_mydev._backend import reports
from torch_mydev.conformance._baseline import Baseline
from torch_mydev.conformance._reports import reach, title
from torch_mydev.conformance._results import FORMAT, Report, rate


def render(report: Report, baseline: Baseline) -> str:
    data = report.to_json()
    data.update(title=title(report), rate=rate(report.results), reach=reach(report))
    for fields, result in zip(data["results"], report.results, strict=True):
        if result.failed and baseline.knows(result):
            fields["known"] = True
        if baseline.has_never_seen(result):
            fields["unseen"] = True
    return reports.fill_page(Path(__file__).with_name("page.html"), data)


def is_report(contents: bytes) -> bool:
    return reports.is_page_of(FORMAT, contents)
