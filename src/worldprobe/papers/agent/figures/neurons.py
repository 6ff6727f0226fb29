"""Single units: their maps and tuning curves, and how few of them suffice."""

from functools import partial

from worldprobe.papers.agent.figures.chart import Chart, Topic
from worldprobe.papers.agent.figures.view import AGENT, R2, SITES, TARGETS, facet
from worldprobe.report import pictures
from worldprobe.report.blocks import Panel, View
from worldprobe.report.charts import curves
from worldprobe.report.facets import Facet
from worldprobe.report.rows import Mark, Record, Rows
from worldprobe.report.styles import NUMBER
from worldprobe.report.view import RunView

_SITES = sorted(SITES, key=lambda site: site != "deter")
_DEVIATIONS = 1  # at the ends of the colour bar


def _title(unit: Record) -> str:
    return f"Unit {unit['unit']}: R² {unit['tie']:.2f}, on test {unit['test_tie']:.2f}"


def _maps(units: Rows) -> View:
    plots = []
    for unit in (unit for unit in units if unit["bins"]):
        size = unit["size"]
        activity = dict(zip(map(tuple, unit["bins"]), unit["activity"], strict=True))
        along = [int(value) for place in activity for value in place]
        edges = list(range(min(along), max(along) + 2 * size, size))
        trace = pictures.cells(edges, edges, [[activity.get((x, y)) for x in edges[:-1]] for y in edges[:-1]])
        plots.append(pictures.rate_map(_title(unit), trace, ["x", "y"], is_y_down=True))
    return View(pictures.coloured(plots, -_DEVIATIONS, _DEVIATIONS, 130, 6, "Mean activity, in standard deviations"))


def _tuning(units: Rows) -> View:
    facets = []
    for unit in units:
        middles = [start + unit["size"] / 2 for (start,) in unit["bins"]]
        lines = {at: {AGENT: Mark(value)} for at, value in zip(middles, unit["activity"], strict=True)}
        facets.append(Facet(_title(unit), NUMBER, lines, 0))
    shown = curves(facets, "Step")
    return View(shown and shown | {"legend": [], "columns": 3, "narrowest": 220})


def _counts(site: str, rows: Rows) -> list[Facet]:
    return [facet(f"{name}: R²", R2, rows.where(site=site, item=item).along("units")) for item, name in TARGETS.items()]


def neurons_topic(source: RunView) -> Topic:
    def views(item: str) -> list[View]:
        units = source.exhibit("units", item=item)
        view = _maps if item == "position" else _tuning
        return [one for site in _SITES for one in source.by_step(units.where(site=site), view, site)]

    parts: list[Chart | Panel] = [
        Panel(
            "unit-maps",
            "Maps of the units most tied to position",
            "Colour is the mean activity in squares of 4 tiles, in standard deviations; a unit that codes for "
            "position shades steadily across the map. Activity beyond one deviation has the end colour.",
            views("position"),
        ),
        Panel(
            "unit-curves",
            "Tuning curves of the units most tied to time",
            "Each point is the mean activity over 10 steps, in standard deviations; night begins near step 150.",
            views("time"),
        ),
        Chart(
            "unit-counts",
            "R² against the number of units kept",
            "A curve that rises early, and well before the random one, means that a few units carry the target.",
            source.measured("neurons"),
            {site: partial(_counts, site) for site in _SITES},
            "Units",
            doubling=True,
        ),
    ]
    opening = (
        "A unit's own R² is the share of its variance that is linear in the target. Units are ranked by it on training "
        "episodes, and drawn on test episodes, wherever two or more of those went."
    )
    return Topic("neurons", "Neurons", opening, parts)
