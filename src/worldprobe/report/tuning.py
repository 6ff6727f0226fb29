"""The rate maps of the most selective units, beside those of an untrained twin."""

from itertools import pairwise
from typing import NamedTuple

from worldprobe.report import pictures
from worldprobe.report.blocks import Figure, Panel, Section, View
from worldprobe.report.charts import figure, trace
from worldprobe.report.facets import table
from worldprobe.report.legend import Legend
from worldprobe.report.rows import Record, Rows
from worldprobe.report.styles import NUMBER
from worldprobe.report.view import RunView, site_name

_SELECTIVITY = "selectivity_r2"
_MOST_TARGETS = 24


class _MapAxis(NamedTuple):
    name: str
    edges: list[float]


def _map_axes(unit: Record) -> list[_MapAxis]:
    """Returns the horizontal axis and the vertical one. A place has its latitude first, and that runs up."""
    names = unit["columns"] or [f"{unit['target']}[{column}]" for column in (0, 1)]
    axes = [_MapAxis(name, edges) for name, edges in zip(names, unit["edges"], strict=True)]
    return axes[::-1] if unit["kind"] == "place" else axes


def _title(unit: Record, scores: Rows, legend: Legend) -> str:
    mark = scores.where(condition=unit["condition"], source=unit["source"]).mark()
    return f"{legend.conditions[unit['condition']].name}, {unit['source']}" + (
        f": {NUMBER.value(mark)}" if mark else ""
    )


def _span(units: Rows) -> tuple[float, float]:
    """All units share one scale, so that a flat map looks flat."""
    means = [mean for unit in units for mean in unit["activity"] if mean is not None]
    return min(-1, *means), max(1, *means)


def _maps(units: Rows, scores: Rows, legend: Legend) -> Figure | None:
    """Units of equal rank stand side by side."""
    plots = []
    for unit in sorted(units, key=lambda unit: unit["rank"]):
        size = len(unit["edges"][1]) - 1
        lines = [unit["activity"][start : start + size] for start in range(0, len(unit["activity"]), size)]
        lines = lines if unit["kind"] == "place" else [list(line) for line in zip(*lines, strict=True)]
        across, up = _map_axes(unit)
        cells = pictures.cells(across.edges, up.edges, lines)
        plots.append(pictures.rate_map(_title(unit, scores, legend), cells, [across.name, up.name]))
    return pictures.coloured(plots, *_span(units), 150, 4, "Mean activity, in standard deviations")


def _curves(units: Rows, scores: Rows, legend: Legend) -> Figure | None:
    """Units of equal rank share a plot."""
    (edges,) = units.records[0]["edges"]
    middles = [(start + end) / 2 for start, end in pairwise(edges)]
    xaxis = {"range": [edges[0], edges[-1]], "title": {"text": units.records[0]["target"]}, "showgrid": False}
    yaxis = {"range": [1.1 * end for end in _span(units)], "nticks": 5}
    plots = []
    for own in units.along("rank").values():
        traces = []
        for unit in reversed(own.records):
            points = zip(middles, unit["activity"], strict=True)
            hover = ["" if mean is None else f"{unit['source']} at {at:.4g}: {mean:.2f}" for at, mean in points]
            series = legend.conditions[unit["condition"]]
            traces.append(trace(series, 4, mode="lines+markers", x=middles, y=unit["activity"], hovertext=hover))
        title = ". ".join(_title(unit, scores, legend) for unit in own)
        plots.append({"title": title, "traces": traces, "xaxis": xaxis, "yaxis": yaxis, "height": 140})
    return figure(plots, [legend.conditions[name] for name in units.distinct("condition")], 300, 2)


def _view(run: RunView, target: str, legend: Legend) -> View:
    units = run.exhibit("rate_maps", target=target)
    scores = run.measured("tuning", item=target, metric=_SELECTIVITY)
    lines = {
        f"Rank {rank}": Rows(
            [row for unit in own for row in scores.where(condition=unit["condition"], source=unit["source"])]
        )
        for rank, own in units.along("rank").items()
    }
    facet = legend.facet("", NUMBER, {"Mean of these units": scores.where(source=None)} | lines)
    first = units.records[0]
    is_flat = len(first["edges"]) == 1
    note = f"At {site_name(first['site'])}."
    if lead := run.measured("tuning", item=target, metric="selectivity_lead").mark():
        interval = f" ({NUMBER.interval(lead)})" if NUMBER.interval(lead) else ""
        note += f" The model's mean selectivity minus the twin's is {NUMBER.value(lead)}{interval}."
    return View(
        (_curves if is_flat else _maps)(units, scores, legend),
        [table("Selectivity", [facet], "Unit")],
        note,
        choice=target,
    )


def tuning_section(run: RunView, legend: Legend) -> Section:
    targets = run.exhibit("rate_maps").distinct("target")
    cut = f" These are the first {_MOST_TARGETS} of {len(targets):,} targets." if len(targets) > _MOST_TARGETS else ""
    panel = Panel(
        "rate-maps",
        "Rate maps of the most selective units",
        "A rate map is a unit's mean activity on the test examples in each bin of the target, in the unit's standard "
        "deviations about its mean. A bin that no test example visits is blank. The number in each title is the "
        f"unit's selectivity.{cut}",
        [_view(run, target, legend) for target in targets[:_MOST_TARGETS]],
    )
    opening = (
        "A unit's selectivity is the R² with which its rate map from other examples predicts its activity on the test "
        "examples. Validation examples choose the units, at the site where the target is judged. Untrained networks "
        "have selective units too, and a selective unit need not be one that the network uses."
    )
    return Section(["tuning"], "Single units", opening, [panel])
