import math
import re
from dataclasses import replace

import pandas as pd
import pytest

from tests.report.changes import only
from worldprobe.papers.spatial.figures import published
from worldprobe.papers.spatial.figures.contents import spatial_contents
from worldprobe.papers.spatial.figures.scenes import PLACES
from worldprobe.papers.spatial.figures.view import CONDITIONS, OWN_ANSWERS
from worldprobe.papers.spatial.study import EXPERIMENTS
from worldprobe.report.page import contents_of, render_page
from worldprobe.report.rows import Rows


def _cells(run):
    for section in contents_of(run).sections[1:-1]:  # The claims' evidence is first, and the plain table last.
        for panel in section.panels:
            for view in panel.views:
                for table in view.tables:
                    for heading, lines in table.groups.items():
                        for line in lines:
                            for column, cell in zip(table.columns, line.cells, strict=True):
                                yield panel, view, heading, line.label, column, cell


@pytest.fixture(scope="module")
def cells(run):
    return list(_cells(run))


def test_numbers_shown_equal_the_measurements(run):
    rows = pd.read_csv(run.path / "measurements.csv", low_memory=False).to_dict("records")
    page = render_page(run).replace("\N{MINUS SIGN}", "-")
    shown = re.findall(r'<td data-row="(\d+)"[^>]*>([-\d.]+)([%°]?)(?:<small>(\S+) to (\S+)</small>)?</td>', page)
    assert len(shown) == page.count("<td data-row") > 5000
    for number, value, unit, low, high in shown:
        row = rows[int(number)]
        factor = 100 if unit == "%" or "lost" in row["metric"] else 1
        assert bool(low) == (not math.isnan(row["low"] + row["high"]))
        for text, name in [(value, "value"), (low, "low"), (high, "high")][: 3 if low else 1]:
            assert abs(float(text) - factor * row[name]) <= 0.501 * 10 ** -len(text.partition(".")[2])


def test_numbers_stand_under_their_own_condition_and_layer(run, cells):
    rows = run.measurements.to_dict("records")
    for _, view, _, _, column, cell in cells:
        if cell.row is not None:
            row = rows[cell.row]
            if row["variant"] == "places" and row["condition"] == "model":  # Its columns are the places.
                assert column == PLACES[row["tokens"]]
                continue
            assert column == (OWN_ANSWERS if row["probe"] == "answers" else CONDITIONS[row["condition"]])
            assert column == OWN_ANSWERS or view.layer in (None, row["site"])


def test_every_kind_of_measurement_is_shown(run, cells):
    kinds = ["experiment", "variant", "condition", "metric"]
    shown = run.measurements.iloc[[cell.row for *_, cell in cells if cell.row is not None]]
    measured = run.measurements.dropna(subset="value").query("experiment != 'claims'")  # Those are on the cards.
    missing = set(measured[kinds].itertuples(index=False)) - set(shown[kinds].itertuples(index=False))
    # Unsteered accuracy is given in a sentence.
    assert {(kind.condition, kind.metric) for kind in missing} == {("unsteered", "accuracy")}


@pytest.mark.parametrize(
    ("place", "column", "text"),
    [
        (("probes", 3, "One sentence", "Non-linear (MLP)"), "Llama-3.2-3B-Instruct, layer 24", "97.0%"),
        (("opposites", 3, "Full space", "above / below"), "Llama-3.2-3B-Instruct, layer 24", "0.4465"),
        (("opposites", 1, "3-D PCA", "front / behind"), "Llama-3.2-3B-Instruct, layer 8", "0.8773"),
        (("right-angles", 3, "2-D PCA", "below / right"), "Qwen3-1.7B, layer 20", "0.1827"),
        (("sums", 3, "After PCA", "Mean"), "Llama-3.2-3B-Instruct, layer 24", "0.9931"),
        (("sums", 2, "After PCA", "left + front"), "Llama-3.2-3B-Instruct, layer 16", "0.946"),
        (("steer-paper", None, "Answers that name the target", "behind"), "Llama-3.2-3B-Instruct", "5.0%"),
    ],
)
def test_published_numbers_carry_their_model_and_layer(cells, place, column, text):
    assert (place, f"Paper: {column}", text) in {
        ((panel.name, view.layer, heading, label), series.name, cell.text)
        for panel, view, heading, label, series, cell in cells
        if cell.row is None and not isinstance(series, str)
    }


def test_published_angles_agree_with_their_cosines():
    """Catches a slip in copying. Two pairs disagree in print: a mean of angles, and one entry of Table 7."""
    disagreeing = {
        (cosine, angle)
        for layers in [*published.PAIRS.values(), *published.COMPOSITION.values()]
        for items in layers.values()
        for one in items.values()
        for cosine, angle in [(one.raw_cosine, one.raw_angle), (one.pca_cosine, one.pca_angle)]
        if angle is not None and abs(math.cos(math.radians(angle)) - cosine) > 3e-4
    }
    assert disagreeing == {(0.9931, 6.02), (0.3433, 62.92)}


@pytest.mark.parametrize("experiment", [name for name in EXPERIMENTS if name != "further"])
def test_one_experiment_alone_gets_its_section(run, experiment):
    alone = only(run, experiment)
    sections = [section for section in spatial_contents(alone).sections if section.panels]
    assert [experiment in section.experiments for section in sections if section.name != "three-dimensions"] == [True]
    body = render_page(alone).partition("<script>")[0]
    assert set(re.findall(r'href="#([^"]+)"', body)) <= set(re.findall(r' id="([^"]+)"', body))
    for verdict in alone.record["verdicts"].values():
        assert verdict.get("command", "") in body


def test_missing_values_are_left_out(run):
    assert "<td data-row" not in render_page(replace(run, measurements=run.measurements.assign(value=float("nan"))))


def test_an_ambiguous_look_up_is_refused(run):
    with pytest.raises(RuntimeError, match="wanted one row"):
        Rows.of(run.measurements[:2]).mark()


def test_a_study_without_figures_of_its_own_gets_cards_scores_and_the_table(run):
    page = render_page(replace(run, record=run.record | {"study": "future"}))
    assert [name for name in ("claim-decodable", "scores-1", "every-row") if f'id="{name}"' not in page] == []
