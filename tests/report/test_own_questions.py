"""The reports on users' tables and relations, and on comparisons, in a browser."""

import pytest

import worldprobe as wp
from tests.relation_files import CHINESE, FIVE_AXES, saved
from tests.tables import holding, noise, towns
from tests.tiny import tiny_model
from worldprobe.store.folder import read_run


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


def test_named_sites_are_drawn(open_report, tmp_path):
    table = towns(100)
    sites = {"conv10": holding(table[["lat", "lon"]]), "conv9": noise(100, 1)}
    results = wp.probe(table, activations=sites, target="lat,lon", out=tmp_path / "run")
    assert results.settings["layers"] == ["conv9", "conv10"]
    assert open_report(read_run(results.path)).empty_figures() == []


@pytest.mark.parametrize(
    ("relations", "experiments", "unjudged"),
    [
        ("time", "all", {"geometric", "learned"}),
        ("compass", ["compose", "inverse"], {"decodable", "specific", "bound", "relational", "causal"}),
        (
            CHINESE,
            ["decode", "wording", "objects", "edit"],
            {"geometric", "learned", "specific", "bound", "relational"},
        ),
        (FIVE_AXES, ["inverse", "compose", "objects", "scenes"], {"decodable", "specific", "bound", "causal"}),
    ],
    ids=["time", "compass", "chinese", "five axes"],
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
