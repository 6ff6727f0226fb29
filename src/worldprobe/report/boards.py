"""Grids of classes, such as the boards of a game."""

from collections.abc import Iterable, Sequence

from worldprobe.report import planes
from worldprobe.report.blocks import Figure
from worldprobe.report.charts import Plot, figure
from worldprobe.report.styles import Series, distinct_series

Codes = list[list[float]]


def _board(title: str, codes: Codes, looks: list[Series]) -> Plot:
    side = max(len(codes), len(codes[0]))
    cells = [
        (x - (len(row) - 1) / 2, (len(codes) - 1) / 2 - y, code)
        for y, row in enumerate(codes)
        for x, code in enumerate(row)
    ]
    clouds = [
        planes.cloud(look, [(x, y) for x, y, code in cells if code == number], min(16, 90 / side), opacity=1)
        for number, look in enumerate(looks)
    ]
    plot = planes.plane(title, clouds, side / 2)
    return plot | {axis: plot[axis] | {"zeroline": False} for axis in ("xaxis", "yaxis")}


def boards(grids: Iterable[tuple[str, Codes]], classes: Sequence[str], across: int) -> Figure | None:
    """Draws the `grids`, at most `across` to a row. Each has a title, and cells that hold indices into `classes`."""
    looks = distinct_series(classes)
    return figure([_board(title, codes, looks) for title, codes in grids], looks, 130, across)
