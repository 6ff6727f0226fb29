"""Scenes of several objects: offsets by hops, moves, and true scenes beside decoded ones."""

from collections.abc import Sequence

from worldprobe.papers.spatial.figures.view import CONDITIONS, SIDE_STYLES, SpatialView, compared, facet, per_condition
from worldprobe.report import planes
from worldprobe.report.blocks import Panel, Section, View
from worldprobe.report.charts import curves, dots, figure
from worldprobe.report.facets import table
from worldprobe.report.legend import Legend
from worldprobe.report.rows import Rows
from worldprobe.report.styles import BLUE, FAINT, GREEN, INK, NUMBER, ORANGE, PINK, SHARE, SKY, Scale, Series

_HOPS = {"1": "1 hop", "2": "2 hops", "3": "3 hops", "4+": "4 or more", "2+": "2 or more"}
PLACES = {
    "statement": Series("Its name in a statement", GREEN, "diamond"),
    "mention": Series("A later mention", ORANGE, "square"),
    "end": Series("The end of the scene", PINK, "triangle-up"),
    "question": Series("A question", SKY, "triangle-down"),
    "examples": Series("A question after worked examples", BLUE, "circle"),
}
_STATES = {"still": "Scene {}", "moved": "Scene {}, moved"}
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "cross", "x")
# A step toward the viewer is drawn down and to the left, at a slant that no whole steps can mimic.
_DEPTH = (-0.45, -0.35)


def _hops(rows: Rows, layer: int) -> View:
    pooled = rows.where(dimensions=None)
    by_hops = facet("R² of the offset", NUMBER, pooled.each("hops", _HOPS), 0)
    kinds = rows.each("dimensions", {size: f"{size}-D scenes, 2 or more hops" for size in rows.distinct("dimensions")})
    rest = facet("R² of other groups of pairs", NUMBER, kinds | {"All pairs": pooled.where(hops="all")})
    return View(dots([by_hops]), [table("R² by hops", [by_hops, rest])])


def _search(source: SpatialView) -> list[View]:
    rows = source.measured("scenes", variant="places")
    views = []
    legend = Legend(PLACES | {"one_hop": CONDITIONS["one_hop"]}, {})
    for hops, choice in {"2+": "Never mentioned together", "1": "Stated: the positive control"}.items():
        own, baseline = (rows.where(hops=hops, condition=name) for name in ("model", "one_hop"))
        by_place = Rows([row | {"condition": row["tokens"]} for row in own])
        lines = {layer: here + baseline for layer, here in by_place.along("site").items()}
        facets = [legend.facet("R² of the offset", NUMBER, lines, 0)]
        best = source.exhibit("scene_places", hops=hops, is_best=True).one()
        note = f"Validation scenes chose layer {best['site']}: {PLACES[best['tokens']].name.lower()}." if best else ""
        views.append(View(curves(facets, "Layer"), [table("R² by layer", facets, "Layer")], note, choice=choice))
    return views


def _answers(rows: Rows) -> list[View]:
    return [
        compared(
            "Right answers",
            [facet("Right answers", SHARE, own.each("hops", _HOPS))],
            f"“{CONDITIONS['model'].name}” is the probe, which reads layer {own.records[0]['site']}.",
        ).at(choice=PLACES[place].name)
        for place in ("examples", "question")
        if (own := rows.where(tokens=place))
    ]


def _moves(rows: Rows, layer: int) -> View:
    fits = rows.where(metric="r2").each("item", {"new offset": "The new offset", "old offset": "The old offset"})
    facets = [
        facet("R² after the move", Scale(2, (0, 1)), fits, 0),
        facet("Steps followed", Scale(2, (0, 1)), {"For each step moved": rows.where(metric="share_followed")}, 1),
        facet("Moves read in the right direction", SHARE, {"Share of pairs": rows.where(metric="accuracy")}, 0.5),
    ]
    return compared("After a move", facets, columns=2)


def _flat(points: Sequence[Sequence[float]]) -> list[tuple[float, float]]:
    return [(round(x + _DEPTH[0] * z, 3), round(y + _DEPTH[1] * z, 3)) for x, y, z, *_ in points]


def _drawn(rows: Rows, layer: int) -> View:
    records = dict(per_condition(rows))
    scene = records["model"]
    objects = zip(scene["objects"], scene["moved"], strict=True)
    names = [f"{name} (moves)" if moved else name for name, moved in objects]
    key = [Series(name, SIDE_STYLES[at % 6][0], _SYMBOLS[at % 6]) for at, name in enumerate(names)]
    true = _flat(scene["true"])
    decoded = {CONDITIONS[name].name: _flat(record["decoded"]) for name, record in records.items()}
    half = 1.15 * planes.reach(true + decoded[CONDITIONS["model"].name])
    label = {"mode": "markers+text", "textposition": "top center", "textfont": {"size": 11, "color": INK}}
    marks = [
        planes.cloud(one, [at], 11, opacity=1, text=[name], **label)
        for one, at, name in zip(key, true, scene["objects"], strict=True)
    ]
    plots = [planes.plane("True scene", marks, half)]
    for title, places in decoded.items():
        traces = [planes.segment(one, other, FAINT) for one, other in zip(true, places, strict=True)]
        traces += [planes.cloud(one, [at], 11, opacity=1) for one, at in zip(key, places, strict=True)]
        plots.append(planes.plane(f"Decoded: {title.lower()}", traces, max(half, planes.reach(places))))
    return View(figure(plots, key, 140), note=f"“{scene['text']}”")


def scenes_section(source: SpatialView) -> Section:
    rows = source.measured("scenes")
    drawn = source.exhibit("scenes")
    panels = [
        Panel(
            "places",
            "Where is the scene?",
            "Every layer is probed at each place. A map of the scene would lie above the one-hop baseline for objects "
            "that are never mentioned together. Where even stated offsets are not read, a low score says little.",
            _search(source),
        ),
        Panel(
            "scene-answers",
            "The model's own answers, beside the probe's",
            "An answer is right if its relation holds along its own axis, so distant objects have more right answers. "
            "A probe answers with the axis on which it reads the longest offset.",
            _answers(source.measured("scenes", variant="answers")),
        ),
        Panel(
            "hops",
            "Offsets by hops, where the objects are named again",
            "An R² of 1 is perfect and 0 is no better than a constant; past one hop, the model has to beat the "
            "one-hop baseline.",
            source.by_layer(rows.where(variant="still"), _hops),
        ),
        Panel(
            "moves",
            "Does the decoded position follow a move?",
            "The probe saw no move in training; if the model updates the scene, the new offset fits better than "
            "the old one.",
            source.by_layer(rows.where(variant="moved"), _moves),
        ),
        Panel(
            "scenes-drawn",
            "True scenes beside decoded ones",
            "A grey line joins each decoded object to its true place, so shorter is better; a third axis is drawn "
            "down and to the left.",
            [
                view
                for number, scene in enumerate(drawn.distinct("scene"), start=1)
                for state, name in _STATES.items()
                for view in source.by_layer(drawn.where(scene=scene, state=state), _drawn, name.format(number))
            ],
        ),
    ]
    opening = (
        "Up to six objects are placed one step at a time, in shuffled order. A probe reads the offset between two "
        "objects: from the difference of their states, or from one state at the end of the scene or of a question. "
        "Objects two or more hops apart were never mentioned together. The paper defines such a world, and does not "
        "test it."
    )
    return Section(["scenes"], "Whole scenes", opening, panels)
