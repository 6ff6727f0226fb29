"""The page's figures, drawn by Matplotlib at the width of a paper's column."""

import base64
import io
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from textwrap import fill
from typing import Any

import matplotlib
import numpy as np
from matplotlib import figure as canvas
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.collections import QuadMesh
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.image import imread
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.patheffects import Normal
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

from worldprobe.report.blocks import Figure
from worldprobe.report.charts import Plot
from worldprobe.report.styles import INK, SLATE

COLUMN_INCHES = 3.4
_PIXELS_AN_INCH = 150
_POINTS_A_PIXEL = 0.55
_LINE_INCHES = 0.115
_STYLE: Any = {
    "font.size": 7,
    "axes.titlesize": 7.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.5,
    "xtick.major.width": 0.5,
    "ytick.major.width": 0.5,
    "legend.frameon": False,
    # Publishers refuse the Type 3 fonts that are the default.
    "pdf.fonttype": 42,
    "ps.fonttype": 42,
}
_MARKERS = {"circle": "o", "square": "s", "diamond": "D", "x": "X", "cross": "P", "hexagon": "h", "star": "*"}
_MARKERS |= {"triangle-up": "^", "triangle-down": "v", "triangle-left": "<", "triangle-right": ">"}
_MARKERS |= {"hourglass": "d", "bowtie": "p"}
# For each side of a dot that a text may stand on: its distance in points, and the text's own edge that faces the dot.
_SIDES = {"top": (3, "bottom"), "bottom": (-3, "top"), "left": (-3, "right"), "right": (3, "left")}
_SIDES |= dict.fromkeys(["middle", "center"], (0, "center"))
_DASHES: dict[str, Any] = {"solid": "-", "dash": "--", "dot": ":", "dashdot": "-.", "longdash": (0, (8, 3))}


class PaperFigure(canvas.Figure):
    """A figure that is saved with embedded fonts, and that shows in a notebook without pyplot."""

    def savefig(self, fname: Any, **options: Any) -> None:
        # A PdfPages embeds its fonts when it is closed, by the caller's setting. Outlines need no font at all.
        needs_outlines = isinstance(fname, PdfPages) and matplotlib.rcParams["pdf.fonttype"] != 42
        with matplotlib.rc_context(_STYLE), self._text_as_outlines() if needs_outlines else nullcontext():
            super().savefig(fname, **options)

    @contextmanager
    def _text_as_outlines(self) -> Iterator[None]:
        self.draw_without_rendering()  # That makes the ticks.
        plain = [text for text in self.findobj(Text) if not text.get_path_effects()]
        for text in plain:
            text.set_path_effects([Normal()])
        try:
            yield
        finally:
            for text in plain:
                text.set_path_effects([])

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png", dpi=_PIXELS_AN_INCH)
        return file.getvalue()


def _text(text: Any, width: int = 60) -> str:
    """Wraps a label, and escapes its dollar signs, between which Matplotlib would read mathematics."""
    return "\n".join(fill(line, width) for line in str(text).split("\n")).replace("$", r"\$")


def _colour(css: Any) -> Any:
    if isinstance(css, str) and css.startswith("rgba"):
        *channels, alpha = map(float, re.findall(r"[\d.]+", css))
        return (*(channel / 255 for channel in channels), alpha)
    return css


def _line_style(trace: Mapping[str, Any]) -> dict[str, Any]:
    line = trace.get("line", {})
    width = line.get("width", 1) * _POINTS_A_PIXEL
    return {"color": line.get("color", INK), "linewidth": width, "linestyle": _DASHES[line.get("dash", "solid")]}


def _marker(trace: Mapping[str, Any]) -> tuple[str, Any, Any]:
    """Returns the marker's shape, its face colour and its edge colour."""
    symbol = trace["marker"].get("symbol", "circle")
    colour = trace["marker"]["color"]
    return _MARKERS[symbol.removesuffix("-open")], "none" if symbol.endswith("-open") else colour, colour


