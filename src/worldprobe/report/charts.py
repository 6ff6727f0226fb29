"""Figures of measurements. Each is a list of plots that `charts.js` fits to the window, as one Plotly figure.

A plot has a `title`, Plotly `traces`, `xaxis` and `yaxis` with their titles, a `height` in pixels (or is `square`), and
may have `shapes`, or an `aspect` that sets its height from its width. With `layers`, its x axis counts layers and the
chosen one is ruled. With `is_cut`, an interval runs past its axis, and the page says so.
"""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from worldprobe.report.blocks import Figure
from worldprobe.report.facets import Facet, label_text, series_of
from worldprobe.report.rows import Mark
from worldprobe.report.styles import BAND, INK, SLATE, Scale, Series

Plot = dict[str, Any]

# A band of dots is `_DODGE_PIXELS` high for each series, and `_GAP_PIXELS` more.
_DODGE_PIXELS = 8
_GAP_PIXELS = 16
_LONE_PIXELS = 30  # The height of a band with one series.
_LABELLED_PIXELS = 36  # The height of a band whose dot has its number above it.
_MOST_LOG_TICKS = 9
_NARROWEST_SHARE = 0.01  # On a narrower axis of percentages, every tick would read the same.


def figure(
    plots: Sequence[Plot], key: Iterable[Series], narrowest: int, most_columns: int = 3, mode: str = "markers"
) -> Figure | None:
    """Plots go side by side while each can be `narrowest` pixels wide. The legend draws the `key` in that `mode`."""
    if not plots:
        return None
    guides = {shape["name"]: shape["line"] for plot in plots for shape in plot.get("shapes", ()) if "name" in shape}
    legend = [trace(series, mode=mode) for series in key]
    legend += [{"name": name, "mode": "lines", "line": line} for name, line in guides.items()]
    return {"kind": "plots", "plots": plots, "legend": legend, "narrowest": narrowest, "columns": most_columns}


def trace(series: Series, size: float = 8, /, **more: Any) -> dict[str, Any]:
    # Plotly draws pointed markers with less ink than round ones.
    size *= 1.25 if series.symbol.startswith(("star", "triangle")) else 1
    marker = {"color": series.colour, "symbol": series.symbol, "size": size}
    line = {"color": series.colour, "dash": series.dash, "width": 1.8}
    return {"name": series.name, "legendgroup": series.name, "mode": "markers", "marker": marker, "line": line} | more


def _hover(series: Series, label: Any, mark: Mark, scale: Scale) -> str:
    interval = scale.interval(mark)
    return f"{series.name}\n{label_text(label)}: {scale.value(mark)}" + (f" ({interval})" if interval else "")


def _ends(mark: Mark) -> tuple[float, float]:
    return (mark.value, mark.value) if mark.low is None or mark.high is None else (mark.low, mark.high)


def _bars(marks: Iterable[Mark], series: Series) -> dict[str, Any]:
    below, above = zip(*((m.value - _ends(m)[0], _ends(m)[1] - m.value) for m in marks), strict=True)
    lengths = {"array": [round(x, 5) for x in above], "arrayminus": [round(x, 5) for x in below]}
    return lengths | {"color": series.colour, "thickness": 1.2, "width": 0}


def _value_axis(facet: Facet, facets: Sequence[Facet]) -> dict[str, Any]:
    """Facets with one scale share a range. It follows the values, so that one wild interval cannot flatten them."""
    marks = [m for one in facets if one.scale == facet.scale for line in one.lines.values() for m in line.values()]
    values = [0, facet.guide or 0, *(facet.scale.span or ()), *(mark.value for mark in marks)]
    low = min(values)
    high = max(values)
    if facet.scale.unit == "%":
        high = max(high, low + _NARROWEST_SHARE)
    width = high - low or 1
    low = max(low - width, min(low, *(_ends(mark)[0] for mark in marks)))
    high = min(high + width, max(high, *(_ends(mark)[1] for mark in marks)))
    axis: dict[str, Any] = {"range": [low - 0.05 * width, high + 0.05 * width], "nticks": 7, "tickangle": 0}
    if facet.scale.unit == "%":
        axis["tickformat"] = ".2~%"
    if ticks := facet.scale.ticks:
        axis |= {"tickvals": list(ticks), "ticktext": [f"{tick:g}{facet.scale.unit}" for tick in ticks]}
    return axis


def _arrowheads(series: Series, marks: Mapping[float, Mark], axis: Mapping[str, Any], along: str) -> list[Plot]:
    """Returns traces that mark where an interval runs past an end of the value `axis`.

    That axis is `along` "x" or "y". The keys of `marks` are their places on the other axis.
    """
    traces = []
    across = "y" if along == "x" else "x"
    symbols = ("triangle-left", "triangle-right") if along == "x" else ("triangle-down", "triangle-up")
    for side, (edge, symbol) in enumerate(zip(axis["range"], symbols, strict=True)):
        is_beyond = operator.gt if side else operator.lt
        if places := [at for at, mark in marks.items() if is_beyond(_ends(mark)[side], edge)]:
            points = {along: [edge] * len(places), across: places, "cliponaxis": False, "hoverinfo": "skip"}
            traces.append(trace(replace(series, symbol=f"{symbol}-open"), 6, meta="arrowhead", **points))
    return traces


