"""The test rows' predictions: a map, a timeline or a table of confusions, and the worst misses."""

from collections.abc import Sequence
from typing import Any

from worldprobe.report import pictures, planes
from worldprobe.report.blocks import Figure, Panel, Section, View
from worldprobe.report.charts import Plot, figure
from worldprobe.report.facets import word_table
from worldprobe.report.rows import Record
from worldprobe.report.styles import BLUE, FAINT, INK, RED, SLATE, Series
from worldprobe.report.view import RunView, site_name

_ROW = Series("A test row", BLUE, "circle")
_TRUE, _PREDICTED = Series("True", INK, "circle"), Series("Predicted", RED, "x")
_OTHERS = Series("Other test rows", FAINT, "circle")
_ERRORS = {"place": "Kilometres off", "date": "Years off", "number": "Off by"}
_LONGEST_LABEL = 120

Points = Sequence[Sequence[float]]


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_LABEL else name[: _LONGEST_LABEL - 1] + "…"


def _on_map(places: Points) -> Points:
    return [(round(longitude, 3), round(latitude, 3)) for latitude, longitude in places]


def _map(title: str, traces: list[dict[str, Any]], every: Points) -> Plot:
    across, up = (planes.span(values) for values in zip(*every, strict=True))
    xaxis = {"range": [max(across[0], -380), min(across[1], 380)], "title": {"text": "Longitude"}}
    yaxis = {"range": [max(up[0], -100), min(up[1], 100)]}
    return {"title": title, "traces": traces, "xaxis": xaxis, "yaxis": yaxis, "height": 380}


def _maps(points: Record) -> Figure | None:
    true, predicted = _on_map(points["true"]), _on_map(points["predicted"])
    look = {
        "marker": {"color": planes.colours_by_place(true), "size": 4},
        "hovertext": list(map(_short, points["names"])),
    }
    sides = {"Where the probe puts them": predicted, "Where they are": true}
    plots = [_map(title, [planes.cloud(_ROW, own, **look)], [*true, *predicted]) for title, own in sides.items()]
    return figure(plots, [], 300, 1)


def _against_truth(record: Record) -> Points:
    return [(true, predicted) for (true,), (predicted,) in zip(record["true"], record["predicted"], strict=True)]


def _line(target: dict[str, Any], traces: list[dict[str, Any]], every: Points) -> Plot:
    span, unit = planes.span([value for point in every for value in point]), ", as a year" * (target["kind"] == "date")
    diagonal = planes.segment([span[0]] * 2, [span[1]] * 2, SLATE, "dot")
    xaxis = {"range": span, "title": {"text": f"True {target['name']}{unit}"}}
    title = f"Predicted {target['name']}{unit}"
    return {"title": title, "traces": [*traces, diagonal], "xaxis": xaxis, "yaxis": {"range": span}, "height": 380}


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


def _predicted(source: RunView, target: dict[str, Any]) -> View:
    name = target["name"]
    if confusion := source.exhibit("confusion", target=name).one():
        note = f"The commonest classes among the test rows, at {site_name(confusion['site'])}."
        return View(_confusion(confusion), note=note, choice=name)
    (points,) = source.exhibit("points", target=name)
    note = f"{len(points['names']):,} test rows, at {site_name(points['site'])}. "
    if target["kind"] == "place":
        return View(_maps(points), note=f"{note}A row has the same colour in both maps.", choice=name)
    pairs = _against_truth(points)
    cloud = planes.cloud(_ROW, pairs, 4, opacity=0.45, hovertext=list(map(_short, points["names"])))
    return View(figure([_line(target, [cloud], pairs)], [], 300), note=f"{note}The dotted line is exact.", choice=name)


def _cell(values: Sequence[Any]) -> str:
    return ", ".join(value if isinstance(value, str) else f"{value:,.6g}" for value in values)


def _misses(source: RunView, target: dict[str, Any]) -> View:
    (misses,) = source.exhibit("misses", target=target["name"])
    names, shown = list(map(_short, misses["names"])), None
    columns = [names, *(map(_cell, zip(*misses[side], strict=True)) for side in ("true_cells", "predicted_cells"))]
    headings = ["Row", "True", "Predicted"]
    if points := source.exhibit("points", target=target["name"]).one():
        columns.append([f"{error:,.0f}" if error >= 1000 else f"{error:.3g}" for error in misses["errors"]])
        headings.append(_ERRORS[target["kind"]])
        if target["kind"] == "place":
            land, true, predicted = map(_on_map, (points["true"], misses["true"], misses["predicted"]))
            traces = [planes.cloud(_OTHERS, land, 4, hoverinfo="skip")]
            traces += [planes.segment(one, other, SLATE) for one, other in zip(true, predicted, strict=True)]
            traces += [
                planes.cloud(series, own, 8, hovertext=names)
                for series, own in [(_TRUE, true), (_PREDICTED, predicted)]
            ]
            shown = figure([_map("", traces, [*land, *true, *predicted])], [_TRUE, _PREDICTED, _OTHERS], 300)
    return View(shown, [word_table("The rows", headings, list(zip(*columns, strict=True)))], choice=target["name"])


def predictions_section(source: RunView) -> Section:
    panels = [
        Panel(
            "predicted",
            "Predicted beside true",
            "A probe that knows little puts every row near the mean, or in the commonest class.",
            [_predicted(source, target) for target in source.record["table"]["targets"]],
        ),
        Panel(
            "misses",
            "The worst misses",
            "Look here for names that mean two things, and for slips in the table. Wrong classes are drawn at random.",
            [_misses(source, target) for target in source.record["table"]["targets"]],
        ),
    ]
    opening = "These are the ridge probe's predictions at its best layer. predictions.csv has them for every row."
    return Section(["predictions"], "Predictions", opening, panels)
