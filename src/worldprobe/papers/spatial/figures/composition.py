"""Composed relations, set against the sums of their parts."""

from functools import partial
from typing import NamedTuple

from worldprobe.papers.spatial.figures.published import COMPOSITION, LLAMA_3B, alignments
from worldprobe.papers.spatial.figures.view import (
    CONDITIONS,
    SIDE_STYLES,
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
from worldprobe.report.styles import ANGLE, COSINE, NUMBER, SHARE, Series


class _Variant(NamedTuple):
    name: str
    dimensions: int
    note: str

    def of(self, rows: Rows) -> Rows:
        return rows.where(variant=self.name, dimensions=self.dimensions)


_SPACES = {"raw": "Full space", "pca": "After PCA"}
_SCALES = {"cosine": COSINE, "angle": ANGLE, "distance": NUMBER}
_MEAN = "Mean"


def _variants(source: SpatialView) -> dict[str, _Variant]:
    world = source.world
    one, _, other, *_ = [*source.relations, ""]
    spelled_out = f"“{world['composite']}” against “{one}” plus “{other}”, by centred mean states."
    variants = {f"Paper, {size}-D": _Variant("paper", size, spelled_out) for size in sorted({2, 3, source.axes})}
    if diagonals := world["diagonals"]:
        variants["One word for a diagonal"] = _Variant("opaque", 2, f"“{diagonals[0]}” against “{one}” plus “{other}”.")
    if parts := world["diagonal_parts"]:
        note = f"“{diagonals[0]}” against “{parts[0]}” plus “{parts[2]}”."
        variants["One word, and its own parts"] = _Variant("compass", 2, note)
    note = "The weights of one eight-way probe, with the PCA refitted on all eight."
    if not source.measured("compose", variant="code_as_published"):  # In a run of format 1, `code` is as published.
        return variants | {"Authors' code": _Variant("code", 2, note)}
    mended = f"{note} It is trained to convergence, and diagonals and plain relations are centred apart."
    artefact = f"{note} It is stopped after 100 steps and centred as a whole, so even exact sums can score below 0."
    return variants | {
        "Authors' probe, converged": _Variant("code", 2, mended),
        "Authors' code": _Variant("code_as_published", 2, artefact),
    }


def _scores(source: SpatialView, variant: _Variant, rows: Rows, layer: int) -> View:
    def facets(metric: str) -> list[Facet]:
        made = []
        for space, title in _SPACES.items():
            paper = {}
            if source.if_papers(variant.name in ("paper", "code", "code_as_published")):
                theirs = COMPOSITION[variant.dimensions]
                series, marks = alignments(LLAMA_3B, theirs, layer / source.depth, space, metric)
                paper[series] = {_MEAN if item == "all" else spaced(item): mark for item, mark in marks.items()}
            lines = items(rows.where(space=space, metric=metric), _MEAN)
            made.append(facet(title, _SCALES[metric], lines, 1, paper))
        return made

    cosines = facets("cosine")
    distances = table("Distances, each in its own model's units", facets("distance"))
    return View(dots(cosines), [table("Cosines", cosines), table("Angles", facets("angle")), distances], variant.note)


def _wrong_sums(variants: dict[str, _Variant], rows: Rows, layer: int) -> View:
    def lines(metric: str) -> dict[str, Rows]:
        return {name: variant.of(rows).where(metric=metric) for name, variant in variants.items()}

    facets = [
        facet("Cosine with the right sum", COSINE, lines("cosine")),
        facet("Cosine with the best wrong sum", COSINE, lines("wrong_cosine")),
        facet("Phrases nearest the right sum", SHARE, lines("identified")),
    ]
    return compared("Right and wrong sums", facets)


def _drawn(rows: Rows, layer: int) -> View:
    plots = []
    key = []
    for name, record in per_condition(rows):
        key = [
            Series(spaced(item), style[0], "circle") for item, style in zip(record["items"], SIDE_STYLES, strict=False)
        ]
        traces = [planes.spoke(one, tip, "dot", hollow=True) for one, tip in zip(key, record["sums"], strict=True)]
        traces += map(planes.spoke, key, record["composed"])
        plots.append(planes.plane(CONDITIONS[name].name, traces, planes.reach(record["sums"] + record["composed"])))
    return View(figure(plots, key, 140, 5))


def composition_section(source: SpatialView) -> Section:
    rows = source.measured("compose")
    flat = source.exhibit("sums", dimensions=2)
    variants = _variants(source)
    panels = [
        Panel(
            "sums",
            "Is a diagonal the sum of its parts?",
            "Each dot is the cosine between a composed phrase and the sum of its two parts, so 1 is a perfect match.",
            [
                view
                for name, variant in variants.items()
                for view in source.by_layer(variant.of(rows), partial(_scores, source, variant), name)
            ],
        ),
        Panel(
            "wrong-sums",
            "Against the wrong sums",
            "A high cosine counts only if the right sum beats every wrong one.",
            [
                view
                for space in ("pca", "raw")
                for view in source.by_layer(
                    rows.where(space=space, item="all"), partial(_wrong_sums, variants), _SPACES[space]
                )
            ],
        ),
        Panel(
            "sums-drawn",
            "Phrases and sums in the plane",
            "Each solid line is a composed phrase, and should point the same way as the dotted sum of its colour.",
            [view for name, variant in variants.items() for view in source.by_layer(variant.of(flat), _drawn, name)],
        ),
    ]
    opening = (
        "If relations are vectors, a diagonal should be the sum of two of them. The paper's phrases (Tables 2, 3 and "
        "5) contain both parts as words, so adding word vectors passes too. A single word for a diagonal has no such "
        "shortcut, unless it is made of its parts."
    )
    return Section(["compose"], "Composition", opening, panels)
