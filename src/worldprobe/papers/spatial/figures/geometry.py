"""Opposite and orthogonal pairs of relations."""

from functools import partial

from worldprobe.papers.spatial.figures.published import LLAMA_3B, PAIRS, PCA_DIMENSIONS, alignments
from worldprobe.papers.spatial.figures.view import (
    CONDITIONS,
    SpatialView,
    compared,
    facet,
    items,
    per_condition,
    spaced,
)
from worldprobe.report import planes
from worldprobe.report.blocks import Panel, Section, View
from worldprobe.report.charts import dots, figure
from worldprobe.report.facets import Facet, table
from worldprobe.report.rows import Rows
from worldprobe.report.styles import ANGLE, COSINE, NUMBER, SHARE

_DIRECTIONS = {
    "Paper's probe": {"variant": "paper", "source": "softmax"},
    "Least squares": {"variant": "paper", "source": "least_squares"},
    "Authors' code": {"variant": "code", "source": "softmax"},
    "Ridge, test objects": {"variant": "held_out", "source": "ridge"},
    "Class means, test objects": {"variant": "held_out", "source": "means"},
}
_MEAN_SIZE = "Mean size, all pairs"
_SCORES = {
    "frame_margin": "The verdicts' score",
    "frame_score": "True pairing, after PCA",
    "wrong_pairing_score": "Best wrong pairing, after PCA",
}


def _pair_facets(source: SpatialView, rows: Rows, share: float, metric: str, guide: float) -> list[Facet]:
    facets = []
    for dimensions in [None, *sorted(rows.distinct("dimensions"))]:
        title = f"{dimensions}-D PCA" if dimensions else "Full space"
        here = rows.where(dimensions=dimensions)
        paper = {}
        # Class means are not what the paper measured.
        for model in () if here.where(source="means") else source.if_papers(PAIRS) or ():
            if dimensions in (None, PCA_DIMENSIONS[model]):
                series, marks = alignments(model, PAIRS[model], share, "pca" if dimensions else "raw", metric)
                paper[series] = {spaced(item): mark for item, mark in marks.items()}
        lines = items(here.where(metric=metric) + here.where(metric=f"absolute_{metric}"), _MEAN_SIZE)
        facets.append(facet(title, COSINE if metric == "cosine" else ANGLE, lines, guide, paper))
    return facets


def _pairs(source: SpatialView, experiment: str, ideal: float, drawn: list[str] | None = None) -> list[View]:
    """`drawn` limits the figure to some lines. The tables have them all."""

    def view(rows: Rows, layer: int) -> View:
        cosines, angles = (
            _pair_facets(source, rows, layer / source.depth, metric, ideal) for metric in ("cosine", "angle")
        )
        shown = [
            Facet(one.title, one.scale, {k: v for k, v in one.lines.items() if not drawn or k in drawn}, one.guide)
            for one in cosines
        ]
        scores = table("Score as axes", [facet("", NUMBER, rows.each("metric", _SCORES))], aside=True)
        return View(dots(shown), [table("Cosines", cosines), table("Angles", angles), scores])

    rows = source.measured(experiment)
    return [one for name, labels in _DIRECTIONS.items() for one in source.by_layer(rows.where(**labels), view, name)]


def _weights_and_means(rows: Rows, layer: int) -> View:
    kinds = rows.each("source", {"ridge": "Probe weights", "means": "Class means"})
    facets = [
        facet(f"{name}: opposition in the full space", COSINE, items(own.where(space="raw", metric="cosine"), ""), 1)
        for name, own in kinds.items()
    ]
    facets += [facet(f"{name}: score as axes", NUMBER, own.each("metric", _SCORES), 1) for name, own in kinds.items()]
    note = (
        "A pairing's score is its worst opposition, less the largest cosine between two axes, so opposed, "
        "orthogonal axes score 1. The verdicts' score is the true pairing's lead, at least 0, times the share of "
        "variance that the PCA keeps; the verdicts use the weights', at the layer that they name. Both kinds of "
        "direction are fitted on the test objects."
    )
    return compared("Weights and means", facets, note, columns=2)


def _in_the_plane(source: SpatialView, rows: Rows, layer: int) -> View:
    plots = [
        planes.plane(CONDITIONS[name].name, list(map(planes.spoke, source.sides, record["points"])), 1.15)
        for name, record in per_condition(rows)
    ]
    return View(figure(plots, source.sides[:4], 140, 5))


def _boundaries(source: SpatialView, rows: Rows, layer: int) -> View:
    plots = []
    for name, record in per_condition(rows):
        vectors = record["vectors"]
        points = record["points"]
        half = planes.reach(vectors + points)
        traces = []
        for number, side in enumerate(source.sides[: len(vectors)]):
            own = [point for point, label in zip(points, record["labels"], strict=True) if label == number]
            traces.append(planes.cloud(side, own))
        for one in range(0, len(vectors), 2):
            traces += planes.bisector(vectors[one], vectors[one + 1], 3 * half, source.sides[one].colour)
        plots.append(planes.plane(CONDITIONS[name].name, traces, half))
    accuracy = items(source.measured("inverse", metric="boundary_accuracy", site=layer), "")
    tables = [table("Sentences on their own side of the line", [facet("", SHARE, accuracy)])]
    note = f"The paper draws these lines for {LLAMA_3B.name} at layer 24 (Figure 8), and gives no accuracy."
    return View(figure(plots, source.sides[:4], 140, 5), tables, source.if_papers(note) or "")


def geometry_section(source: SpatialView) -> Section:
    flat = source.exhibit("vectors", dimensions=2)
    names = source.relations
    published_pairs = [*(spaced(f"{one}/{other}") for one, other in zip(names, names[2:4], strict=False)), _MEAN_SIZE]
    panels = [
        Panel(
            "opposites",
            "Are opposites opposed?",
            "Each dot is the cosine between one direction and the negative of its opposite, so 1 is exactly opposed; "
            "a PCA of so few vectors can push any pair toward 1.",
            _pairs(source, "inverse", 1),
        ),
        Panel(
            "right-angles",
            "Are the axes at right angles?",
            "Each dot is the cosine between directions on different axes, so 0 is a right angle.",
            _pairs(source, "orthogonal", 0, published_pairs),
        ),
        Panel(
            "means",
            "Probe weights beside class means",
            "Where the weights are opposed and the means are not, the opposition comes from the probe, which must "
            "tell two similar words apart.",
            source.by_layer(source.measured("inverse", variant="held_out"), _weights_and_means),
        ),
        Panel(
            "plane",
            "Four directions in their plane",
            "Two opposed, orthogonal axes make a cross, at any tilt.",
            [
                view
                for name, labels in _DIRECTIONS.items()
                for view in source.by_layer(flat.where(**labels), partial(_in_the_plane, source), name)
            ],
        ),
        Panel(
            "boundaries",
            "Decision boundaries",
            "Each point is a test sentence in the plane of the paper's probe, and each dashed line should part one "
            "pair of opposites.",
            source.by_layer(source.exhibit("boundaries"), partial(_boundaries, source)),
        ),
    ]
    opening = (
        "Each relation has a direction: the probe's weights for it, or the mean state of its sentences. In a map, "
        "opposites point opposite ways and the axes meet at right angles. Only directions fitted on the test objects "
        "have intervals."
    ) + (source.if_papers(" The paper's numbers are from its Tables 1, 6 and 7.") or "")
    return Section(["inverse", "orthogonal"], "Opposites and right angles", opening, panels)
