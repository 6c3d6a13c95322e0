"""The page of `mydev fit`, in a real browser."""

import json
from pathlib import Path

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By

from support.browser import chromium
from torch_mydev._backend.sizes import size_text
from torch_mydev._tools.fit import report

pytestmark = pytest.mark.slow
REPORT = json.loads(Path(__file__).with_name("report_v1.json").read_text())


@pytest.fixture(scope="module")
def find(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    (folder / "page.html").write_text(report.as_page(REPORT))
    with chromium(folder / "profile") as browser:
        browser.get((folder / "page.html").as_uri())
        yield lambda selector: browser.find_element(By.CSS_SELECTOR, selector)
        assert browser.get_log("browser") == []


def test_it_gives_the_answer_and_the_users_lines_as_text(find):
    assert find("h1").text == report.verdict(REPORT)
    assert size_text(REPORT["peak_reserved"]) in find("#totals").text
    assert (
        "loss = model(x).sum()  # </script><b>".split()
        == find("#lines").text.split("train.py:11")[1].split()[:5]
    )
    assert "loss.item()" in find("#guessed_values").text
    assert "aten::index.Tensor" in find("#guessed_sizes").text


def test_the_chart_is_to_scale(find):
    def height(selector):
        return find("svg").parent.execute_script(
            "return arguments[0].getBBox().height", find(selector)
        )

    scale = height("#reserved") / REPORT["peak_reserved"]
    assert height("[data-role=other]") == pytest.approx(scale * REPORT["peak_allocated"], abs=0.2)
    parameters = REPORT["peak_split"]["parameters"]
    assert height("[data-role=parameters]") == pytest.approx(scale * parameters, abs=0.2)
    assert find("#reserved").rect["y"] < find("#limit").rect["y"]


def test_the_cursor_follows_the_pointer_and_the_keys(find):
    chart, at_the_peak = find("svg"), f"At the peak: {size_text(REPORT['peak_allocated'])}"
    assert find("#moment").text.startswith(at_the_peak)
    ActionChains(chart.parent).move_to_element_with_offset(chart, -480, 0).perform()
    assert find("#split").text.splitlines()[:2] == ["parameters 256.0 MiB", "gradients 0 B"]
    chart.send_keys(Keys.RIGHT)
    assert find("#moment").text.startswith("At the cursor: 512.0 MiB allocated")
    chart.send_keys(Keys.HOME)
    assert find("#moment").text.startswith(at_the_peak)
