from dataclasses import replace

import pytest

from worldprobe.report.cards import read_cards
from worldprobe.report.onward import onward_links
from worldprobe.report.page import contents_of, render_page
from worldprobe.report.summary import summary_text
from worldprobe.report.view import RunView
from worldprobe.store.folder import read_run

BEYOND = ("beyond_inputs", "beyond_screen")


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
    ("supported", "lead", "words"),
    [
        ((), 0, "Time: No sign of it."),
        (("decodable", "linear"), 0, "Time: Readable, but an untrained network does about as well."),
        (("decodable", "linear"), -0.19, "Time: Readable, but an untrained network does better."),
        (("decodable", *BEYOND), 0, "It holds more than its inputs alone show."),
        (("decodable", "learned"), 0, "Time: Learned, but its inputs alone show about as much."),
        (("decodable", "learned"), -0.19, "Time: Learned, but its inputs alone show more."),
        (("decodable", "learned", "beyond_inputs"), 0, "Time: Learned, but the screen alone shows about as much."),
        (("decodable", "learned", *BEYOND), 0, "Time: Yes. A probe"),
        (("decodable", "learned", "causal"), 0, "Time: By one test, but not by all."),
        (("decodable", "learned", "causal", "steerable"), 0, "Time: Yes. Steering"),
    ],
)
def test_the_summary_follows_the_verdicts(run, supported, lead, words):
    verdicts = {
        claim: found
        | {
            "verdict": "supported" if claim.removeprefix("time_") in supported else "not supported",
            "comparisons": [one | {"effect": lead} for one in found.get("comparisons", ())],
        }
        for claim, found in run.record["verdicts"].items()
    }
    text = " ".join(summary_text(replace(run, record=run.record | {"verdicts": verdicts})).split())
    assert words in text
    assert "Position: No sign of it." in text
    assert "That is little" in text


def test_the_evidence_of_an_erasure_leads_on_to_erasures_and_that_of_a_swap_to_swaps(run):
    sections, cards = contents_of(run).sections, read_cards(run.record["verdicts"])
    titles = {panel.name: panel.title for section in sections for panel in section.panels}
    links = onward_links(RunView(run), sections, cards)
    assert "eras" in titles[links["evidence-position_causal"].anchor].lower()
    assert titles[links["evidence-position_steerable"].anchor] == "Swapping position"
    assert "Darkening" in titles[links["evidence-time_causal"].anchor]
    assert links["evidence-time_decodable"] == ("scores-2", 300, "At every site")