def _scatter(axes: Axes, trace: Mapping[str, Any], has_guides: bool) -> None:
    """In a plot that `has_guides`, such as the line of a threshold, a text hides what passes behind it."""
    x = np.array(trace["x"], dtype=float)
    y = np.array(trace["y"], dtype=float)
    mode = trace["mode"]
    shared = {"alpha": trace.get("opacity"), "label": trace.get("name"), "clip_on": trace.get("cliponaxis", True)}
    if trace.get("fill"):
        axes.fill(x, y, color=trace["fillcolor"], alpha=trace["opacity"], linewidth=0)
    elif "lines" in mode:
        axes.plot(x, y, **_line_style(trace), **shared)
    for axis in "xy":
        if bars := trace.get(f"error_{axis}"):
            lengths: Any = {f"{axis}err": np.clip([bars["arrayminus"], bars["array"]], 0, None)}
            axes.errorbar(x, y, fmt="none", ecolor=bars["color"], elinewidth=0.7, **lengths)
    if "markers" in mode:
        shape, face, edge = _marker(trace)
        areas = np.square(np.multiply(trace["marker"]["size"], _POINTS_A_PIXEL))
        axes.scatter(x, y, areas, marker=shape, facecolors=face, edgecolors=edge, linewidths=0.4, zorder=3, **shared)
    if "text" in mode:
        sides = np.broadcast_to(trace["textposition"], len(x))
        for text, side, *point in zip(trace["text"], sides, x, y, strict=True):
            height, _, across = side.partition(" ")
            shift, horizontal = _SIDES[across]
            lift, vertical = _SIDES[height]
            place: dict[str, Any] = {"textcoords": "offset points", "ha": horizontal, "va": vertical}
            place["bbox"] = {"facecolor": "white", "linewidth": 0, "pad": 0} if has_guides else None
            axes.annotate(_text(text), (point[0], point[1]), (shift, lift), size=6, **place)


def _cells(axes: Axes, trace: Mapping[str, Any], colours: Mapping[str, Any]) -> None:
    scale = colours.get("colorscale")
    palette = LinearSegmentedColormap.from_list("", [tuple(stop) for stop in scale]) if scale else "viridis"
    values = np.array(trace["z"], dtype=float)
    axes.pcolormesh(trace["x"], trace["y"], values, cmap=palette, vmin=colours["cmin"], vmax=colours["cmax"])


def _colour_bars(plots: Sequence[Axes], colours: Mapping[str, Any], are_side_by_side: bool) -> None:
    """Plots that stand side by side on one fixed scale share a bar below them, since each has no room for its own."""
    meshes = {axes: mesh for axes in plots for mesh in axes.collections if isinstance(mesh, QuadMesh)}
    is_shared = are_side_by_side and colours.get("cmin") is not None
    for group in [list(meshes)] if is_shared and meshes else [[axes] for axes in meshes]:
        ticks = PercentFormatter(1) if "%" in colours.get("tickformat", "") else None
        label = _text(colours.get("title", ""), 60 if is_shared else 30)
        place: dict[str, Any] = {"location": "bottom", "fraction": 0.03, "pad": 0.02} if is_shared else {}
        group[0].figure.colorbar(meshes[group[0]], ax=group, label=label, format=ticks, **place)


def _shape(axes: Axes, shape: Mapping[str, Any]) -> None:
    if shape["type"] == "rect":
        axes.axhspan(shape["y0"], shape["y1"], color=_colour(shape["fillcolor"]), linewidth=0)
    elif shape["spans"] == "x":
        axes.axhline(shape["y0"], **_line_style(shape))
    else:
        axes.axvline(shape["x0"], **_line_style(shape))


def _set_axis(axes: Axes, name: str, spec: Mapping[str, Any], most_intervals: int) -> None:
    axis = getattr(axes, f"{name}axis")
    axes.set(**{f"{name}scale": spec.get("type", "linear")})
    axis.set_minor_locator(NullLocator())
    if "tickvals" in spec:
        axis.set_ticks(spec["tickvals"], [_text(text, 26) for text in spec["ticktext"]])
    elif spec.get("showticklabels") is False:
        axis.set_ticks([])
    else:
        axis.set_major_locator(MaxNLocator(most_intervals, steps=[1, 2, 5, 10], integer="dtick" in spec))
    if "%" in spec.get("tickformat", ""):
        axis.set_major_formatter(PercentFormatter(1))
    if "range" in spec:
        axes.set(**{f"{name}lim": spec["range"]})
    axis.set_label_text(_text(spec.get("title", {}).get("text", "")))


