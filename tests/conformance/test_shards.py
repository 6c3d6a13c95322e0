import dataclasses
import json

import pytest

from support.command import main
from support.conformance import conformance, example_report
from torch_mydev.conformance import _shards
from torch_mydev.conformance._baseline import Baseline
from torch_mydev.conformance._reports import json_report

REPORT = example_report()


def write_shards(folder, of, report=REPORT):
    results = {result.case: result for result in report.results}
    results = dict(sorted(results.items()))
    for number in range(1, of + 1):
        cases, shard = _shards.split(list(results), number, of)
        part = dataclasses.replace(report, results=[results[c] for c in cases], shard=shard)
        (folder / f"{number}.json").write_text(json_report.render(part, Baseline()))
    return [folder / f"{number}.json" for number in range(1, of + 1)]


@pytest.mark.parametrize("of", [1, 2, 4, 20])
def test_shards_join_to_the_whole_in_any_order(tmp_path, of):
    merged = _shards.merge(write_shards(tmp_path, of)[::-1])
    in_order = sorted(REPORT.results, key=lambda result: result.case)
    assert merged == dataclasses.replace(REPORT, results=in_order)


def test_the_command_splits_and_merges(tmp_path, capsys):
    options = (
        "--suite",
        "runtime",
        "--device",
        "cpu",
        "--jobs",
        1,
        "--dtype",
        "int8",
        "-k",
        "copies",
    )
    parts = []
    for shard in ("1/2", " 2 / 2"):
        parts.append(conformance(tmp_path, *options, "--shard", shard)[1])
        (tmp_path / "report.json").rename(tmp_path / f"{len(parts)}.json")
    assert all(parts) and not set(parts[0]) & set(parts[1])

    whole, page = tmp_path / "whole.json", tmp_path / "whole.html"
    files = [tmp_path / "2.json", tmp_path / "1.json"]
    assert main("conformance", "--html", page, "merge", *files, "--json", whole) == 0
    results = json.loads(whole.read_text())["results"]
    assert {result["case"]: result for result in results} == parts[0] | parts[1]
    assert "copies.round_trip" in page.read_text()


def test_a_merged_run_is_held_against_a_baseline(tmp_path):
    files, whole = write_shards(tmp_path, 2), tmp_path / "whole.json"
    assert main("conformance", "merge", *files, "--json", whole) == 1
    assert main("conformance", "merge", *files, "--baseline", whole) == 0


def test_a_shard_as_windows_saves_it(tmp_path):
    files = write_shards(tmp_path, 2)
    expected = _shards.merge(files)
    for file in files:
        text = file.read_text().replace('": "wrong"', '": "Wrong "').replace("\n", "\r\n")
        file.write_bytes(text.encode("utf-8-sig"))
    assert _shards.merge(files) == expected


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"toy:0"', '"npu:0"', "they differ in the device"),
        ('"2.13.0"', '"2.14.1"', "they differ in the release of torch"),
        ('"quick": false', '"quick": true', "they differ in --quick"),
        ('"digest": "', '"digest": "0', "they differ in the cases that were chosen"),
        ('"number": 2', '"number": 1', "are both shard 1"),
        ('"number": 2', '"number": 3', "these are missing: 2"),
        ('"shard"', '"other"', "is not the report of a shard"),
        ('"seconds": 3.0', '"minutes": 3.0', "is not as a run wrote it: 'seconds'"),
        ("/float32", "/float64", "was a report edited"),
        ("]\n}", "", "is not JSON"),
    ],
)
def test_what_is_not_one_whole_run_is_refused(tmp_path, capsys, old, new, words):
    files = write_shards(tmp_path, 2)
    files[1].write_text(files[1].read_text().replace(old, new))
    assert main("conformance", "merge", *files, "--json", tmp_path / "whole.json") == 2
    assert words in capsys.readouterr().err
    assert not (tmp_path / "whole.json").exists()


@pytest.mark.parametrize("text", ["0/2", "3/2", "1", "a/b", "1/0"])
def test_a_shard_that_is_none_is_refused(capsys, text):
    assert main("conformance", "--shard", text) == 2
    assert "is not a shard" in capsys.readouterr().err
