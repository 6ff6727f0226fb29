"""The rate maps of the most selective units, beside those of an untrained twin."""

from itertools import pairwise

from worldprobe.report import pictures
from worldprobe.report.blocks import Figure, Panel, Section, View
from worldprobe.report.charts import Plot, figure, trace
from worldprobe.report.facets import table
from worldprobe.report.legend import Legend
from worldprobe.report.rows import Record, Rows
from worldprobe.report.styles import NUMBER, Series
from worldprobe.report.view import RunView, site_name

_SELECTIVITY = "selectivity_r2"
_MOST_TARGETS = 24
_ACROSS = 3
_NARROWEST = 150


def _axis_names(unit: Record) -> list[str]:
    if len(unit["edges"]) == 1:
        return [unit["target"]]
    return unit["columns"] or [f"{unit['target']}, column {number}" for number in (1, 2)]


def _axis(name: str, edges: list[float]) -> Plot:
    return {"range": [edges[0], edges[-1]], "title": {"text": name}, "showgrid": False, "nticks": 5, "tickangle": 0}


def _map(title: str, unit: Record) -> Plot:
    """The first column runs across. A place has its latitude first, which runs up."""
    size = len(unit["edges"][1]) - 1
    lines = [unit["activity"][start : start + size] for start in range(0, len(unit["activity"]), size)]
    axes = list(zip(_axis_names(unit), unit["edges"], strict=True))
    if unit["kind"] != "place":
        lines = [list(line) for line in zip(*lines, strict=True)]
        axes.reverse()
    up, across = axes
    cells = pictures.cells(across[1], up[1], lines)
    return {"title": title, "traces": [cells], "xaxis": _axis(*across), "yaxis": _axis(*up), "aspect": 1}


def _curve(title: str, unit: Record, series: Series, span: list[float]) -> Plot:
    (edges,) = unit["edges"]
    middles = [(start + end) / 2 for start, end in pairwise(edges)]
    hover = [
        "" if mean is None else f"{at:.4g}: {mean:.2f}" for at, mean in zip(middles, unit["activity"], strict=True)
    ]
    line = trace(series, 4, mode="lines+markers", x=middles, y=unit["activity"], hovertext=hover)
    yaxis = {"range": span, "nticks": 5}
    return {"title": title, "traces": [line], "xaxis": _axis(unit["target"], edges), "yaxis": yaxis, "aspect": 0.6}


def _rate_maps(units: Rows, scores: Rows, legend: Legend) -> Figure | None:
    """Units of equal rank stand side by side. All share one scale, so that a flat map looks flat."""
    means = [mean for unit in units for mean in unit["activity"] if mean is not None]
    low, high = min(-1, *means), max(1, *means)
    plots = []
    for unit in sorted(units, key=lambda unit: unit["rank"]):
        series = legend.conditions[unit["condition"]]
        mark = scores.where(condition=unit["condition"], source=unit["source"]).mark()
        title = f"{series.name}, {unit['source']}" + (f": {NUMBER.value(mark)}" if mark else "")
        if len(unit["edges"]) == 2:
            plots.append(_map(title, unit))
        else:
            plots.append(_curve(title, unit, series, [1.1 * low, 1.1 * high]))
    across = 4 if len(units.distinct("condition")) > 1 else _ACROSS
    if len(units.records[0]["edges"]) == 2:
        return pictures.coloured(plots, low, high, _NARROWEST, across)
    return figure(plots, [], _NARROWEST, across)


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
    note = f"At {site_name(units.records[0]['site'])}."
    if lead := run.measured("tuning", item=target, metric="selectivity_lead").mark():
        interval = f" ({NUMBER.interval(lead)})" if NUMBER.interval(lead) else ""
        note += f" The model's mean selectivity minus the twin's is {NUMBER.value(lead)}{interval}."
    return View(_rate_maps(units, scores, legend), [table("Selectivity", [facet], "Unit")], note, choice=target)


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
