"""A figure of measurements, described once and drawn twice: at each checkpoint, and as curves across them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from worldprobe.papers.agent.figures.view import AGENT
from worldprobe.report.blocks import Panel, View
from worldprobe.report.charts import curves, dots
from worldprobe.report.facets import Facet, label_text, table
from worldprobe.report.rows import Rows
from worldprobe.report.styles import Series, distinct_series
from worldprobe.report.view import RunView, at_step

Facets = Callable[[Rows], list[Facet]]


@dataclass(frozen=True)
class Chart:
    """One figure, whose `choices` each turn the `rows` into facets.

    With `across`, the facets are curves over numbers of that name, on a logarithmic axis if they are `doubling`. `own`
    are the series that training changes, and so those that are drawn across the checkpoints.
    """

    name: str
    title: str
    reading: str
    rows: Rows
    choices: Mapping[str, Facets]
    across: str | None = None
    doubling: bool = False
    own: Sequence[Series] = (AGENT,)
    note: str = ""
    columns: int = 3

    def panel(self, source: RunView) -> Panel:
        def view(facets_of: Facets, rows: Rows) -> View:
            facets = facets_of(rows)
            figure = (
                curves(facets, self.across, logarithmic=self.doubling) if self.across else dots(facets, self.columns)
            )
            return View(figure, [table("The numbers", facets, self.across or "")], self.note)

        views = [source.by_step(self.rows, partial(view, facets), choice) for choice, facets in self.choices.items()]
        return Panel(self.name, self.title, self.reading, [one for each in views for one in each])

    def training_panel(self, source: RunView) -> Panel:
        views = []
        for choice, facets_of in self.choices.items():
            by_step = [facets_of(at_step(self.rows, step)) for step in source.steps]
            facets = [
                self._over_training(dict(zip(source.steps, alike, strict=True)), series)
                for alike in zip(*by_step, strict=True)
                for series in self.own
            ]
            tables = [table("The numbers", facets, "Training step", aside=True)]
            views.append(View(curves(facets, "Training step"), tables, choice=choice))
        return Panel(f"training-{self.name}", self.title, "Each curve is one line of the figure of this name.", views)

    def _over_training(self, by_step: Mapping[int, Facet], series: Series) -> Facet:
        last = by_step[max(by_step)]
        labels = dict.fromkeys(label for facet in by_step.values() for label in facet.marks(series))
        names = (f"{self.across}: {label_text(label)}" if self.across else label for label in labels)
        looks = dict(zip(labels, distinct_series(names), strict=True))
        lines = {
            step: {looks[label]: mark for label, mark in marks.items()}
            for step, facet in by_step.items()
            if (marks := facet.marks(series))
        }
        return Facet(last.title if series == AGENT else f"{last.title} ({series.name})", last.scale, lines, last.guide)


Part = Chart | Panel


@dataclass(frozen=True)
class Topic:
    """A section whose charts are not yet drawn."""

    experiment: str
    title: str
    opening: str
    parts: Sequence[Part]