def _with_cuts(plot: Plot) -> Plot:
    return plot | {"is_cut": any(one.get("meta") == "arrowhead" for one in plot["traces"])}


def _guide(facet: Facet, along: str, across: str, layer: str = "above") -> list[dict[str, Any]]:
    """Returns the shape of the facet's guide line, if it has one. Its value lies on the axis `along`."""
    if facet.guide is None:
        return []
    place = {f"{along}0": facet.guide, f"{along}1": facet.guide, f"{across}0": 0, f"{across}1": 1}
    look: dict[str, Any] = {"line": {"color": SLATE, "width": 1, "dash": "dot"}}
    if named := facet.guide_look:
        look = {"name": named.name, "line": {"color": named.colour, "width": 1.4, "dash": named.dash}}
    return [{"type": "line", "spans": across, "layer": layer} | look | place]


def _banded(facet: Facet, traces: list[Plot], xaxis: dict[str, Any], pixels: int) -> Plot:
    """A plot with a band, so many `pixels` high, for each of the facet's lines."""
    labels = list(facet.lines)
    band = {"type": "rect", "spans": "x", "x0": 0, "x1": 1, "fillcolor": BAND, "line": {"width": 0}}
    bands = [band | {"y0": line - 0.5, "y1": line + 0.5} for line in range(0, len(labels), 2)]
    yaxis = {"range": [len(labels) - 0.5, -0.5], "tickvals": list(range(len(labels))), "ticktext": labels}
    plot = {"title": facet.title, "traces": traces, "xaxis": xaxis, "yaxis": yaxis | {"showgrid": False}}
    # A grid would hide a guide that lay below it.
    guide = _guide(facet, "x", "y", "above" if xaxis.get("showgrid", True) else "below")
    return _with_cuts(plot | {"shapes": bands + guide, "height": pixels * len(labels)})


def _dots_of(series: Series, facet: Facet, shift: float, xaxis: Mapping[str, Any]) -> list[Plot]:
    marks = facet.marks(series)
    placed = {round(list(facet.lines).index(label) + shift, 3): mark for label, mark in marks.items()}
    points = {"x": [mark.value for mark in marks.values()], "y": list(placed), "error_x": _bars(marks.values(), series)}
    hover = [_hover(series, label, mark, facet.scale) for label, mark in marks.items()]
    return [trace(series, hovertext=hover, **points), *_arrowheads(series, placed, xaxis, "x")]


def dots(facets: Sequence[Facet], most_columns: int = 3) -> Figure | None:
    """A band for each line, and in it a dot with its interval for each series."""
    facets = [facet for facet in facets if facet.lines]
    every = series_of(facets)
    plots = []
    pixels = _LONE_PIXELS if len(every) == 1 else _DODGE_PIXELS * len(every) + _GAP_PIXELS
    for facet in facets:
        xaxis = _value_axis(facet, facets)
        traces = []
        for number, series in enumerate(every):
            if facet.marks(series):
                traces += _dots_of(series, facet, (number - (len(every) - 1) / 2) * _DODGE_PIXELS / pixels, xaxis)
        plots.append(_banded(facet, traces, xaxis, pixels))
    return figure(plots, every, 200, most_columns)


def _side_with_room(value: float, low: float, high: float) -> str:
    share = (value - low) / (high - low)
    return "top right" if share < 0.3 else "top left" if share > 0.75 else "top center"


def labelled_dots(
    facets: Sequence[Facet], most_columns: int = 2, with_intervals: bool = True, key: Iterable[Series] = ()
) -> Figure | None:
    """Each line is one named dot, with its number written above it. So it needs no `key` to tell the lines apart."""
    plots = []
    for facet in (facet for facet in facets if facet.lines):
        xaxis = _value_axis(facet, [facet])
        traces = []
        for series in series_of([facet]):
            points, *arrowheads = _dots_of(series, facet, 0.2, xaxis)
            marks = facet.marks(series).values()
            intervals = [facet.scale.interval(mark, with_unit=True) if with_intervals else "" for mark in marks]
            texts = [
                f"{facet.scale.number(mark.value)}{facet.scale.unit}" + (f" ({interval})" if interval else "")
                for mark, interval in zip(marks, intervals, strict=True)
            ]
            sides = [_side_with_room(mark.value, *xaxis["range"]) for mark in marks]
            label = {"text": texts, "textposition": sides, "textfont": {"size": 11, "color": INK}, "cliponaxis": False}
            traces += [points | label | {"mode": "markers+text", "meta": "numbered"}, *arrowheads]
        plots.append(_banded(facet, traces, xaxis | {"showgrid": False}, _LABELLED_PIXELS))
    return figure(plots, key, 260, most_columns)


