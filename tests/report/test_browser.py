import re
from dataclasses import replace

import pandas as pd
import pytest
from playwright.sync_api import expect

from tests.report.changes import bare, only

HOSTILE = "</script><script>window.broken=1</script><b>bold</b> &amp; <!--<img src=x>"


@pytest.mark.thorough
def test_every_figure_is_drawn_and_follows_the_layer(run, open_report):
    report, layers = open_report(run), run.record["settings"]["layers"]
    assert report.page.locator("#erase .js-plotly-plot").count() == 0, "figures far down the page should wait"
    for layer in (layers[-1], layers[0]):
        report.choose_layer(layer)
        assert report.empty_figures() == []
        shown = report.page.eval_on_selector_all(
            ".view[data-layer]:not([hidden])", "all => all.map(v => v.dataset.layer)"
        )
        assert set(shown) == {str(layer)}
    expect(report.page.locator(".bar .pills")).to_be_in_viewport()


def test_layer_and_choice_drive_the_figure_and_its_table(run, open_report):
    report = open_report(only(run, "inverse"))
    rows = run.measurements.query(
        "experiment == 'inverse' and condition == 'model' and space == 'raw' and metric == 'cosine'"
    )
    for layer, choice, source in [(1, "Least squares", "least_squares"), (2, "Class means, test objects", "means")]:
        report.choose_layer(layer)
        report.choose("opposites", choice)
        wanted = rows[(rows["site"] == layer) & (rows["source"] == source)]["value"].tolist()
        plot = report.shown("opposites", ".js-plotly-plot")
        assert plot.evaluate("plot => [plot.data[0].name, plot.data[0].x]") == ["Model", pytest.approx(wanted)]
        cell = report.shown("opposites", "td").first.evaluate("cell => cell.firstChild.textContent")
        assert float(cell.replace("\N{MINUS SIGN}", "-")) == pytest.approx(wanted[0], abs=5.1e-4)


@pytest.mark.thorough
def test_the_view_turns_and_figures_are_saved(run, open_report):
    report = open_report(only(run, "decode", "inverse", "objects"))
    view, mouse = report.shown("space", ".turnable"), report.page.mouse

    def tips():
        return view.locator(".arrow").evaluate_all("all => all.map(a => a.getAttribute('x2')).sort()")

    view.hover()
    start, box = tips(), view.bounding_box()
    assert len(start) == 12, "the model and a control"
    mouse.down()
    mouse.move(box["x"] + box["width"] / 2 + 80, box["y"] + box["height"] / 2)
    mouse.up()
    dragged = tips()
    view.press("ArrowLeft")
    assert start != dragged != tips()
    view.press("Home")
    assert tips() == start

    report.choose_layer(3)
    report.choose("space", "Beside: Antonyms")
    expect(view).to_contain_text("older than")
    name, svg = report.save("space")
    assert name == "space-beside-antonyms-layer-3.svg"
    assert len(svg.findall(".//*[@class='arrow']")) == 12
    assert svg.findall(".//*[@class='dot']")
    for panel in ("probes", "decode-heatmap"):
        _, svg = report.save(panel)
        assert svg.tag == "{http://www.w3.org/2000/svg}svg"
        assert "Untrained" in "".join(svg.itertext())


def test_hostile_text_stays_text(run, open_report):
    run = only(run, "inverse", "objects", "wording", "steer", "scenes")
    run.record["model"]["name"] = HOSTILE
    run.record["verdicts"]["geometric"]["sentence"] = run.record["verdicts"]["causal"]["command"] = HOSTILE
    run.record["phrases"]["over"]["above"] = run.record["phrases"]["antonyms"]["above"] = "<b>up</b>"
    scenes = run.exhibits["scenes"]
    changed = {
        "answers": run.exhibits["answers"].assign(steered=HOSTILE),
        "scenes": scenes.assign(objects=pd.Series({at: [HOSTILE, *o[1:]] for at, o in scenes["objects"].items()})),
    }
    report = open_report(replace(run, exhibits=run.exhibits | changed))
    report.choose("space", "Beside: Antonyms")
    expect(report.shown("space", ".turnable")).to_contain_text("<b>up</b>")
    expect(report.shown("carry", ".figure")).to_contain_text("<b>up</b>")
    expect(report.shown("scenes-drawn", ".textpoint").first).to_have_text(HOSTILE)
    expect(report.shown("steer-paper", ".words td").last).to_have_text(HOSTILE)
    expect(report.page.locator("#claim-causal code")).to_have_text(HOSTILE)
    assert report.page.title().startswith(HOSTILE)
    assert report.page.evaluate("window.broken") is None
    assert report.page.locator("img, b:text-is('bold')").count() == 0
    for panel in ("carry", "space"):
        assert "<b>bold</b>" in "".join(report.save(panel)[1].itertext())


@pytest.mark.thorough
def test_a_bare_run_fits_a_phone(run, open_report):
    report = open_report(bare(run), width=360)
    assert report.empty_figures() == []
    assert report.page.evaluate("document.documentElement.scrollWidth") == 360
    assert not re.search(r"\b(Untrained|None|nan|NaN|undefined)\b", report.page.inner_text("main"))
