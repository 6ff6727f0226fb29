"""Square plots of points and arrows, for `charts.figure`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from worldprobe.report.charts import Plot, trace
from worldprobe.report.styles import WHITE, Series

Point = Sequence[float]

_OKLAB_TO_CONES = np.array([[1, 0.39634, 0.21580], [1, -0.10556, -0.06385], [1, -0.08948, -1.29149]])
_CONES_TO_RGB = np.array([[4.07674, -3.30771, 0.23097], [-1.26844, 2.60976, -0.34132], [-0.00420, -0.70342, 1.70761]])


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


def _from_oklab(lightness: float, a: float, b: float) -> str:
    """Returns the CSS colour at a point of Oklab, in which equal distances look about equally different."""
    cones = (_OKLAB_TO_CONES @ [lightness, a, b]) ** 3
    light = (_CONES_TO_RGB @ cones).clip(0, 1)
    parts = np.where(light > 0.0031308, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light)
    return "#" + bytes(round(255 * part) for part in parts).hex()


def colours_by_place(places: Sequence[Point]) -> list[str]:
    """Green turns to red from left to right, and blue to yellow upwards. All stand out on white and on a dark page."""
    (west, east), (south, north) = (span(values) for values in zip(*places, strict=True))
    return [
        _from_oklab(0.61, 0.34 * ((x - west) / (east - west) - 0.44), 0.34 * ((y - south) / (north - south) - 0.56))
        for x, y in places
    ]


def colours_by_hue(turns: Sequence[float]) -> list[str]:
    """Returns the colour at each of these shares of a turn of the colour wheel. All suit a light and a dark page."""
    return [_from_oklab(0.62, 0.15 * math.cos(math.tau * turn), 0.15 * math.sin(math.tau * turn)) for turn in turns]


def bisector(one: Point, other: Point, length: float, colour: str) -> list[dict[str, Any]]:
    """The line of points as near to one as to the other, where there is such a line."""
    apart = math.dist(one, other)
    if not apart:
        return []
    x = (one[0] + other[0]) / 2
    y = (one[1] + other[1]) / 2
    dx = (other[1] - one[1]) * length / apart
    dy = (one[0] - other[0]) * length / apart
    return [segment((x - dx, y - dy), (x + dx, y + dy), colour, "dash")]


def plane(title: str, traces: Sequence[dict[str, Any]], half: float) -> Plot:
    axis = {"range": [-half, half], "showticklabels": False, "showgrid": False, "zeroline": True}
    frame = axis | {"showline": True, "mirror": True}
    return {"title": title, "traces": traces, "xaxis": frame, "yaxis": frame, "square": True}


def plane_with_axes(title: str, traces: Sequence[dict[str, Any]], held: Sequence[Point], names: Sequence[str]) -> Plot:
    """A square that has room for the `held` points, with ticks on its two named axes, which have one scale."""
    spans = [span(values) for values in zip(*held, strict=True)]
    half = max(high - low for low, high in spans) / 2
    xaxis, yaxis = (
        {
            "range": [sum(ends) / 2 - half, sum(ends) / 2 + half],
            "title": {"text": name},
            "showline": True,
            "mirror": True,
        }
        for ends, name in zip(spans, names, strict=True)
    )
    return {"title": title, "traces": traces, "xaxis": xaxis, "yaxis": yaxis, "square": True}
