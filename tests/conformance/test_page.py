"""The HTML report, in a real browser."""

import dataclasses
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select

from support.browser import chromium
from support.conformance import example_report
from torch_mydev.conformance._baseline import Baseline, read_baseline
from torch_mydev.conformance._reports import html
from torch_mydev.conformance._results import Case, Result

pytestmark = pytest.mark.slow
REPORT = example_report()


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as started:
        yield started


@pytest.fixture
def show(browser, tmp_path):
    def open_page(report, baseline):
        (tmp_path / "report.html").write_text(html.render(report, baseline))
        browser.get((tmp_path / "report.html").as_uri())
        return browser

    yield open_page
    # An error in the script would be here, and so would a request that the page's policy refused.
    assert browser.get_log("browser") == []


@pytest.fixture
def page(show):
    known = REPORT.results[3]
    return show(REPORT, Baseline({known.case: known}))


@pytest.fixture
def newer_page(show):
    """With the kinds of case that a report of version 1 lacks, and such a report as baseline."""
    verdicts = {
        "ops/add@large/float32": "wrong",
        "ops/add@extreme/int64": "pass",
        "overloads/add.out/any": "pass",
        "overloads/_cudagraph_only/any": "skipped",
        "models/gpt@autocast/bfloat16": "pass",
    }
    added = [Result(Case.parse(case), v, message="<i>why</i>") for case, v in verdicts.items()]
    report = dataclasses.replace(REPORT, results=REPORT.results[:8] + added)
    return show(report, read_baseline(Path(__file__).with_name("report_v1.json")))


def find(page, selector):
    return page.find_element(By.CSS_SELECTOR, selector)


def grid(page):
    return [
        [cell.text for cell in row.find_elements(By.CSS_SELECTOR, "th, td")]
        for row in page.find_elements(By.CSS_SELECTOR, "tr")
    ]


def names(page):
    return [row[0] for row in grid(page)[1:]]


def test_grid_has_a_row_an_entry_and_a_column_a_dtype(page):
    assert "2 of 7 cases pass (28.57%)" in find(page, "#summary").text
    assert grid(page) == [
        ["9 shown", "int64", "bfloat16", "float32", "float64", "any"],
        ["ops/add", "✓", "✗", "✓", "", ""],
        ["ops/mm", "", "", "U", "D", ""],
        ["ops/sort", "", "", "E", "", ""],
        ["modules/nn.LSTM", "", "", "C", "", ""],
        ["optim/Adam", "", "", "T", "", ""],
        ["runtime/devices.two_devices", "", "", "", "", "\N{EN DASH}"],
    ]


def test_search_finds_names_and_messages(page):
    search = find(page, "#search")
    search.send_keys(" lstm", Keys.ENTER)
    assert names(page) == ["modules/nn.LSTM"]
    search.send_keys(Keys.BACKSPACE * 5, "Elements ADD")
    assert grid(page) == [["1 shown", "bfloat16"], ["ops/add", "✗"]]
    search.send_keys("(")
    assert (names(page), find(page, "#empty").is_displayed()) == ([], True)


def test_filters_combine(page):
    Select(find(page, "#suite")).select_by_visible_text("ops")
    assert names(page) == ["ops/add", "ops/mm", "ops/sort"]
    Select(find(page, "#dtype")).select_by_visible_text("float32")
    find(page, "#show-pass").click()
    assert names(page) == ["ops/mm", "ops/sort"]
    find(page, "#new").click()
    assert names(page) == ["ops/sort"]


def test_a_declared_case_is_no_failure(page):
    find(page, "#new").click()
    assert page.find_elements(By.CSS_SELECTOR, "td .declared") == []


def test_pointing_at_the_longest_row_moves_no_cell(page):
    cell = find(page, "td .skipped")
    before = cell.rect
    webdriver.ActionChains(page).move_to_element(cell).perform()
    assert cell.rect == before


def test_a_cell_shows_its_details_and_markup_stays_text(page):
    find(page, "td .error").click()
    details = find(page, "#details")
    texts = [block.get_property("innerHTML") for block in details.find_elements(By.TAG_NAME, "h2")]
    assert texts == ["ops/sort/float32"]
    starts = page.execute_script(
        "return [...document.querySelectorAll('aside pre')].map((x) => x.textContent.slice(0, 24))"
    )
    assert starts == ["(x)", "</script><!-- <img src=x", "print(1)\n"]
    assert page.find_elements(By.TAG_NAME, "img") == []
    assert page.title == "Conformance of toy:0 on torch 2.13.0"
    find(page, "#details button").click()
    assert not details.is_displayed()


def test_a_kind_of_case_can_be_chosen(newer_page):
    Select(find(newer_page, "#kind")).select_by_visible_text("@large")
    assert grid(newer_page) == [["1 shown", "float32"], ["ops/add@large", "✗"]]


def test_cases_that_the_baseline_has_never_seen_are_marked(newer_page):
    find(newer_page, "#unseen").click()
    assert grid(newer_page)[0][0] == "5 shown"
    find(newer_page, "td .wrong").click()
    assert "wrong (never seen by the baseline)" in find(newer_page, "#details").text


def test_the_overloads_that_were_not_reached_are_listed(newer_page):
    summary = find(newer_page, "#reach summary")
    assert summary.text.startswith("1 of 2 ATen overloads were reached (50.0%)")
    summary.click()
    assert find(newer_page, "#reach pre").text == "aten::_cudagraph_only: <i>why</i>"


def test_filters_that_have_nothing_to_show_are_hidden(page):
    assert [find(page, name).is_displayed() for name in ("#reach", "#unseen")] == [False, False]
