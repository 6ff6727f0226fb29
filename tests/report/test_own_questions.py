"""The reports on users' tables and relations, and on comparisons, in a browser."""

import pytest
from playwright.sync_api import expect

import worldprobe as wp
from tests.marks import thorough
from tests.relation_files import CHINESE, FIVE_AXES, saved
from tests.tables import holding, noise, towns
from tests.tiny import tiny_model
from worldprobe.store.folder import read_run


@pytest.mark.thorough
def test_a_tables_figures_are_drawn_and_its_text_stays_text(open_report, table_run):
    report = open_report(read_run(table_run))
    assert report.empty_figures() == []
    for number, target in enumerate(("founded", "size", "=zone"), start=2):
        report.choose(f"scores-{number}", "At the chosen site")
        report.choose("predicted", target)
        assert report.empty_figures() == []
    assert "<b>wet</b>" in report.shown("predicted", ".figure").text_content()
    report.choose("misses", "=zone")
    assert "<b>wet</b>" in report.shown("misses", "table").text_content()
    assert report.page.evaluate("window.hacked") is None


@pytest.mark.thorough
def test_a_row_is_found_and_marked_on_a_map_with_coastlines(open_report, tmp_path):
    table = towns(100).assign(name=["Zürich", "القاهرة", "Llanfair" * 30, *(f"Town {n}" for n in range(97))])
    long_name = "מיקום_" + "x" * 80
    sites = {"conv" * 20: holding(table[["lat", "lon"]]), "conv9": noise(100, 1)}
    table[long_name] = table["lat"]
    results = wp.probe(table, activations=sites, text="name", target=["lat", "lon", long_name], out=tmp_path / "run")
    report = open_report(results.report, width=390)
    assert report.empty_figures() == []
    assert report.page.evaluate("document.documentElement.scrollWidth") == 390
    for wanted, row in (("zurich", 0), ("القاهرة", 1)):
        report.shown("predicted", "[type=search]").fill(wanted)
        expect(report.shown("predicted", ".search tbody th").first).to_have_text(table["name"][row])
        traces = {
            one.get("meta"): one for one in report.shown("predicted", ".js-plotly-plot").evaluate("plot => plot.data")
        }
        assert traces["found"]["y"] == pytest.approx(
            [table["lat"][row], results.predictions["predicted_lat"][row]], abs=1e-3
        )
    assert len(traces["coastlines"]["x"]) > 100
    assert len(traces["errors"]["x"]) == 3 * sum(results.predictions["split"] == "test")
    report.shown("predicted", "[type=search]").fill("Atlantis")
    expect(report.shown("predicted", "output")).to_have_text("No row has that name.")
    assert "classes" not in report.page.inner_text("#predictions")


@pytest.mark.thorough
def test_a_comparison_marks_what_differs_and_leads_to_each_run(open_report, tmp_path):
    table = towns(400)
    states = {"one": holding(table[["lat"]]), "two #2": holding(table[["lat"]]) + 1, "noise": noise(400, 1)}
    runs = {
        name: wp.probe(table, activations=one, target="lat", out=tmp_path / name).path for name, one in states.items()
    }
    report = open_report(wp.compare(runs, out=tmp_path / "compared").report)
    page, layout = report.page, report.plot("effects")["layout"]
    assert [text.replace("<br>", " ") for text in layout["yaxis"]["ticktext"]] == [
        f"{name}: {wp.load_run(runs[name]).verdicts['lat_decodable']['verdict']}" for name in sorted(runs)
    ]
    assert [shape["x0"] for shape in layout["shapes"] if shape["type"] == "line"] == [0.05, 0.05]
    assert report.download("comparison.csv") == (tmp_path / "compared" / "comparison.csv").read_bytes()
    assert set(page.locator("tr:has(.differs) th").all_inner_texts()) == {"noise"}
    page.get_by_role("link", name="two #2").click()
    expect(page.locator("#claim-lat_decodable .badge")).to_have_text("Supported")
    assert "Always" not in repr(wp.compare(runs["one"], out=tmp_path / "alone"))


def test_named_sites_are_in_their_natural_order(tmp_path):
    table = towns(100)
    sites = {"conv10": holding(table[["lat", "lon"]]), "conv9": noise(100, 1)}
    results = wp.probe(table, activations=sites, target="lat,lon", out=tmp_path / "run")
    assert results.settings["layers"] == ["conv9", "conv10"]


@pytest.mark.parametrize(
    ("relations", "experiments", "unjudged"),
    [
        thorough("time", "all", {"geometric", "learned", "beyond_inputs"}),
        ("time", ["decode"], {"geometric", "learned", "beyond_inputs", "specific", "bound", "relational", "causal"}),
        thorough("compass", ["compose", "inverse"], {"decodable", "specific", "bound", "relational", "causal"}),
        thorough(
            CHINESE,
            ["decode", "wording", "objects", "edit"],
            {"geometric", "learned", "beyond_inputs", "specific", "bound", "relational"},
        ),
        thorough(
            FIVE_AXES,
            ["inverse", "compose", "objects", "scenes"],
            {"decodable", "specific", "bound", "causal"},
        ),
    ],
    ids=["all of time", "time", "compass", "chinese", "five axes"],
)
def test_other_worlds_are_studied_and_reported_in_their_own_words(
    open_report, tmp_path, relations, experiments, unjudged
):
    source, lm = (
        saved(tmp_path, relations) if "\n" in relations else relations,
        tiny_model(max_position_embeddings=1024),
    )
    results = wp.spatial(lm, relations=source, preset="smoke", layers=2, experiments=experiments, out=tmp_path / "run")
    assert {name for name, one in results.verdicts.items() if one["verdict"] == "not run"} == unjudged
    report = open_report(read_run(results.path))
    assert report.empty_figures() == []
    text = report.page.locator("main").text_content()
    assert "Llama-3.2" not in text
    assert "cup is above" not in text
    assert report.page.evaluate("window.hacked") is None
