"""The page in a real browser. Loading it is slow, so the tests share one with two runs."""

import shutil
from pathlib import Path

import pytest

from autoguard.record.reader import read_log, read_records
from autoguard.record.segments import Segments
from autoguard.report import write_report
from tests.record.runs import at

FIXTURE = Path(__file__).parents[1] / "fixtures" / "log-v1.jsonl"
HOSTILE = '</script><img src=x onerror="alert(1)"><a href="x">{{7}}</a>'


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    diagnosis = {"cause": "bad_input", "module": HOSTILE, "advice": "Check the loader."}
    evidence = {"modules": {HOSTILE: 9.0}, "diagnosis": diagnosis}
    stopped = [
        at(step, action, message=HOSTILE, evidence=evidence, run_id=HOSTILE)
        for step, action in [(3, HOSTILE), (7, "stop")]
    ]
    path = tmp_path_factory.mktemp("report") / "report.html"
    write_report(path, HOSTILE, Segments.of([*read_records(FIXTURE), *stopped]), note=HOSTILE)
    return path


@pytest.fixture(scope="module")
def visit(report):
    api = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    names = ["chromium", "chromium-browser", "google-chrome"]
    executable = next(filter(None, map(shutil.which, names)), None)
    if executable is None:
        pytest.skip("no chromium on PATH")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable)
        page = browser.new_page(offline=True, viewport={"width": 1200, "height": 1000})
        page.set_default_timeout(120_000)
        events = []
        page.on("request", lambda request: events.append(request.url))
        page.on("pageerror", lambda error: events.append(str(error)))
        page.on("console", lambda message: message.type == "error" and events.append(message.text))
        page.goto(report.as_uri())
        page.locator(".run").last.locator(".point").first.wait_for(state="attached")
        yield page, events
        browser.close()


@pytest.fixture
def page(visit):
    return visit[0]


def centre(locator):
    locator.evaluate("node => node.scrollIntoView({block: 'center'})")
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def step_range(chart):
    return chart.evaluate("chart => chart.layout.xaxis.range")


def test_it_loads_nothing_but_itself_and_has_no_errors(visit, report):
    assert visit[1] == [report.as_uri()]


def test_each_run_has_a_verdict_and_the_latest_is_on_top(page):
    assert page.locator(".headline").all_inner_texts() == [
        "The guard stopped the run at step 7",
        "The run finished after 2 incidents",
    ]
    assert "Check the loader." in page.locator(".diagnosis").inner_text()
    assert page.locator(".modules code").all_inner_texts() == [HOSTILE, "blocks.1.attn", "embed"]


def test_every_decision_is_marked_and_the_discarded_stretch_is_shaded(page):
    chart = page.locator(".chart").last
    assert chart.locator(".subplot.xy .point").count() == len(read_log(FIXTURE))
    shapes = chart.evaluate("chart => chart.layout.shapes")
    assert [(s["x0"], s["x1"]) for s in shapes if s["type"] == "rect"] == [(300, 360)]


def test_dragging_one_panel_zooms_the_axis_that_all_share(page):
    chart = page.locator(".chart").last
    assert chart.evaluate("chart => Object.keys(chart._fullLayout._plots)") == [
        "xy",
        *(f"xy{row}" for row in range(2, 6)),
    ]
    low, high = step_range(chart)
    x, y = centre(chart.locator(".draglayer .xy2 .nsewdrag"))
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + 200, y, steps=2)
    page.mouse.up()
    page.wait_for_function(
        "low => [...document.querySelectorAll('.chart')].pop().layout.xaxis.range[0] > low", arg=low
    )
    assert step_range(chart)[1] < high


def test_an_incident_can_be_shown_in_the_chart(page):
    page.get_by_role("button", name="Show in the chart").last.click()
    assert step_range(page.locator(".chart").last) == [250, 413]


def test_hostile_names_stay_text_in_the_page_and_in_hover_labels(page):
    chart = page.locator(".chart").first
    page.mouse.move(*centre(chart.locator(".point").last))
    assert f"step 3: {HOSTILE}" in chart.locator(".hovertext").text_content()
    assert HOSTILE in chart.locator(".ytick").all_text_contents()
    assert page.locator(".note").inner_text() == HOSTILE
    assert page.locator("img, main svg a").count() == 0


def test_a_report_of_nothing_says_so(tmp_path):
    write_report(tmp_path / "page.html", "t", Segments())
    assert "Nothing recorded yet" in (tmp_path / "page.html").read_text(encoding="utf-8")
