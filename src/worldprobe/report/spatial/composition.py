"""Composed relations, set against the sums of their parts."""

from functools import partial
from typing import NamedTuple

from worldprobe.report import planes
from worldprobe.report.blocks import Panel, Section, View
from worldprobe.report.charts import dots, figure
from worldprobe.report.facets import Facet, table
from worldprobe.report.rows import Rows
from worldprobe.report.spatial.published import COMPOSITION, LLAMA_3B, alignments
from worldprobe.report.spatial.source import (
    CONDITIONS,
    SIDE_STYLES,
    Source,
    compared,
    facet,
    items,
    per_condition,
    spaced,
)
from worldprobe.report.styles import ANGLE, COSINE, NUMBER, SHARE, Series


class _Variant(NamedTuple):
    name: str
    dimensions: int
    note: str

    def of(self, rows: Rows) -> Rows:
        return rows.where(variant=self.name, dimensions=self.dimensions)


_SPELLED_OUT = "“Diagonally above and to the left of” against “above” plus “left”, by centred mean states."
_VARIANTS = {
    "Paper, 2-D": _Variant("paper", 2, _SPELLED_OUT),
    "Paper, 3-D": _Variant("paper", 3, _SPELLED_OUT),
    "Northwest = above + left": _Variant("opaque", 2, "“Northwest of” shares no word with “above” or “left”."),
    "Northwest = north + west": _Variant("compass", 2, "“Northwest of” against “north of” plus “west of”."),
    "Authors' code": _Variant("code", 2, "The weights of one eight-way probe, with the PCA refitted on all eight."),
}
_SPACES = {"raw": "Full space", "pca": "After PCA"}
_SCALES = {"cosine": COSINE, "angle": ANGLE, "distance": NUMBER}
_MEAN = "Mean"


def _scores(source: Source, variant: _Variant, rows: Rows, layer: int) -> View:
    def facets(metric: str) -> list[Facet]:
        made = []
        for space, title in _SPACES.items():
            series, marks = alignments(LLAMA_3B, COMPOSITION[variant.dimensions], layer / source.depth, space, metric)
            paper = {series: {_MEAN if item == "all" else spaced(item): mark for item, mark in marks.items()}}
            lines = items(rows.where(space=space, metric=metric), _MEAN)
            made.append(facet(title, _SCALES[metric], lines, 1, paper if variant.name in ("paper", "code") else None))
        return made

    cosines, distances = facets("cosine"), table("Distances, each in its own model's units", facets("distance"))
    return View(dots(cosines), [table("Cosines", cosines), table("Angles", facets("angle")), distances], variant.note)


def _wrong_sums(rows: Rows, layer: int) -> View:
    def lines(metric: str) -> dict[str, Rows]:
        return {name: variant.of(rows).where(metric=metric) for name, variant in _VARIANTS.items()}

    facets = [
        facet("Cosine with the right sum", COSINE, lines("cosine")),
        facet("Cosine with the best wrong sum", COSINE, lines("wrong_cosine")),
        facet("Phrases nearest the right sum", SHARE, lines("identified")),
    ]
    return compared("Right and wrong sums", facets)


def _drawn(rows: Rows, layer: int) -> View:
    plots, key = [], []
    for name, record in per_condition(rows):
        key = [
            Series(spaced(item), style[0], "circle") for item, style in zip(record["items"], SIDE_STYLES, strict=False)
        ]
        traces = [planes.spoke(one, tip, "dot", hollow=True) for one, tip in zip(key, record["sums"], strict=True)]
        traces += map(planes.spoke, key, record["composed"])
        plots.append(planes.plane(CONDITIONS[name].name, traces, planes.reach(record["sums"] + record["composed"])))
    return View(figure(plots, key, 140, 5))


def composition_section(source: Source) -> Section:
    rows, flat = source.measured("compose"), source.exhibit("sums", dimensions=2)
    panels = [
        Panel(
            "sums",
            "Is a diagonal the sum of its parts?",
            "Each dot is the cosine between a composed phrase and the sum of its two parts, so 1 is a perfect match.",
            [
                view
                for name, variant in _VARIANTS.items()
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
                for view in source.by_layer(rows.where(space=space, item="all"), _wrong_sums, _SPACES[space])
            ],
        ),
        Panel(
            "sums-drawn",
            "Phrases and sums in the plane",
            "Each solid line is a composed phrase, and should point the same way as the dotted sum of its colour.",
            [view for name, variant in _VARIANTS.items() for view in source.by_layer(variant.of(flat), _drawn, name)],
        ),
    ]
    opening = (
        "If relations are vectors, a diagonal should be the sum of two of them. The paper's phrases (Tables 2, 3 and "
        "5) contain both parts as words, so adding word vectors passes too. “Northwest” against “above” and “left” "
        "has no such shortcut."
    )
    return Section(["compose"], "Composition", opening, panels)
