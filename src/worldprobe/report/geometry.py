"""What shape a code has, and whether it holds in other conditions and at other steps."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from worldprobe.report import planes
from worldprobe.report.blocks import Answer, Panel, Section, View
from worldprobe.report.cards import Card
from worldprobe.report.charts import Plot, curves, dots, figure, heatmaps, trace
from worldprobe.report.facets import Facet, table
from worldprobe.report.legend import Legend, usual
from worldprobe.report.metrics import FINE, metric_of
from worldprobe.report.rows import Record, Rows
from worldprobe.report.styles import ANGLE, BLUE, GREEN, GREY, INK, SKY, SLATE, Series
from worldprobe.report.view import RunView, site_name

SHAPE = "What shape is it?"
ELSEWHERE = "Does it hold elsewhere?"
_SHAPES = {
    "line": ("supported", "A line"),
    "circle": ("supported", "A circle"),
    "either": ("supported", "In order, and a line and a circle fit about as well"),
    "open": ("supported", "In order, but it is open whether on a line or on a circle"),
    "clusters": ("not supported", "Mere clusters, in no order"),
    "unsettled": ("inconclusive", "Not settled"),
    "unread": ("not run", "None that this run can show"),
}
_GENERAL = {"supported": "Yes", "not supported": "Not in every condition", "inconclusive": "Not settled"}
_SOURCES = {
    "others": Series("Fitted in the other conditions", BLUE, "circle"),
    "others, less the shift": Series("The same, less the mean shift", SKY, "circle-open"),
    "at home": Series("The same, tested where it was fitted", SLATE, "square"),
    "own": Series("Fitted in this condition", GREEN, "diamond"),
}
_ROW = Series("A test row, coloured by its value", GREY, "circle")
_MEAN = Series("The mean of a value, joined to the next", INK, "circle")
_MOST_LABELS = 12


def _colours(count: int, shape: str) -> list[str]:
    """Hue goes once round a circle, and not quite round for a line."""
    reach = 1 if shape == "circle" else 0.75
    return planes.colours_by_hue([reach * place / count for place in range(count)])


def _joined_means(points: Sequence[planes.Point], labels: Sequence[str], shape: str) -> list[Plot]:
    path = [*points, *(points[:1] if shape == "circle" else ())]
    stride = math.ceil(len(labels) / _MOST_LABELS)
    texts = [label if place % stride == 0 else "" for place, label in enumerate(labels)]
    marker = {"color": _colours(len(points), shape), "size": 8, "line": {"color": INK, "width": 1}}
    named = {
        "mode": "markers+text",
        "text": texts,
        "textposition": "top center",
        "textfont": {"size": 11, "color": INK},
    }
    return [
        planes.cloud(_MEAN, path, mode="lines", line={"color": SLATE, "width": 1}, hoverinfo="skip"),
        planes.cloud(_MEAN, points, marker=marker, opacity=1, hovertext=list(labels), **named),
    ]


def _title(record: Record, legend: Legend) -> str:
    return f"{legend.conditions[record['condition']].name}, {site_name(record['site'])}"


def _readings_plot(record: Record, legend: Legend, name: str) -> Plot:
    points, means = ([[record["unit"] * one for one in row] for row in record[part]] for part in ("points", "means"))
    colours = _colours(len(means), record["shape"])
    marker = {"color": [colours[place] for place in record["places"]], "size": 4}
    cloud = planes.cloud(_ROW, points, marker=marker, opacity=0.45)
    if record["shape"] == "circle":
        traces = [cloud, *_joined_means(means, record["labels"], "circle")]
        return planes.plane(_title(record, legend), traces, planes.reach([*means, (1, 1)]))
    span = planes.span([one for point in means for one in point])
    diagonal = planes.segment([span[0]] * 2, [span[1]] * 2, SLATE, "dot")
    traces = [diagonal, cloud, *_joined_means(means, [""] * len(means), "line")]
    axes = {"xaxis": f"True {name}", "yaxis": "Read"}
    plot = {"title": _title(record, legend), "traces": traces, "height": 280}
    return plot | {axis: {"range": span, "title": {"text": text}} for axis, text in axes.items()}


def _scrambled_view(record: Record) -> View:
    scores = record["scores"]
    own = usual("model", name="The true order")
    scrambled = Series("Scrambled orders", GREY, "x")
    shares = [1 - place / len(scores) for place in range(len(scores))]
    as_good = sum(score >= record["true"] for score in scores) / len(scores)
    traces = [
        trace(scrambled, mode="lines", x=scores, y=shares, hoverinfo="skip"),
        trace(own, 10, x=[record["true"]], y=[as_good], hovertext=own.name, cliponaxis=False),
    ]
    xaxis = {"title": {"text": "R² on unseen values"}, "range": planes.span([*scores, record["true"]])}
    yaxis = {"range": [-0.05, 1.05], "tickformat": ".0%"}
    plot = {"title": "Orders that do at least as well", "traces": traces, "xaxis": xaxis, "yaxis": yaxis, "height": 240}
    note = "Each scrambled order has chosen its own site and penalty, as the true one has."
    return View(figure([plot], [own, scrambled], 300), note=note, choice="Scrambled orders")


def _shape_views(run: RunView, legend: Legend, found: Record) -> Iterator[View]:
    name = found["target"]
    drawn = run.exhibit("shapes", target=name)

    def model_first(shape: str) -> list[Record]:
        return sorted(drawn.where(shape=shape), key=lambda record: record["condition"] != "model")

    for shape in dict.fromkeys([found["own"], "line", "circle"]):
        plots = [_readings_plot(record, legend, name) for record in model_first(shape)]
        note = "Each test row is placed by a probe that never saw its value. Mere clusters fall towards the middle."
        note += " The cosine that is read runs across, and the sine upwards." if shape == "circle" else ""
        yield View(figure(plots, [_ROW, _MEAN], 220, 2), note=note, choice=f"On a {shape}")
    plots = [
        planes.plane(_title(one, legend), _joined_means(one["components"], one["labels"], found["own"]), 1.25)
        for one in model_first(found["own"])
    ]
    note = "The two leading principal components of the values' mean states, which know nothing of their order."
    yield View(figure(plots, [_MEAN], 220, 2), note=note, choice="Principal components")
    rows = run.measured("shape", item=name, variant="unseen values")
    facets = [legend.facet("R² on unseen values", FINE, rows.each("source", {"line": "A line", "circle": "A circle"}))]
    note = "Each is at its own best site. Mere clusters give 0 or less."
    yield View(dots(facets), [table("The numbers", facets)], note, choice="Line or circle")
    yield from map(_scrambled_view, run.exhibit("scrambled", target=name))


def _harmonics_panel(run: RunView, legend: Legend, record: Record) -> Panel:
    name = record["target"]
    rows = run.measured("shape", item=name, variant="harmonics")
    facets = [legend.facet("R²", FINE, rows.along("harmonic"))]
    shown = curves(facets, "Harmonic")
    reading = (
        f"Harmonic h goes round h times for one turn of {name}. These scores are at {site_name(record['site'])}, and "
        "on values that the probe never saw if there are few. The study reads it on: "
        f"{', '.join(map(str, record['harmonics']))}."
    )
    views = [View(shown, [table("The numbers", facets, "Harmonic", aside=True)])] if len(rows) > 1 else []
    return Panel(f"harmonics-{name}", f"The circles of {name}", reading, views)


def _angles_panel(run: RunView, legend: Legend) -> Panel:
    rows = run.measured("shape", variant="angles", metric="angle")
    lines = {}
    for item in rows.distinct("item"):
        ranked = rows.where(item=item).along("dimensions")
        for rank, own in ranked.items():
            which = "" if len(ranked) == 1 else f", angle {rank:g}"
            lines[f"{item}, at {site_name(own.records[0]['site'])}{which}"] = own
    facets = [legend.facet("Angle, in degrees", ANGLE, lines, 90)]
    reading = (
        "The angle between the directions in which two variables move the states. Where they span several directions, "
        "these are the principal angles, from the smallest. A twin is shown if it holds both there."
    )
    return Panel("angles", "The angles between codes", reading, [View(dots(facets), [table("The numbers", facets)])])


def shape_section(run: RunView, legend: Legend) -> Section:
    panels = [
        Panel(
            f"shape-{one['target']}", f"The shape of {one['target']}", one["sentence"], _shape_views(run, legend, one)
        )
        for one in run.exhibit("shape found")
    ]
    panels += [_harmonics_panel(run, legend, record) for record in run.exhibit("circles")]
    opening = "A probe can learn a few values by heart, in any order. A shape shows in the values that it never saw."
    return Section(["shape"], "What shape it has", opening, [*panels, _angles_panel(run, legend)])


def _conditions_panel(name: str, rows: Rows) -> Panel:
    lines = {
        condition: {
            series: mark
            for source, series in _SOURCES.items()
            if (mark := rows.where(across=condition, source=source).mark())
        }
        for condition in rows.distinct("across")
    }
    facets = [Facet(*metric_of(rows.records[0]["metric"]), lines)]
    reading = f"Each condition is held out in turn. The probes read {site_name(rows.records[0]['site'])}."
    view = View(dots(facets), [table("The numbers", facets, "Held out")])
    return Panel(f"conditions-{name}", f"Reading {name} in other conditions", reading, [view])


def _steps_panel(run: RunView, record: Record) -> Panel:
    name = record["target"]
    rows = run.measured("transfer", item=name, variant="steps")
    title, scale = metric_of(rows.records[0]["metric"])
    grid = {
        f"Fitted at step {fitted:g}": {tested: own.mark() for tested, own in those.along("steps").items()}
        for fitted, those in rows.along("fitted_at").items()
    }
    shown = heatmaps({title: grid}, replace(scale, span=(0, 1)), "Tested at step")
    view = View(shown, note="A score under 0 has the colour of 0.")
    return Panel(f"steps-{name}", f"Reading {name} at other steps", record["sentence"], [view])


def transfer_section(run: RunView) -> Section:
    rows = Rows([row for row in run.measured("transfer", variant="conditions") if row["source"] in _SOURCES])
    panels = [_conditions_panel(name, rows.where(item=name)) for name in rows.distinct("item")]
    panels += [_steps_panel(run, record) for record in run.exhibit("over steps")]
    opening = "A probe is fitted in one place and tested in another."
    return Section(["transfer"], "Whether it holds elsewhere", opening, panels)


def geometry_answers(run: RunView, target: str, cards: Mapping[str, Card]) -> dict[str, Answer]:
    """Returns the summary's answers on the target's geometry, by question. `cards` are its claims, by kind."""
    answers = {}
    is_read = cards["decodable"].verdict == "supported"
    used = [one["harmonics"] for one in run.exhibit("circles", target=target) if one["harmonics"] != [1]]
    if used and is_read:
        circles = "Circles, at the harmonics" if len(used[0]) > 1 else "A circle, at the harmonic"
        headline = f"{circles} {', '.join(map(str, used[0]))}"
        answers[SHAPE] = Answer(target, "supported", headline, "Harmonic h goes round h times for one turn of it.")
    else:
        for found in run.exhibit("shape found", target=target):
            answers[SHAPE] = Answer(target, *_SHAPES[found["shape"]], found["sentence"])
    if card := cards.get("general"):
        answers[ELSEWHERE] = Answer(target, card.verdict, _GENERAL.get(card.verdict, "Not tested"), card.sentence)
    return answers