def _ribbon(series: Series, marks: dict[float, Mark], among: int) -> dict[str, Any]:
    """Returns the band of a curve's intervals. It is fainter where it is `among` many series."""
    if len(marks) == 1:  # It would have no width.
        ((at, mark),) = marks.items()
        return trace(series, x=[at], y=[mark.value], error_y=_bars([mark], series), hoverinfo="skip")
    lows, highs = zip(*map(_ends, marks.values()), strict=True)
    outline = {"x": [*marks, *reversed(marks)], "y": [*lows, *reversed(highs)], "line": {"width": 0}}
    fill = {"fill": "toself", "fillcolor": series.colour, "opacity": min(0.13, 0.45 / among), "hoverinfo": "skip"}
    return trace(series, mode="lines", **outline, **fill)


def curves(facets: Sequence[Facet], across: str, layers: bool = False, logarithmic: bool = False) -> Figure | None:
    """Draws facets whose labels are numbers as curves, with intervals as ribbons. `across` names the x axis."""
    facets = [facet for facet in facets if facet.lines]
    plots = []
    for facet in facets:
        traces = [_ribbon(series, facet.marks(series), len(series_of([facet]))) for series in series_of([facet])]
        yaxis = _value_axis(facet, facets)
        # Backwards, so that the first series is drawn on top.
        for series in reversed(series_of([facet])):
            marks = facet.marks(series)
            points = {"x": list(marks), "y": [mark.value for mark in marks.values()]}
            hover = [_hover(series, f"{across} {label_text(at)}", mark, facet.scale) for at, mark in marks.items()]
            traces.append(trace(series, 6, mode="lines+markers", hovertext=hover, **points))
            traces += _arrowheads(series, marks, yaxis, "y")
        xaxis: dict[str, Any] = {"title": {"text": across}, "showgrid": False, "tickangle": 0}
        if logarithmic:
            ticks = _log_ticks(sorted(at for at in facet.lines if at > 0))
            xaxis |= {"type": "log", "tickvals": ticks, "ticktext": list(map(label_text, ticks))}
        if layers:
            xaxis |= _layer_axis(list(facet.lines))
        plot = {"title": facet.title, "traces": traces, "xaxis": xaxis, "yaxis": yaxis}
        plots.append(_with_cuts(plot | {"shapes": _guide(facet, "y", "x"), "height": 260, "layers": layers}))
    return figure(plots, series_of(facets), 300, 2, "lines+markers")


def _log_ticks(places: Sequence[float]) -> list[float]:
    """Chooses ticks among the ascending `places`: the powers of two if there are three or more, and otherwise all.

    A tick is dropped if it is so near the one before that their labels would meet.
    """
    doublings = [at for at in places if at.as_integer_ratio()[0].bit_count() == 1]
    ticks: list[float] = []
    for at in doublings if len(doublings) > 2 else places:
        if not ticks or at / ticks[-1] >= (places[-1] / places[0]) ** (1 / _MOST_LOG_TICKS):
            ticks.append(at)
    return ticks


def _layer_axis(layers: Sequence[float]) -> dict[str, Any]:
    span = max(layers) - min(layers) + 1
    step = next(step for step in (1, 2, 5, 10, 20, span) if span <= 9 * step)
    return {"range": [min(layers) - 0.5, max(layers) + 0.5], "tick0": 0, "dtick": step}


def heatmaps(
    grids: Mapping[str, Mapping[str, Mapping[Any, Mark | None]]], scale: Scale, across: str = "Layer", measure: str = ""
) -> Figure | None:
    """For each title, a row of cells for each label, with a cell for each layer, or whatever else runs `across`.

    `measure` names the colours, where the titles do not.
    """
    plots = []
    for title, grid in grids.items():
        layers = list(next(iter(grid.values())))
        rows = list(range(len(grid)))
        cells = {
            "type": "heatmap",
            "x": layers,
            "y": rows,
            "z": [[mark and mark.value for mark in line.values()] for line in grid.values()],
            "hovertext": [
                [
                    f"{label}, {across.lower()} {layer}: {scale.value(mark)}" if mark else ""
                    for layer, mark in line.items()
                ]
                for label, line in grid.items()
            ],
            "coloraxis": "coloraxis",
            "ygap": 1,
        }
        xaxis = {"title": {"text": across}, "showgrid": False, "tickangle": 0} | _layer_axis(layers)
        yaxis = {"range": [len(grid) - 0.5, -0.5], "tickvals": rows, "ticktext": list(grid), "showgrid": False}
        plot = {"title": title, "traces": [cells], "xaxis": xaxis, "yaxis": yaxis}
        plots.append(plot | {"height": 18 * len(grid), "layers": across == "Layer"})
    shown = figure(plots, [], 250)
    low, high = scale.span or (None, None)
    colours = {"cmin": low, "cmax": high, "tickformat": ".0%" if scale.unit == "%" else "", "title": measure}
    return shown and shown | {"colours": colours}
