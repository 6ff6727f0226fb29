"""Places on a map with coastlines, each joined to its prediction."""

import json
import math
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

from worldprobe.report import planes
from worldprobe.report.blocks import Figure
from worldprobe.report.charts import figure
from worldprobe.report.styles import BLUE, GREY, INK, RED, Series

TRUE, PREDICTED = Series("True place", INK, "circle"), Series("Predicted", RED, "x")
_NARROWEST_DEGREES = 2

Points = Sequence[Sequence[float]]


@cache
def _coastlines() -> list[Points]:
    return json.loads((files("worldprobe.tables.figures") / "coastlines.json").read_bytes())["lines"]


def _joined(lines: Sequence[Points], colour: str, width: float, **more: Any) -> dict[str, Any]:
    """One trace for many lines, with a gap after each."""
    x, y = ([value for line in lines for value in (*(point[axis] for point in line), None)] for axis in (0, 1))
    return {"x": x, "y": y, "mode": "lines", "line": {"color": colour, "width": width}, "hoverinfo": "skip"} | more


def _coasts(across: Sequence[float], up: Sequence[float]) -> dict[str, Any]:
    """Those in view. Longitudes can run past 180, where a table's places lie on both sides of that line."""
    lines = [
        [(round(x + shift, 1), y) for x, y in line]
        for shift in (-360, 0, 360)
        for line in _coastlines()
        if any(across[0] <= x + shift <= across[1] and up[0] <= y <= up[1] for x, y in line)
    ]
    return _joined(lines, GREY, 0.8, meta="coastlines")


def _widened(span: Sequence[float], least: float) -> list[float]:
    extra = max(0, least - (span[1] - span[0])) / 2
    return [span[0] - extra, span[1] + extra]


def _on_the_globe(true: Points, predicted: Points) -> Points:
    """A linear probe can predict any number, and one wild prediction would shrink the whole map."""
    longitudes = [east for _, east in true]
    middle = (min(longitudes) + max(longitudes)) / 2
    return [[min(max(north, -90), 90), min(max(east, middle - 180), middle + 180)] for north, east in predicted]


def place_map(true: Points, predicted: Points, names: Sequence[str], most_lines: int) -> tuple[Figure | None, str]:
    """Places are (latitude, longitude). The first `most_lines` are joined to their predictions.

    Returns the map, and a sentence on any predictions that it could not draw where they lie.
    """
    drawn = _on_the_globe(true, predicted)
    moved = sum(list(one) != other for one, other in zip(predicted, drawn, strict=True))
    note = f"Predictions off the globe ({moved:,} here) are drawn at its edge. " if moved else ""
    true, predicted = ([(round(east, 3), round(north, 3)) for north, east in own] for own in (true, drawn))
    across, up = (_widened(planes.span(values), _NARROWEST_DEGREES) for values in zip(*true, *predicted, strict=True))
    # A degree of longitude is shorter away from the equator.
    stretch = 1 / max(0.5, math.cos(math.radians(sum(up) / 2)))
    across = _widened(across, 1.2 * stretch * (up[1] - up[0]))
    up = _widened(up, 0.4 * (across[1] - across[0]) / stretch)
    size = 7 if len(true) < 50 else 4
    traces = [
        _coasts(across, up),
        _joined(list(zip(true, predicted, strict=True))[:most_lines], BLUE, 0.8, opacity=0.4, meta="errors"),
        planes.cloud(PREDICTED, predicted, size, hovertext=[f"{name}, as predicted" for name in names]),
        planes.cloud(TRUE, true, size, hovertext=list(names)),
    ]
    plot = {
        "title": "Latitude",
        "traces": traces,
        "xaxis": {"range": across, "title": {"text": "Longitude"}, "showgrid": False},
        "yaxis": {"range": up, "showgrid": False},
        "aspect": round(stretch * (up[1] - up[0]) / (across[1] - across[0]), 3),
    }
    return figure([plot], [TRUE, PREDICTED], 300), note
