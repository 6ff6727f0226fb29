"""The report on a table of places: its search, its maps, and its tables on a phone and on paper."""

from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect

import worldprobe as wp
from tests.report.browsing import Report
from tests.tables import holding, noise, towns
from worldprobe.report.answers import RunFacts
from worldprobe.report.view import RunView
from worldprobe.store.folder import read_run
from worldprobe.tables.figures.maps import place_map

NAMES = ["Paris", "Paris 13 Gobelins", "Paris 16 Passy", "Łódź", "Xi\N{RIGHT SINGLE QUOTATION MARK}an"]
ROWS, LAYERS = 400, 30
# The cells of a table that lie partly, and not wholly, in the room beside the rows' names.
_CUT_CELLS = """(scroll) => {
  const [left, right] = [scroll.querySelector("thead th"), scroll].map((one) => one.getBoundingClientRect().right);
  const boxes = [...scroll.querySelectorAll("thead th + th")].map((cell) => cell.getBoundingClientRect());
  return boxes.filter((box) => [left, right].some((edge) => box.left < edge - 2 && box.right > edge + 2)).length;
}"""
# What is too wide for its box, and the numbers that are broken across lines.
_SPOILT = """() => {
  const boxes = [...document.querySelectorAll("html, .scroll, .claim > div")];
  const wide = boxes.filter((one) => one.scrollWidth > one.clientWidth + 1);
  const broken = [...document.querySelectorAll(".numbers td")].filter((cell) => {
    if (!cell.firstChild) return false;
    const range = new Range();
    range.selectNode(cell.firstChild);
    return range.getClientRects().length > 1;
  });
  return [...wide, ...broken].map((one) => one.textContent.slice(0, 60));
}"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The activations of the first row, which is for training, are corrupt. So are those of a validation row."""
    table = towns(ROWS).assign(name=[*NAMES, *(f"Town {number}" for number in range(ROWS - len(NAMES)))])
    table["split"] = np.resize(["train", "train", "train", "validation", "test"], ROWS)
    sites = {f"block{number}": noise(ROWS, number, 4) for number in range(LAYERS)}
    sites["map"] = holding(table[["lat", "lon"]], strength=5)
    sites["map"][[0, 8]] = 1e4 * noise(2, 99)
    options = {
        "text": "name",
        "target": ["lat", "lon"],
        "split": "split",
        "untrained": sites | {"map": noise(ROWS, 77)},
    }
    return wp.probe(table, activations=sites, out=tmp_path_factory.mktemp("runs") / "places", **options)


@pytest.fixture(scope="module")
def report(results, browser):
    report = Report(browser.new_page(viewport={"width": 390, "height": 800}, offline=True), results.report)
    yield report
    report.page.close()
    assert report.faults == []


def test_a_map_of_the_world_is_cut_at_180_degrees_however_the_probe_cut_it():
    true = [(21, 202.1), (49, 2.3), (49, -123.1), (35, 139.7)]
    (plot,) = place_map(true, [(20, 170), *true[1:]], list("abcd"), 1)[0]["plots"]
    _, errors, _, places = plot["traces"]
    assert places["x"] == [-157.9, 2.3, -123.1, 139.7]
    assert errors["x"] == [-157.9, -180, None, 180, 170, None]


def test_a_region_across_180_degrees_stays_whole_and_its_ticks_name_the_hemisphere():
    true = [(-18, 174), (-14, 188)]
    (plot,) = place_map(true, true, ["Fiji", "Samoa"], 0)[0]["plots"]
    assert plot["traces"][-1]["x"] == [174, 188]
    assert plot["xaxis"]["ticktext"] == ["175°E", "180°", "175°W"]


