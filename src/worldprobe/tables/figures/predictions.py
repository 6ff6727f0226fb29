"""The test rows' predictions: a map, a timeline or a table of confusions, and the worst misses."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pandas as pd

from worldprobe.errors import InputError
from worldprobe.report import pictures, planes
from worldprobe.report.blocks import Figure, Panel, Section, View
from worldprobe.report.cards import Card
from worldprobe.report.charts import Plot, figure
from worldprobe.report.facets import word_table
from worldprobe.report.rows import Record
from worldprobe.report.styles import BLUE, SLATE, Series
from worldprobe.report.view import RunView, site_name
from worldprobe.store.folder import Run, read_predictions
from worldprobe.tables.figures.maps import Points, place_map
from worldprobe.tables.figures.search import searchable

_ROW = Series("A test row", BLUE, "circle")
_ERRORS = {"place": "Kilometres off", "date": "Years off", "number": "Off by"}
_LONGEST_LABEL = 120
_MOST_LINES = 300


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_LABEL else name[: _LONGEST_LABEL - 1] + "…"


def _against_truth(record: Record) -> Points:
    return [(true, predicted) for (true,), (predicted,) in zip(record["true"], record["predicted"], strict=True)]


def _line(target: dict[str, Any], traces: list[dict[str, Any]], every: Points) -> Plot:
    span = planes.span([value for point in every for value in point])
    unit = ", as a year" if target["kind"] == "date" else ""
    diagonal = planes.segment([span[0]] * 2, [span[1]] * 2, SLATE, "dot")
    xaxis = {"range": span, "title": {"text": f"True {target['name']}{unit}"}}
    yaxis = {"range": span, "title": {"text": f"Predicted {target['name']}{unit}"}}
    return {"title": target["name"], "traces": [*traces, diagonal], "xaxis": xaxis, "yaxis": yaxis, "height": 380}


def _confusion(record: Record) -> Figure | None:
    places = list(range(len(record["classes"])))
    shares = [[count / size for count in line] for line, size in zip(record["counts"], record["sizes"], strict=True)]
    names: dict[float, str] = dict(
        enumerate(f"{place + 1}. {_short(name)}" for place, name in enumerate(record["classes"]))
    )
    xaxis = pictures.named_axis({place: str(place + 1) for place in places}, -0.5, len(places) - 0.5)
    plot = {
        "title": "The share of each true class that is given each class",
        "traces": [pictures.cells(places, places, shares)],
        "xaxis": xaxis | {"title": {"text": "Predicted class"}},
        "yaxis": pictures.named_axis(names, len(places) - 0.5, -0.5),
        "height": 30 * len(places),
    }
    return pictures.coloured([plot], 0, 1, 300, 1)


def predicted_view(source: RunView, target: dict[str, Any]) -> View:
    name = target["name"]
    if confusion := source.exhibit("confusion", target=name).one():
        note = f"The commonest classes among the test rows, at {site_name(confusion['site'])}."
        return View(_confusion(confusion), note=note, choice=name)
    (points,) = source.exhibit("points", target=name)
    note = f"{len(points['names']):,} test rows, at {site_name(points['site'])}. "
    if target["kind"] == "place":
        shown, moved = place_map(points["true"], points["predicted"], list(map(_short, points["names"])), _MOST_LINES)
        joined = "each" if len(points["names"]) <= _MOST_LINES else f"{_MOST_LINES} of them, drawn at random,"
        note += f"A line joins {joined} to the prediction. {moved}The coastlines are from Natural Earth."
        return View(shown, note=note, choice=name)
    pairs = _against_truth(points)
    cloud = planes.cloud(_ROW, pairs, 4, opacity=0.45, hovertext=list(map(_short, points["names"])))
    return View(figure([_line(target, [cloud], pairs)], [], 300), note=f"{note}The dotted line is exact.", choice=name)


def _cell(values: Sequence[Any]) -> str:
    return ", ".join(value if isinstance(value, str) else f"{value:,.6g}" for value in values)


def _misses(source: RunView, target: dict[str, Any]) -> View:
    (misses,) = source.exhibit("misses", target=target["name"])
    names = list(map(_short, misses["names"]))
    shown = None
    note = ""
    columns = [names, *(map(_cell, zip(*misses[side], strict=True)) for side in ("true_cells", "predicted_cells"))]
    headings = ["Row", "True", "Predicted"]
    if source.exhibit("points", target=target["name"]):
        columns.append([f"{error:,.0f}" if error >= 1000 else f"{error:.3g}" for error in misses["errors"]])
        headings.append(_ERRORS[target["kind"]])
        if target["kind"] == "place" and names:
            shown, note = place_map(misses["true"], misses["predicted"], names, len(names), is_named=True)
            note = f"The {len(names)} test rows that are furthest off, each joined to its prediction. {note}"
    table = word_table("The rows", headings, list(zip(*columns, strict=True)))
    return View(shown, [table], note=note, choice=target["name"])


def _with_search(run: Run, view: View, predictions: pd.DataFrame | None, target: dict[str, Any]) -> View:
    if predictions is None:
        return view
    name = f"{target['name']}_decodable"
    has_left_out = bool(Card.of(name, run.record["verdicts"][name]).left_out)
    return replace(view, search=searchable(predictions, target, _ERRORS.get(target["kind"]), has_left_out))


def predicted_targets(source: RunView) -> list[dict[str, Any]]:
    """The records of the table's targets, or none if the run has left out the experiment `decode`."""
    return source.record["table"]["targets"] if source.exhibit("misses") else []


def predictions_section(run: Run) -> Section:
    source = RunView(run)
    targets = predicted_targets(source)
    predictions = None
    opening = "These are the ridge probe's predictions, at the layer that validation rows chose."
    # The rest of the report does not need that file.
    with suppress(InputError):
        predictions = read_predictions(run)
        covered = int(predictions.filter(regex="^predicted_").notna().any(axis=1).sum())
        rows = (
            "every row"
            if covered == len(predictions)
            else f"the {covered:,} of {len(predictions):,} rows that were read"
        )
        opening += f" predictions.csv has them for {rows}."
    has_classes = any(target["kind"] == "class" for target in targets)
    panels = [
        Panel(
            "predicted",
            "Predicted beside true",
            "A probe that knows little puts every row near the mean"
            + (", or in the commonest class." if has_classes else "."),
            [_with_search(run, predicted_view(source, target), predictions, target) for target in targets],
        ),
        Panel(
            "misses",
            "The worst misses",
            "Look here for names that mean two things, and for slips in the table."
            + (" All wrong classes are equally wrong, so those rows are drawn at random." if has_classes else ""),
            [_misses(source, target) for target in targets],
        ),
    ]
    return Section(["predictions"], "Predictions", opening, panels)
