"""What the agent holds, and where, under the sound protocol."""

from functools import partial

from worldprobe.papers.agent.figures.chart import Chart, Topic
from worldprobe.papers.agent.figures.maps import coverage_panel, paths_panel
from worldprobe.papers.agent.figures.view import CONDITIONS, R2, SITES, TARGETS, by_site, facet
from worldprobe.report import pictures
from worldprobe.report.blocks import Panel, View
from worldprobe.report.facets import Facet
from worldprobe.report.rows import Rows
from worldprobe.report.styles import ANGLE, NUMBER, SHARE
from worldprobe.report.view import RunView

_OTHERS = {"time_of_day": "Time of day", "facing": "Facing"}
_ROW_PIXELS = 26


def _heatmap(rows: Rows) -> View:
    lags = rows.where(item="displacement").along("steps")
    targets = rows.each("item", TARGETS | _OTHERS) | {f"Displacement over {lag}": own for lag, own in lags.items()}
    plots = []
    for title, sites in (
        ("Agent", dict.fromkeys(SITES, "model") | {"pixels": "pixels"}),
        ("Untrained", dict.fromkeys(SITES, "untrained") | {"pixels": "pixels"}),
    ):
        marks = [[own.where(site=at, condition=name).mark() for at, name in sites.items()] for own in targets.values()]
        trace = pictures.cells(
            list(range(len(sites))),
            list(range(len(targets))),
            [[mark and mark.value for mark in line] for line in marks],
            text=[[NUMBER.value(mark) if mark else "" for mark in line] for line in marks],
            texttemplate="%{text}",
            textfont={"size": 11},
            xgap=1,
            ygap=1,
        )
        xaxis = pictures.named_axis(dict(enumerate(sites)), -0.5, len(sites) - 0.5)
        yaxis = pictures.named_axis(dict(enumerate(targets)), len(targets) - 0.5, -0.5)
        plots.append({"title": title, "traces": [trace], "xaxis": xaxis, "yaxis": yaxis})
    sized = [plot | {"height": _ROW_PIXELS * len(targets)} for plot in plots]
    return View(pictures.coloured(sized, 0, 1, 380, measure="R² of a ridge probe"))


def _memory(site: str, rows: Rows) -> list[Facet]:
    own = rows.where(site=site) + by_site(rows)["no agent"]
    return [facet("R² of the displacement", R2, own.along("steps"))]


def _bearings(rows: Rows) -> list[Facet]:
    return [
        facet("Facing: accuracy", SHARE, by_site(rows.where(item="facing", metric="accuracy")), 0.25),
        facet("Time of day: mean error of the angle", ANGLE, by_site(rows.where(metric="angle")), None),
    ]


def decoding_topic(source: RunView) -> Topic:
    rows = source.measured("decode", variant="history")
    sites = sorted(SITES, key=lambda site: site != "deter")
    return Topic(
        "history",
        "What is held, and where",
        "The agent watches whole episodes with its state carried. Probes are fitted on some episodes, tuned on others "
        "and scored on the rest, so each test map is new. The sites are "
        + "; ".join(f"{site}, {meaning}" for site, meaning in SITES.items())
        + ". The recurrent state has taken in the last action, but not yet the current frame.",
        [
            Panel(
                "sites",
                "Each target at each site",
                "Each cell is a ridge probe's R², so lighter is better read, and all below 0 are darkest. "
                "Displacement is over so many past steps.",
                source.by_step(rows.where(metric="r2", probe="ridge"), _heatmap),
            ),
            paths_panel(source),
            Chart(
                "memory",
                "How far back does it remember?",
                f"Moves come in runs, so only what lies above “{CONDITIONS['last_move'].name}” is memory.",
                rows.where(item="displacement"),
                {site: partial(_memory, site) for site in sites},
                "Steps back",
                doubling=True,
            ),
            Chart(
                "bearings",
                "Facing, and the time of day",
                "Facing is one of four directions, and a day of 300 steps is a full circle of 360°.",
                rows,
                {"All sites": _bearings},
            ),
            coverage_panel(source),
        ],
    )