def test_a_site_is_called_the_best_only_if_it_is_so_on_the_test_rows(table_run):
    run = read_run(table_run)
    for value, is_best in ((-9, True), (0.999, False)):
        view = RunView(run)
        (scan, *_), facts = view.scans(), RunFacts(view)
        for row in scan.rows.where(condition="model"):
            row["value"] = 0.5 if row["site"] == facts.own_score(scan)["site"] else value
        card = facts.cards[f"{scan.item}_decodable"]
        answer = facts.where(scan, "it", replace(card, record=card.record | {"verdict": "supported"}))
        assert answer.headline.startswith("Best at layer" if is_best else "At layer")
        assert ("Validation rows chose it" in answer.reasons) != is_best


@pytest.mark.thorough
def test_a_search_finds_the_one_row_with_its_true_split(results, report):
    box, rows = report.shown("predicted", "[type=search]"), report.shown("predicted", ".search tbody tr")
    for typed, name, split in (
        ("Lodz", NAMES[3], "validation"),
        ("Xi'an", NAMES[4], "test"),
        ("paris 16", NAMES[2], "training, so the probe has seen it"),
        ("Paris", NAMES[0], "training, but left out as an outlier"),
    ):
        box.fill(typed)
        expect(rows.locator("th")).to_have_text([name])
        expect(rows.locator("td").first).to_have_text(split)
        assert [one["text"][0] for one in report.plot("predicted")["data"] if one.get("meta") == "found"] == [name]
    expect(report.shown("predicted", "output")).to_have_text("2 other names contain it.")
    report.page.get_by_label("Show those too").check()
    expect(rows).to_have_count(3)
    assert "rows with outlying activations (row 1; row 9) were left out" in results.methods


@pytest.mark.thorough
def test_the_saved_map_of_misses_has_axes_and_names_and_no_advice(results, report):
    text = " ".join(report.save("misses")[1].itertext())
    (names,) = read_run(results.path).exhibits["misses"]["names"]
    assert all(words in text for words in ("Latitude", "Longitude", "°N", "°W", "Predicted"))
    assert all(f"{number}. {name}" in text for number, name in enumerate(names, start=1))
    assert "Look here" not in text


@pytest.mark.thorough
def test_the_saved_map_of_a_vector_has_axes_and_a_key(examined_run, open_report):
    text = " ".join(open_report(examined_run / "report.html").save("where-1")[1].itertext())
    assert all(words in text for words in ("First principal axis of shares", "True (", "own units"))
    assert "decides a verdict" not in text


@pytest.mark.thorough
def test_a_wide_table_keeps_its_names_and_whole_numbers_on_a_phone(report):
    report.shown("scores-1", "summary").click()
    scroll = report.shown("scores-1", ".scroll")
    for distance in (70, 5_000):
        scroll.evaluate("(scroll, left) => scroll.scrollTo({ left, behavior: 'instant' })", distance)
        assert scroll.evaluate("scroll => scroll.scrollLeft") > 0
        assert scroll.locator("th[scope=row]").first.bounding_box()["x"] == scroll.bounding_box()["x"]
        assert scroll.evaluate(_CUT_CELLS) == 0
    assert report.spoilt_texts("#scores-1") == []


@pytest.mark.thorough
def test_print_shrinks_and_breaks_nothing_in_a_wide_font(results, open_report):
    report = open_report(results.report)
    page = report.page
    page.add_style_tag(content="body { font-family: monospace; letter-spacing: 0.04em; }")
    report.start_printing()
    assert page.evaluate(_SPOILT) == []
    parts = page.locator("#scores-1 .view").first.locator(".sheet.js-plotly-plot")
    heights = parts.evaluate_all("all => all.map((part) => part.getBoundingClientRect().height)")
    assert len(heights) > 1
    assert max(heights) <= 780
    assert {f"block{number}" for number in range(LAYERS)} <= set(parts.locator("[class$=tick]").all_text_contents())
    assert (
        min(parts.locator(".ytick text").evaluate_all("all => all.map((one) => one.getBoundingClientRect().height)"))
        >= 12
    )
