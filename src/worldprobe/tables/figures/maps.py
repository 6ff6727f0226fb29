"""Places on a map with coastlines, each joined to its prediction."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import Any

from worldprobe.report import planes
from worldprobe.report.blocks import Figure
from worldprobe.report.charts import figure
from worldprobe.report.styles import BLUE, GREY, INK, RED, Series

TRUE = Series("True place", INK, "circle")
PREDICTED = Series("Predicted", RED, "x")
_NARROWEST_DEGREES = 2
# Places on both sides of 180° get a map of their own region, unless they span more degrees than this.
_WIDEST_REGION = 270
_TICK_STEPS = (0.5, 1, 2, 5, 10, 15, 30, 60)
_SIDES = {"top center": (0, 1), "bottom center": (0, -1), "middle right": (1, 0), "middle left": (-1, 0)}

Points = Sequence[Sequence[float]]


@cache
def _coastlines() -> list[Points]:
    return json.loads((files("worldprobe.tables.figures") / "coastlines.json").read_bytes())["lines"]


def _joined(lines: Sequence[Points], colour: str, width: float, **more: Any) -> dict[str, Any]:
    """One trace for many lines, with a gap after each."""
    x, y = ([value for line in lines for value in (*(point[axis] for point in line), None)] for axis in (0, 1))
    return {"x": x, "y": y, "mode": "lines", "line": {"color": colour, "width": width}, "hoverinfo": "skip"} | more


def _coasts(across: Sequence[float], up: Sequence[float]) -> dict[str, Any]:
    """Returns the coastlines in view. Longitudes can run past 180, where places lie on both sides of that line."""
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


def _middle(longitudes: Sequence[float]) -> float:
    """The longitude about which the map is drawn. A map of the world is cut at 180°, however the probe has cut it."""
    west = min(longitudes)
    east = max(longitudes)
    return 0 if east - west > _WIDEST_REGION else (west + east) / 2


def _near(longitude: float, middle: float) -> float:
    return longitude - 360 * round((longitude - middle) / 360)


def _drawn_at(place: Sequence[float], middle: float) -> tuple[float, float]:
    """The x and y of a (latitude, longitude)."""
    return round(_near(place[1], middle), 3), round(place[0], 3)


def _on_the_globe(true: Points, predicted: Points) -> Points:
    """Clamps the predictions to the globe, since one wild prediction would shrink the whole map."""
    longitudes = [east for _, east in true]
    middle = (min(longitudes) + max(longitudes)) / 2
    return [[min(max(north, -90), 90), min(max(east, middle - 180), middle + 180)] for north, east in predicted]


def _error_lines(true: Sequence[float], predicted: Sequence[float], middle: float) -> list[Points]:
    """Returns the line from a place to its prediction. It is in two parts if it crosses the map's edge."""
    start = _drawn_at(true, middle)
    end = _drawn_at(predicted, middle)
    across = predicted[1] - true[1]
    if abs(start[0] + across - end[0]) < 180:
        return [[start, end]]
    edge = math.copysign(180, across)
    north = round(start[1] + (end[1] - start[1]) * (middle + edge - start[0]) / (across or 1), 3)
    return [[start, (middle + edge, north)], [(middle - edge, north), end]]


def _degrees(span: Sequence[float], title: str, sides: tuple[str, str]) -> dict[str, Any]:
    """An axis whose ticks name a hemisphere. `sides` are the letters for negative and for positive degrees."""
    step = next((step for step in _TICK_STEPS if span[1] - span[0] <= 7 * step), _TICK_STEPS[-1])
    ticks = [step * count for count in range(math.ceil(span[0] / step), math.floor(span[1] / step) + 1)]
    if sides == ("S", "N"):
        ticks = [at for at in ticks if abs(at) <= 90]
    signed = [_near(at, 0) for at in ticks]
    negative, positive = sides
    texts = [f"{abs(at):g}°" + ("" if at % 180 == 0 else positive if at > 0 else negative) for at in signed]
    return {"range": span, "title": {"text": title}, "tickvals": ticks, "ticktext": texts, "showgrid": False}


def _numbered(places: Points, names: Sequence[str], room: float) -> tuple[list[dict[str, Any]], list[Series]]:
    """Each place's number, which takes `room` degrees on whichever side is clearest, and a key with its name."""
    traces = []
    key = []
    taken = list(places)
    for number, (place, name) in enumerate(zip(places, names, strict=True), start=1):
        spots = {side: (place[0] + room * x, place[1] + room * y) for side, (x, y) in _SIDES.items()}
        side = max(spots, key=lambda side: min(room, *(math.dist(spots[side], other) for other in taken)) // (room / 8))
        taken.append(spots[side])
        key.append(replace(TRUE, name=f"{number}. {name}"))
        label = {"mode": "markers+text", "text": [str(number)], "textposition": side, "textfont": {"color": INK}}
        traces.append(planes.cloud(key[-1], [place], 5, opacity=1, cliponaxis=False, **label))
    return traces, key


def place_map(
    true: Points, predicted: Points, names: Sequence[str], most_lines: int, is_named: bool = False
) -> tuple[Figure | None, str]:
    """Places are (latitude, longitude). The first `most_lines` are joined to their predictions.

    Returns the map, and a sentence on any predictions that it could not draw where they lie.
    """
    drawn = _on_the_globe(true, predicted)
    moved = sum(list(one) != other for one, other in zip(predicted, drawn, strict=True))
    note = f"Predictions off the globe ({moved:,} here) are drawn at its edge. " if moved else ""
    middle = _middle([east for _, east in true])
    pairs = list(zip(true, drawn, strict=True))[:most_lines]
    errors = [line for place, prediction in pairs for line in _error_lines(place, prediction, middle)]
    true, predicted = ([_drawn_at(place, middle) for place in own] for own in (true, drawn))
    held = [*true, *predicted, *(point for line in errors for point in line)]
    across, up = (_widened(planes.span(values), _NARROWEST_DEGREES) for values in zip(*held, strict=True))
    # A degree of longitude is shorter away from the equator.
    stretch = 1 / max(0.5, math.cos(math.radians(sum(up) / 2)))
    across = _widened(across, 1.2 * stretch * (up[1] - up[0]))
    up = _widened(up, 0.4 * (across[1] - across[0]) / stretch)
    size = 7 if len(true) < 50 else 4
    numbers, key = _numbered(true, names, (across[1] - across[0]) / 40) if is_named else ([], [])
    traces = [
        _coasts(across, up),
        _joined(errors, BLUE, 0.8, opacity=0.4, meta="errors"),
        planes.cloud(PREDICTED, predicted, size, hovertext=[f"{name}, as predicted" for name in names]),
        planes.cloud(TRUE, true, size, hovertext=list(names)),
        *numbers,
    ]
    plot = {
        "title": "True and predicted places",
        "traces": traces,
        "xaxis": _degrees(across, "Longitude", ("W", "E")) | {"tickangle": 0},
        "yaxis": _degrees(up, "Latitude", ("S", "N")),
        "aspect": round(stretch * (up[1] - up[0]) / (across[1] - across[0]), 3),
    }
    return figure([plot], [TRUE, PREDICTED, *key], 300), note
