"""Plots of images and of coloured cells, for `charts.figure`."""

from collections.abc import Mapping, Sequence
from typing import Any

from worldprobe.report.blocks import Figure
from worldprobe.report.charts import Plot, figure

_FRAME = {"showline": True, "mirror": True}


def image(png: str) -> dict[str, Any]:
    """A trace of a base64 PNG, with a pixel at each whole x and y."""
    return {"type": "image", "source": f"data:image/png;base64,{png}", "hoverinfo": "skip"}


def cells(x: Sequence[float], y: Sequence[float], z: Sequence[Sequence[float | None]], **more: Any) -> dict[str, Any]:
    """A trace with a row of `z` for each `y`."""
    hover = [["" if value is None else f"{value:.3g}" for value in line] for line in z]
    return {"type": "heatmap", "x": x, "y": y, "z": z, "hovertext": hover, "coloraxis": "coloraxis"} | more


def square(title: str, traces: Sequence[dict[str, Any]], left: float, top: float, side: float) -> Plot:
    """A part of a map, whose y grows downwards."""
    axis = {"showticklabels": False, "showgrid": False} | _FRAME
    xaxis = axis | {"range": [left, left + side]}
    yaxis = axis | {"range": [top + side, top]}
    return {"title": title, "traces": traces, "xaxis": xaxis, "yaxis": yaxis, "square": True}


def rate_map(title: str, trace: dict[str, Any], names: Sequence[str], is_y_down: bool = False) -> Plot:
    """A square plot of `cells` whose x and y are the edges of bins. Its two axes have ticks, and these `names`."""
    xaxis, yaxis = (
        {"range": [edges[0], edges[-1]], "title": {"text": name}, "nticks": 5, "showgrid": False} | _FRAME
        for edges, name in zip((trace["x"], trace["y"][::-1] if is_y_down else trace["y"]), names, strict=True)
    )
    return {"title": title, "traces": [trace], "xaxis": xaxis, "yaxis": yaxis, "square": True}


def named_axis(names: Mapping[float, str], start: float, end: float) -> dict[str, Any]:
    return {"range": [start, end], "tickvals": list(names), "ticktext": list(names.values()), "showgrid": False}


def coloured(
    plots: Sequence[Plot], low: float, high: float, narrowest: int, most_columns: int = 3, measure: str = ""
) -> Figure | None:
    """Plots of `cells` under one colour bar. `measure` names the colours, where the plots' titles do not."""
    shown = figure(plots, [], narrowest, most_columns)
    return shown and shown | {"colours": {"cmin": low, "cmax": high, "title": measure}}
