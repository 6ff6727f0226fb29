"""Where each target is held: in all sites together, in how many dimensions, and at which steps."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from worldprobe.report import planes
from worldprobe.report.blocks import Figure, Panel, Section, View
from worldprobe.report.boards import boards
from worldprobe.report.charts import curves, dots, figure, heatmaps
from worldprobe.report.facets import table
from worldprobe.report.legend import Legend
from worldprobe.report.metrics import metric_of
from worldprobe.report.positions import map_panel
from worldprobe.report.rows import Mark, Record, Rows
from worldprobe.report.styles import BLUE, SHARE, SLATE, Series
from worldprobe.report.view import RunView, ScanRows, site_name

_ROW = Series("A test row", BLUE, "circle")


def _together(scan: ScanRows, legend: Legend, rows: Rows) -> View:
    if not rows:
        return View()
    title, scale = metric_of(scan.metric)
    alone = scan.at_chosen_sites.where(item=scan.item, metric=scan.metric, probe="ridge")
    alone = Rows([row for row in alone if row["condition"] in rows.distinct("condition")])
    facets = [legend.facet(title, scale, {"The best site": alone, "All sites together": rows})]
    note = "A code that is spread over several sites is read better from all of them together."
    if rows.distinct("space"):
        note += f" Each site gives its leading principal components, {rows.records[0]['dimensions']:,} in all."
    return View(dots(facets), [table("The numbers", facets)], note, choice="All sites together")


def _dimensions(scan: ScanRows, legend: Legend, rows: Rows) -> View:
    facets = [legend.facet(*metric_of(scan.metric), rows.along("dimensions"))]
    note = "A probe on the leading principal components of the chosen site. The last point is the whole site."
    shown = curves(facets, "Dimensions kept", logarithmic=True)
    return View(shown, [table("The numbers", facets, "Dimensions")], note, choice="By dimensions kept")


def _by_step(scan: ScanRows, legend: Legend, rows: Rows) -> Iterator[View]:
    if not rows:
        return
    title, scale = metric_of(scan.metric)
    model = rows.where(condition="model")
    sites = model.distinct("site")
    shown = Rows([])
    for condition in rows.distinct("condition"):
        own = rows.where(condition=condition)
        chosen = scan.chosen.where(condition=condition).distinct("site")
        # The chosen site may come after the steps are pooled, and then the last that has them stands in.
        places = own.distinct("site")
        shown += own.where(site=next((site for site in places if str(site) in chosen), places[-1]))
    site = shown.records[0]["site"]
    steps = sorted(rows.distinct("steps"))
    across = "Step, counted back from the end" if steps[0] < 0 else "Step"
    facets = [legend.facet(title, scale, shown.along("steps"))]
    note = f"The model is read at {site_name(site)}. A step at which the target never varies has no score."
    yield View(curves(facets, across), [table("The numbers", facets, "Step")], note, choice="By step")
    if len(sites) > 1:
        grid = {site_name(one): {step: model.where(site=one, steps=step).mark() for step in steps} for one in sites}
        yield View(
            heatmaps({title: grid}, replace(scale, span=(0, 1)), across),
            choice="By site and step",
        )


def _axis_names(run: RunView, scan: ScanRows, record: Record) -> list[str]:
    if record["is_projected"]:
        return [f"{place} principal axis of {scan.title}" for place in ("First", "Second")]
    kinds = {target["name"]: target["kind"] for target in run.record.get("examples", {}).get("targets", ())}
    if kinds.get(scan.item) == "angle":
        return [f"Cosine of {scan.title}", f"Sine of {scan.title}"]
    return scan.columns if len(scan.columns) == 2 else [f"{scan.title}[{column}]" for column in (0, 1)]


def _read_against_true(title: str, points: Sequence[planes.Point]) -> Figure | None:
    span = planes.span([value for point in points for value in point])
    traces = [planes.segment([span[0]] * 2, [span[1]] * 2, SLATE, "dot"), planes.cloud(_ROW, points, 4)]
    xaxis, yaxis = ({"range": span, "title": {"text": text}} for text in (f"True {title}", f"{title}, as read"))
    return figure(
        [{"title": "Read by the probe", "traces": traces, "height": 300, "xaxis": xaxis, "yaxis": yaxis}], [], 300
    )


def _read_beside_true(names: Sequence[str], true: list[list[float]], read: list[list[float]]) -> Figure | None:
    """The key gives the colours of the true points that lie nearest to the four corners."""
    colours = planes.colours_by_place(true)
    corners = product(*((min(values), max(values)) for values in zip(*true, strict=True)))
    nearest = [min(range(len(true)), key=lambda row: math.dist(true[row], corner)) for corner in corners]
    key = [Series(f"True ({true[row][0]:z.3g}, {true[row][1]:z.3g})", colours[row], "circle") for row in nearest]
    marker = {"color": colours, "size": 5}
    plots = [
        planes.plane_with_axes(title, [planes.cloud(_ROW, own, marker=marker, opacity=1)], true + read, names)
        for title, own in {"The truth": true, "Read by the probe": read}.items()
    ]
    return figure(plots, dict.fromkeys(key), 190, 2)


def _readings(run: RunView, scan: ScanRows, record: Record) -> View:
    true, read = ([[value * record["unit"] for value in row] for row in record[name]] for name in ("true", "read"))
    note = f"{len(true):,} test rows, read at {site_name(record['site'])}. The axes are in the target's own units."
    if len(true[0]) == 1:
        shown = _read_against_true(scan.title, [(one, other) for (one,), (other,) in zip(true, read, strict=True)])
        note += " The dotted line is exact."
    else:
        shown = _read_beside_true(_axis_names(run, scan, record), true, read)
        note += " A row has the colour of its true value in both plots."
    return View(shown, note=note, choice="What the probe reads")


def grids(record: Record) -> Iterator[View]:
    drawn = [
        (f"{side} {number + 1}", record[name][number])
        for number in range(len(record["true"]))
        for side, name in (("True", "true"), ("Read", "read"))
    ]
    yield View(boards(drawn, record["classes"], 4), note="Test rows, drawn at random.", choice="What the probe reads")
    rows = {f"Row {y}": {x: Mark(value) for x, value in enumerate(row)} for y, row in enumerate(record["accuracy"])}
    yield View(heatmaps({"Accuracy in each cell": rows}, SHARE, "Column"), choice="By cell")


def locating_section(run: RunView, legend: Legend, with_readings: bool = True) -> Section:
    panels = []
    for number, scan in enumerate(run.scans(), start=1):
        rows = run.measured("locate", item=scan.item, metric=scan.metric)
        views = list[View]()
        for record in run.exhibit("readings", target=scan.item) if with_readings else ():
            views.append(_readings(run, scan, record))
        for record in run.exhibit("grids", target=scan.item):
            views += grids(record)
        views += _by_step(scan, legend, rows.where(variant="by step"))
        views += [
            _together(scan, legend, rows.where(variant="together")),
            _dimensions(scan, legend, rows.where(variant="dimensions")),
        ]
        reading = "None of this decides a verdict. It shows how the code is laid out."
        panels.append(map_panel(run, scan, legend, number))
        panels.append(Panel(f"where-{number}", f"Where {scan.title} is held", reading, views))
    return Section(["locate"], "Where it is held", "Each score is on the test rows.", panels)
