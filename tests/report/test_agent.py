from dataclasses import replace

import pytest

from worldprobe.report.page import contents_of, render_page
from worldprobe.report.summary import summary_text
from worldprobe.store.folder import read_run


@pytest.fixture(scope="module")
def run(agent_run):
    return read_run(agent_run)


@pytest.mark.thorough
def test_every_figure_is_drawn_and_follows_the_checkpoint(run, open_report):
    report = open_report(run)
    assert report.empty_figures() == []
    assert report.page.locator("#training .panel").count() == 13
    rows = run.measurements.query(
        "experiment == 'decode' and variant == 'history' and condition == 'model' and probe == 'ridge'"
        " and item == 'position' and metric == 'r2'"
    )
    for step in (0, 300):
        report.choose_layer(step)
        drawn = report.shown("scores-1", ".js-plotly-plot").evaluate("plot => plot.data[0].x")
        assert drawn == pytest.approx(rows[rows["checkpoint"] == step]["value"].tolist())
    report.choose("scores-1", "In training")
    curve = report.shown("scores-1", ".js-plotly-plot").evaluate(
        "plot => plot.data.find(one => one.name == 'deter' && one.hovertext)"
    )
    assert (curve["x"], curve["y"]) == ([0, 300], pytest.approx(rows[rows["site"] == "deter"]["value"].tolist()))
    name, svg = report.save("dreams")
    assert name.endswith("training-step-300.svg")
    assert any(element.tag.endswith("image") for element in svg.iter())


def test_the_published_figures_keep_their_digits(run):
    page = render_page(run)
    assert all(f">{number}<" in page for number in ("\N{MINUS SIGN}0.000056", "0.220", "75.60"))


def test_paths_are_drawn_whole_and_in_order_of_time(run):
    (panel,) = (one for section in contents_of(run).sections for one in section.panels if one.name == "paths")
    for plot in (plot for view in panel.views for plot in view.figure["plots"]):
        for path in plot["traces"][1:3]:
            for axis in "xy":
                low, high = sorted(plot[f"{axis}axis"]["range"])
                assert low < min(path[axis]) <= max(path[axis]) < high
            assert path["marker"]["size"] == sorted(path["marker"]["size"]) != path["marker"]["size"][::-1]


@pytest.mark.parametrize(
    ("supported", "words"),
    [
        ((), "Time: No sign of it."),
        (("decodable", "linear"), "Time: Readable, but an untrained network does about as well."),
        (("decodable", "beyond_inputs"), "It holds more than its inputs alone show."),
        (("decodable", "learned"), "Time: Learned, but its inputs alone show about as much."),
        (("decodable", "learned", "beyond_inputs"), "Time: Yes. A probe"),
        (("decodable", "learned", "causal"), "Time: By one test, but not by all."),
        (("decodable", "learned", "causal", "steerable"), "Time: Yes. Steering"),
    ],
)
def test_the_summary_follows_the_verdicts(run, supported, words):
    verdicts = {
        claim: found | {"verdict": "supported" if claim.removeprefix("time_") in supported else "not supported"}
        for claim, found in run.record["verdicts"].items()
    }
    text = " ".join(summary_text(replace(run, record=run.record | {"verdicts": verdicts})).split())
    assert words in text
    assert "Position: No sign of it." in text
    assert "That is little" in text
