"""Square plots of points and arrows, for `charts.figure`."""

import colorsys
import math
from collections.abc import Sequence
from typing import Any

from worldprobe.report.charts import Plot, trace
from worldprobe.report.styles import WHITE, Series

Point = Sequence[float]


def cloud(series: Series, points: Sequence[Point], size: float = 6, /, **more: Any) -> dict[str, Any]:
    places = {"x": [point[0] for point in points], "y": [point[1] for point in points]}
    return trace(series, size, **({"opacity": 0.7, "hovertext": series.name} | places | more))


def spoke(series: Series, tip: Point, dash: str = "solid", hollow: bool = False) -> dict[str, Any]:
    """A line from the origin, with the series' marker at its tip."""
    symbol = f"{series.symbol}-open" if hollow else series.symbol
    edge = {"color": series.colour, "width": 1.6} if hollow else {"color": WHITE, "width": 1}
    marker = {"color": series.colour, "symbol": symbol, "size": [0, 13], "opacity": 1, "line": edge}
    line = {"color": series.colour, "width": 2, "dash": dash}
    places = {"x": [0, tip[0]], "y": [0, tip[1]]}
    return trace(series, mode="lines+markers", marker=marker, line=line, hovertext=series.name, **places)


def segment(one: Point, other: Point, colour: str, dash: str = "solid") -> dict[str, Any]:
    line = {"color": colour, "width": 1.2, "dash": dash}
    return {"x": [one[0], other[0]], "y": [one[1], other[1]], "mode": "lines", "line": line, "hoverinfo": "skip"}


def reach(points: Sequence[Point]) -> float:
    """Half the side of a square about the origin that holds the points, with a margin."""
    return 1.15 * (max((abs(value) for point in points for value in point), default=0) or 1)


def span(values: Sequence[float]) -> list[float]:
    margin = 0.05 * (max(values) - min(values)) or 1
    return [min(values) - margin, max(values) + margin]


def colours_by_place(places: Sequence[Point]) -> list[str]:
    """Hue runs from left to right, and the top is darker."""
    (west, east), (south, north) = (span(values) for values in zip(*places, strict=True))
    shades = [
        colorsys.hls_to_rgb(0.9 * (x - west) / (east - west), 0.68 - 0.45 * (y - south) / (north - south), 0.8)
        for x, y in places
    ]
    return ["#" + bytes(round(255 * part) for part in shade).hex() for shade in shades]


def bisector(one: Point, other: Point, length: float, colour: str) -> list[dict[str, Any]]:
    """The line of points as near to one as to the other, where there is such a line."""
    apart = math.dist(one, other)
    if not apart:
        return []
    x, y = (one[0] + other[0]) / 2, (one[1] + other[1]) / 2
    dx, dy = (other[1] - one[1]) * length / apart, (one[0] - other[0]) * length / apart
    return [segment((x - dx, y - dy), (x + dx, y + dy), colour, "dash")]


def plane(title: str, traces: Sequence[dict[str, Any]], half: float) -> Plot:
    axis = {"range": [-half, half], "showticklabels": False, "showgrid": False, "zeroline": True}
    frame = axis | {"showline": True, "mirror": True}
    return {"title": title, "traces": traces, "xaxis": frame, "yaxis": frame, "square": True}
