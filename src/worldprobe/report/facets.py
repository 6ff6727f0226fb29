"""Numbers set side by side. One list of facets gives both a figure and its table, so the two cannot disagree."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from worldprobe.report.blocks import Cell, Line, Table
from worldprobe.report.rows import Mark
from worldprobe.report.styles import Scale, Series


@dataclass(frozen=True)
class Facet:
    """Each line has a label (a number, on a curve) and a mark for some of the series.

    `guide` is a value to rule. It is a dotted line, unless a `guide_look` gives it a name in the legend.
    """

    title: str
    scale: Scale
    lines: Mapping[Any, Mapping[Series, Mark]]
    guide: float | None = None
    guide_look: Series | None = None

    def marks(self, series: Series) -> dict[Any, Mark]:
        return {label: marks[series] for label, marks in self.lines.items() if series in marks}


def series_of(facets: Sequence[Facet]) -> list[Series]:
    """Returns the facets' series in order of appearance, with those of published numbers last."""
    published = {
        series: mark.row is None for facet in facets for line in facet.lines.values() for series, mark in line.items()
    }
    return sorted(published, key=published.__getitem__)


def label_text(label: str | float) -> str:
    return label if isinstance(label, str) else f"{label:,.10g}"


def _cell(mark: Mark | None, scale: Scale) -> Cell:
    return Cell(scale.value(mark), scale.interval(mark), mark.n, mark.row) if mark else Cell("")


def table(caption: str, facets: Sequence[Facet], corner: str = "", aside: bool = False) -> Table:
    columns = series_of(facets)
    groups = {
        facet.title: [
            Line(label_text(label), [_cell(marks.get(series), facet.scale) for series in columns])
            for label, marks in facet.lines.items()
        ]
        for facet in facets
        if facet.lines
    }
    return Table(caption, columns, groups, corner, aside=aside)


def word_table(caption: str, headings: Sequence[str], lines: Sequence[Sequence[str]], aside: bool = False) -> Table:
    body = [Line(label, [Cell(text) for text in texts]) for label, *texts in lines]
    return Table(caption, headings[1:], {"": body}, headings[0], words=True, aside=aside)