def _title(plot: Plot) -> str:
    is_banded = "ticktext" in plot["yaxis"] and "aspect" not in plot
    return _text(plot["title"], 24 if plot.get("square") else 28 if is_banded else 56)


def _draw(axes: Axes, plot: Plot, colours: Mapping[str, Any]) -> None:
    for shape in plot.get("shapes", ()):
        _shape(axes, shape)
    has_guides = any(shape["type"] == "line" for shape in plot.get("shapes", ()))
    for trace in plot["traces"]:
        if trace.get("type") == "heatmap":
            _cells(axes, trace, colours)
        elif trace.get("type") == "image":
            pixels = imread(io.BytesIO(base64.b64decode(trace["source"].partition(",")[2])))
            axes.imshow(pixels, alpha=trace.get("opacity"), aspect="auto")
        else:
            _scatter(axes, trace, has_guides)
    for name in "xy":
        # Square plots stand side by side, and so have room for fewer ticks.
        _set_axis(axes, name, plot[f"{name}axis"], 4 if plot.get("square") else 5)
    if aspect := plot.get("aspect", plot.get("square")):
        axes.set_box_aspect(aspect)
    axes.set_title(_title(plot))


def _handle(entry: Mapping[str, Any]) -> Line2D:
    if "marker" not in entry:
        return Line2D([], [], label=_text(entry["name"], 26), **_line_style(entry))
    shape, face, edge = _marker(entry)
    line = _line_style(entry) if "lines" in entry["mode"] else {"linestyle": "none"}
    return Line2D([], [], marker=shape, mfc=face, mec=edge, mew=0.4, ms=4, label=_text(entry["name"], 26), **line)


def _inches(plot: Plot, columns: int) -> float:
    """Returns the height within the plot's axes, where so many `columns` of plots share the width."""
    if aspect := plot.get("aspect", plot.get("square")):
        return 0.25 + 0.85 * aspect * COLUMN_INCHES / columns
    labels = [_text(text, 26).count("\n") + 1.3 for text in plot["yaxis"].get("ticktext", ())]
    return 0.1 + max(plot["height"] / _PIXELS_AN_INCH, _LINE_INCHES * len(labels) * max(labels, default=0))


def _margins(figure: Figure, columns: int) -> float:
    """Returns the height in inches of the figure's titles, ticks and legend."""
    titles = sum(0.45 + _LINE_INCHES * _title(plot).count("\n") for plot in figure["plots"][::columns])
    entries = sum(_text(entry["name"], 26).count("\n") + 1.3 for entry in figure["legend"])
    return titles + _LINE_INCHES * math.ceil(entries / 2)


def paper_figure(figures: Sequence[Figure]) -> PaperFigure:
    """Draws the `figures` one below another, each with its own legend."""
    columns = [min(2, len(one["plots"])) if one["plots"][0].get("square") else 1 for one in figures]
    rows = [
        [_inches(plot, count) for plot in one["plots"][::count]] for one, count in zip(figures, columns, strict=True)
    ]
    heights = [sum(own) + _margins(one, count) for one, own, count in zip(figures, rows, columns, strict=True)]
    with matplotlib.rc_context(_STYLE | {"axes.edgecolor": SLATE}):
        whole = PaperFigure((COLUMN_INCHES, sum(heights)), layout=ConstrainedLayoutEngine(h_pad=0.06))
        parts = whole.subfigures(len(figures), squeeze=False, height_ratios=heights)[:, 0]
        for part, one, own, count in zip(parts, figures, rows, columns, strict=True):
            grid = part.add_gridspec(len(own), count, height_ratios=own)
            for number, plot in enumerate(one["plots"]):
                _draw(part.add_subplot(grid[divmod(number, count)]), plot, one.get("colours", {}))
            _colour_bars(list(part.axes), one.get("colours", {}), count > 1)
            if one["legend"]:
                part.legend(handles=list(map(_handle, one["legend"])), loc="outside lower center", ncols=2)
    return whole
