"""Figures on the map: where the episodes went, and true paths beside decoded ones."""

from functools import partial
from typing import Any

from worldprobe.papers.agent.figures.view import CONDITIONS
from worldprobe.report import pictures, planes
from worldprobe.report.blocks import Panel, View
from worldprobe.report.charts import figure
from worldprobe.report.facets import Facet, table
from worldprobe.report.rows import Record, Rows
from worldprobe.report.styles import INK, NUMBER, SHARE, SLATE, Series
from worldprobe.report.view import RunView

_TRUE = Series("True path", INK, "circle")
_START = Series("Start", INK, "star")
_RECORDING = Series("The recording", SLATE, "circle")
_MARGIN = 2  # tiles


def _line(series: Series, path: list[list[float]]) -> dict[str, Any]:
    """Its dots grow with time."""
    marker = {"color": series.colour, "size": [round(1 + 6 * step / len(path), 1) for step in range(len(path))]}
    look = {"marker": marker | {"line": {"width": 0}, "opacity": 1}, "line": {"color": series.colour, "width": 1}}
    hover = [f"{series.name}, step {step}" for step in range(len(path))]
    return planes.cloud(series, path, mode="lines+markers", opacity=0.85, hovertext=hover, **look)


def _paths(world: Record, rows: Rows) -> View:
    true = world["path"]
    xs, ys = zip(*true, *(point for decoded in rows for point in decoded["path"]), strict=True)
    side = max(max(xs) - min(xs), max(ys) - min(ys)) + 2 * _MARGIN
    left, top = ((max(along) + min(along) - side) / 2 for along in (xs, ys))
    plots = []
    key = [_TRUE, _START]
    for name, series in CONDITIONS.items():
        if decoded := rows.where(condition=name).one():
            traces = [pictures.image(world["terrain"]) | {"opacity": 0.4}, _line(_TRUE, true)]
            traces += [_line(series, decoded["path"]), planes.cloud(_START, true[:1], 10, opacity=1)]
            title = series.name if decoded["site"] == name else f"{series.name}, at {decoded['site']}"
            plots.append(pictures.square(title, traces, left, top, side))
            key.append(series)
    return View(
        figure(plots, key, 150, 4), note=f"Each square is {side:.0f} tiles wide. The dots of a path grow with time."
    )


def paths_panel(source: RunView) -> Panel:
    paths = source.exhibit("paths")
    views = [
        source.by_step(paths.where(episode=world["episode"]), partial(_paths, world), f"Episode {world['episode']}")
        for world in source.exhibit("maps")
    ]
    return Panel(
        "paths",
        "True and decoded paths",
        "These are the first test episodes, each on its own map; a probe that knows little stays near the start.",
        [view for each in views for view in each],
    )


def coverage_panel(source: RunView) -> Panel:
    views = []
    rows = source.measured("coverage")
    if record := source.exhibit("coverage").one():
        counts = [[count or None for count in line] for line in record["episodes"]]
        tiles = list(range(len(counts)))
        plot = pictures.square(
            "Episodes that reached each tile", [pictures.cells(tiles, tiles, counts)], -0.5, -0.5, len(tiles)
        )
        visited = sorted(count for line in counts for count in line if count)
        spreads = rows.where(metric="deviation").each("item", {"x": "x, in tiles", "y": "y, in tiles", "time": "Step"})
        facets = [
            Facet(title, scale, {name: {_RECORDING: mark} for name, own in lines.items() if (mark := own.mark())})
            for title, scale, lines in (
                ("", SHARE, {"Tiles that were reached": rows.where(metric="share_visited")}),
                ("Standard deviations", NUMBER, spreads),
            )
        ]
        # Every episode starts on one tile, which would take the whole colour bar.
        most = visited[-len(visited) // 20]
        note = f"Tiles that more than {most} episodes reached have the lightest colour."
        views.append(View(pictures.coloured([plot], 0, most, 200), [table("Coverage", facets)], note))
    reading = "Episodes start in the middle, and blank tiles were never reached, so the probes say nothing of those."
    return Panel("coverage", "How much of the map was seen", reading, views)
