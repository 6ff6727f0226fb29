"""The geometry of the four moves."""

from functools import partial

from worldprobe.papers.agent.figures.chart import Chart, Topic
from worldprobe.papers.agent.figures.view import CONDITIONS, facet
from worldprobe.report import planes
from worldprobe.report.blocks import Panel, View
from worldprobe.report.charts import figure
from worldprobe.report.facets import Facet
from worldprobe.report.rows import Rows
from worldprobe.report.styles import BROWN, COSINE, INDIGO, ORANGE, SKY, Series
from worldprobe.report.view import RunView

_SOURCES = {"means": "Mean state after a move", "changes": "Mean change of state", "probe": "Probe weights"}
_MOVES = (
    Series("left", BROWN, "triangle-left"),
    Series("right", ORANGE, "triangle-right"),
    Series("up", INDIGO, "triangle-up"),
    Series("down", SKY, "triangle-down"),
)


def _cosines(title: str, rows: Rows, guide: float | None) -> Facet:
    return facet(title, COSINE, {item: rows.where(item=item) for item in rows.distinct("item")}, guide)


def _axes(source: str, rows: Rows) -> list[Facet]:
    return [
        _cosines(f"{title}, {name}", rows.where(source=source, experiment=experiment, space=space), guide)
        for experiment, title, guide in (
            ("inverse", "Opposed: cos(a, \N{MINUS SIGN}b)", 1),
            ("orthogonal", "Orthogonal: cos(a, b)", 0),
        )
        for space, name in (("raw", "raw"), ("pca", "in a 2-D PCA"))
    ]


def _sums(source: str, rows: Rows) -> list[Facet]:
    titles = {"cosine": "With the sum of its two moves", "wrong_cosine": "With the nearest wrong sum"}
    return [_cosines(title, rows.where(source=source, metric=metric), None) for metric, title in titles.items()]


def _arrows(rows: Rows) -> View:
    plots = []
    for name, series in CONDITIONS.items():
        if record := rows.where(condition=name).one():
            spokes = [planes.spoke(move, tip) for move, tip in zip(_MOVES, record["points"], strict=True)]
            plots.append(planes.plane(series.name, spokes, planes.reach(record["points"])))
    return View(figure(plots, _MOVES, 140, 4))


def moves_topic(source: RunView) -> Topic:
    arrows = [source.by_step(source.exhibit("moves", source=one), _arrows, name) for one, name in _SOURCES.items()]
    parts: list[Chart | Panel] = [
        Panel(
            "arrows",
            "The four moves in a 2-D PCA",
            "Two axes would make a cross, but a PCA of four vectors flatters them, so look at the controls.",
            [view for each in arrows for view in each],
        ),
        Chart(
            "axes",
            "Are opposites opposed, and the axes orthogonal?",
            "The dotted line is perfect; four unrelated, centred directions have cosines of \N{MINUS SIGN}0.33.",
            source.measured("inverse") + source.measured("orthogonal"),
            {name: partial(_axes, one) for one, name in _SOURCES.items()},
            columns=2,
        ),
        Chart(
            "sums",
            "Do two moves add?",
            "Each line is two steps in a row; they add if the right sum fits far better than a wrong one.",
            source.measured("compose"),
            {name: partial(_sums, one) for one, name in _SOURCES.items() if one != "probe"},
        ),
    ]
    opening = (
        "The tests that the spatial study puts to a language model, on deter just after a step that moved the agent. "
        "That state takes in the action, so even an untrained network tells the four moves apart."
    )
    return Topic("moves", "The geometry of moves", opening, parts)
