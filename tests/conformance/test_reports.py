import dataclasses
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support.conformance import example_report
from torch_mydev.conformance._baseline import Baseline, read_baseline
from torch_mydev.conformance._reports import html, json_report, junit, terminal
from torch_mydev.conformance._results import Case, Result, rate

REPORT = example_report()
TEXT = json_report.render(REPORT, Baseline())
WRONG = REPORT.results[2]


def test_json_holds_every_result_and_its_version():
    data = json.loads(TEXT)
    assert (data["format"], data["version"]) == ("torch-mydev conformance", 2)
    assert list(map(Result.from_json, data["results"])) == REPORT.results
    assert (data["counts"]["pass"], sum(data["counts"].values())) == (2, 9)


@pytest.mark.parametrize(("version", "cases"), [(1, 8), (2, 9)])
def test_a_stored_report_opens_whole(version, cases):
    baseline = read_baseline(Path(__file__).with_name(f"report_v{version}.json"))
    assert baseline.fields["version"] == version
    assert list(map(Result.from_json, baseline.entries.values())) == REPORT.results[:cases]
    assert [result.failed for result in REPORT.results] == list(map(baseline.knows, REPORT.results))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_baseline_as_other_tools_save_it(tmp_path, encoding):
    text = "\r\n" + TEXT.replace("\n", "\r\n").replace('"wrong",', '" Wrong",') + "\r\n"
    (tmp_path / "old.json").write_bytes(text.encode(encoding))
    assert not any(map(read_baseline(tmp_path / "old.json").is_new_failure, REPORT.results))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is not JSON"),
        (TEXT[:200], "is not JSON"),
        pytest.param("[" * 5000, "nested too deeply", id="deep"),
        ("[]", "make one with --json"),
        (TEXT.replace('"version": 2', '"version": 3'), "its version is 3.*versions 1 and 2"),
        (TEXT.replace('"results"', '"cases"'), 'no list of "results"'),
        (TEXT.replace('"verdict": "wrong"', '"verdict": "bad"'), "ops/add/bfloat16 is 'bad'"),
        (TEXT.replace("ops/mm/float32", "mm"), '"mm" is not a case'),
    ],
)
def test_unusable_baseline_names_the_cause(tmp_path, text, words):
    (tmp_path / "old.json").write_text(text)
    with pytest.raises(ValueError, match=f"old.json.*{words}"):
        read_baseline(tmp_path / "old.json")


@pytest.mark.parametrize("quick", [False, True])
def test_an_update_changes_only_what_the_run_has_shown(tmp_path, quick):
    verdicts = {
        "ops/add/bfloat16": "wrong",  # It still is.
        "ops/not_run/float32": "wrong",
        "runtime/devices.two_devices/any": "crash",  # It is skipped.
        "ops/mm/float64": "wrong",  # It is declared, so it has not run.
        "ops/add/int64": "wrong",  # It passes, which in a quick run proves little.
        "ops/mm/float32": "crash",  # It fails in another way.
    }
    old = [{"case": case, "verdict": v, "message": "ours"} for case, v in verdicts.items()]
    fields = {"format": "torch-mydev conformance", "version": 1, "owner": "us", "results": old}
    (tmp_path / "old.json").write_text(json.dumps(fields))
    report = dataclasses.replace(REPORT, quick=quick)
    new = json.loads(json_report.render_update(report, read_baseline(tmp_path / "old.json")))
    assert [entry for entry in old if entry in new["results"]] == old[: 5 if quick else 4]
    assert (new["owner"], len(new["results"]), sum(new["counts"].values())) == ("us", 10, 10)
    assert new["version"] == 2


def test_each_form_knows_its_own_files_and_no_others():
    forms = (json_report, html, junit)
    for writer in forms:
        contents = writer.render(REPORT, Baseline()).encode()
        assert [form for form in forms if form.is_report(contents)] == [writer]


def test_a_known_case_that_fails_in_another_way_is_new():
    baseline = Baseline({WRONG.case: WRONG})
    assert not baseline.is_new_failure(dataclasses.replace(WRONG, sample=7, message="other"))
    assert baseline.is_new_failure(dataclasses.replace(WRONG, verdict="crash"))
    assert baseline.is_new_failure(dataclasses.replace(WRONG, check="gradients"))


def test_summary_counts_known_failures_in_the_rate():
    fixed = Result(Case.parse("ops/add/int64"), "wrong")
    lines = terminal.render(REPORT, Baseline({WRONG.case: WRONG, fixed.case: fixed})).splitlines()
    assert lines[0] == "crash: modules/nn.LSTM/float32 (values, sample 2)"
    assert lines[-8].split()[-3:] == ["declared", "skipped", "rate"]
    assert lines[-3].split() == ["all", "2", "1", "1", "1", "1", "1", "1", "1", "28.57%"]
    assert lines[-2:] == ["against the baseline: 4 new, 1 known, 1 fixed", "fixed: ops/add/int64"]


def test_one_failure_in_many_is_not_100_percent():
    assert rate([REPORT.results[0]] * 99_999 + [WRONG]) == "99.99%"


def test_junit_is_well_formed_whatever_the_messages_hold():
    root = ElementTree.fromstring(junit.render(REPORT, Baseline({WRONG.case: WRONG})).encode())
    totals = {name: int(root.get(name)) for name in ("tests", "failures", "errors", "skipped")}
    assert totals == {"tests": 9, "failures": 1, "errors": 3, "skipped": 3}
    (declared,) = root.findall(".//skipped[@type='declared']")
    assert declared.get("message") == "declared: toy:0 lacks float64"
    error = root.find("testsuite[@name='ops']/testcase[@name='sort/float32']/error")
    assert "</script><!-- <img src=x" in error.text
    assert error.text.endswith("print(1)\n")
    assert "known failure" in root.find(".//testcase[@name='add/bfloat16']/skipped").get("message")


def test_cases_that_a_baseline_has_never_seen_are_shown_as_such():
    baseline = read_baseline(Path(__file__).with_name("report_v1.json"))
    new = [dataclasses.replace(WRONG, case=Case.parse("ops/add@large/float32"))]
    report = dataclasses.replace(REPORT, results=REPORT.results + new)
    summary = terminal.render(report, baseline)
    assert "ops/add@large/float32 (values, sample 2), which the baseline has never seen" in summary
    assert "it has never seen 2 of the cases; 1 of the new are there" in summary
    root = ElementTree.fromstring(junit.render(report, baseline).encode())
    assert "never seen" in root.find(".//testcase[@name='add@large/float32']/failure").get(
        "message"
    )
