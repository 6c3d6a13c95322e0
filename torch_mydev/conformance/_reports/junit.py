"""JUnit XML, for CI servers. A failure that the baseline knows is skipped, as an xfail is."""

import re
from xml.etree import ElementTree

from torch_mydev.conformance._baseline import Baseline
from torch_mydev.conformance._reports import place, title
from torch_mydev.conformance._results import SUITES, Report, Result

_TOTALS = {"failures": "failure", "errors": "error", "skipped": "skipped"}
# XML can't hold these at all, even escaped.
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def render(report: Report, baseline: Baseline) -> str:
    root = ElementTree.Element("testsuites", name=title(report))
    for name in SUITES:
        if results := [result for result in report.results if result.case.suite == name]:
            suite = ElementTree.SubElement(root, "testsuite", name=name)
            suite.extend([_testcase(result, baseline) for result in results])
    for group in (root, *root):
        cases = list(group.iter("testcase"))
        group.set("tests", str(len(cases)))
        group.set("time", f"{sum(float(case.attrib['time']) for case in cases):.3f}")
        for total, tag in _TOTALS.items():
            group.set(total, str(len(list(group.iter(tag)))))
    ElementTree.indent(root)
    body = _FORBIDDEN.sub("\ufffd", ElementTree.tostring(root, encoding="unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{body}\n'


def is_report(contents: bytes) -> bool:
    return re.match(rb"(<\?xml[^>]*>)?\s*<testsuite", contents) is not None


def _testcase(result: Result, baseline: Baseline) -> ElementTree.Element:
    suite, name, dtype = result.case
    testcase = ElementTree.Element(
        "testcase", classname=suite, name=f"{name}/{dtype}", time=f"{result.seconds:.3f}"
    )
    message = result.message or ""
    if result.verdict == "skipped":
        ElementTree.SubElement(testcase, "skipped", message=message)
    elif result.verdict == "declared":  # JUnit has no other element for a test that did not run.
        ElementTree.SubElement(testcase, "skipped", type="declared", message=f"declared: {message}")
    elif result.failed:
        summary = f"{result.verdict} ({place(result)}): {message.partition(chr(10))[0]}"
        if baseline.has_never_seen(result):
            summary = f"in a case that the baseline has never seen, {summary}"
        if baseline.knows(result):
            ElementTree.SubElement(testcase, "skipped", message=f"known failure, {summary}")
        else:
            tag = "failure" if result.verdict in ("wrong", "unsupported") else "error"
            child = ElementTree.SubElement(testcase, tag, type=result.verdict, message=summary)
            child.text = "\n\n".join(filter(None, [result.arguments, message, result.script]))
    return testcase
