"""A spatial run as the sections see it, and the look of its conditions and relations."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any, TypeVar

from worldprobe.report.blocks import View
from worldprobe.report.charts import dots
from worldprobe.report.facets import Facet, table
from worldprobe.report.legend import Legend, usual
from worldprobe.report.rows import Mark, Record, Rows
from worldprobe.report.styles import BROWN, INDIGO, PINK, RED, SKY, SLATE, Scale, Series
from worldprobe.report.view import RunView
from worldprobe.store.folder import Run

T = TypeVar("T")

CONDITIONS = {
    "model": usual("model", meaning="The model under study."),
    "untrained": usual("untrained"),
    "embeddings": usual("embeddings", name="Bag of words"),
    "antonyms": Series(
        "Antonyms",
        PINK,
        "triangle-up",
        "dashdot",
        "The model, on opposites of another kind, under the relations' labels.",
    ),
    "shuffled": usual("shuffled", meaning="The model's states, permuted among the sentences."),
    "random": usual("random", meaning="The same in random directions. In steering, it chooses its own setting."),
    "random_matched": Series(
        "Random, as strong", RED, "x", "dot", "Steering in random directions, at the model's own layer and strength."
    ),
    "answer_word": Series(
        "Answer word", SKY, "triangle-down", "dot", "Steering along the answer word's output direction, and no more."
    ),
    "unsteered": Series("Unsteered", SLATE, "circle-open", "dot", "The same questions, with nothing added."),
    "unedited": Series("Unedited", SLATE, "circle-open", "dot", "The same questions, with nothing edited or erased."),
    "guess": Series("Guessing", SLATE, "circle-open", "dot", "A relation that is picked at random."),
    "one_hop": Series(
        "One-hop baseline", BROWN, "hexagon", "dash", "Each object holds only the sum of what was said about it."
    ),
}
OWN_ANSWERS = Series("Model's own answers", INDIGO, "hourglass", "dash", "What the model writes, with no probe.")
LEGEND = Legend(CONDITIONS, {("model", "answers"): OWN_ANSWERS})

# From Paul Tol's palettes, dark against light within each pair of opposites.
SIDE_STYLES = (
    ("#332288", "triangle-up"),
    ("#5fb0e0", "triangle-down"),
    ("#882255", "triangle-left"),
    ("#d9a521", "triangle-right"),
    ("#117733", "circle"),
    ("#e58a9a", "square"),
)

Published = Mapping[Series, Mapping[str, Mark]]
"""For each of the paper's models and layers, its number for some of a facet's lines."""


class SpatialView(RunView):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.layers: list[int] = sorted(run.record["settings"]["layers"])
        self.depth: int = run.record["model"]["depth"]
        self.phrases: dict[str, dict[str, str]] = run.record["phrases"]
        self.relations = list(self.phrases["space"])
        self.sides = [Series(name, *style) for name, style in zip(self.relations, cycle(SIDE_STYLES))]
        self.world: dict[str, Any] = run.record["world"]
        self.axes = len(self.relations) // 2
        self.chance = 1 / len(self.relations)

    def quoted(self, sentence: str) -> str:
        """One of the world's sample sentences, without its full stop."""
        return f"“{self.world[sentence][:-1].rstrip()}”"

    def if_papers(self, shown: T) -> T | None:
        """The paper's numbers and remarks belong beside its own world only."""
        return shown if self.world["is_papers"] else None

    def by_layer(self, rows: Rows, view: Callable[[Rows, int], View], choice: str | None = None) -> list[View]:
        """A view of each layer's rows."""
        return [view(here, layer).at(layer, choice) for layer in self.layers if (here := rows.where(site=layer))]

    def sides_in(self, condition: str) -> list[Series]:
        """The relations under the words that this condition reads."""
        if condition != "antonyms":
            return self.sides
        return [replace(side, name=self.phrases["antonyms"][side.name]) for side in self.sides]


def per_condition(rows: Rows) -> Iterator[tuple[str, Record]]:
    """The one record of each condition that has any."""
    for name in CONDITIONS:
        if record := rows.where(condition=name).one():
            yield name, record


def facet(
    title: str, scale: Scale, lines: Mapping[Any, Rows], guide: float | None = None, paper: Published | None = None
) -> Facet:
    """Each line's conditions side by side, and then the paper. Lines that were not measured are left out."""
    marks = {label: dict(found) for label, found in LEGEND.facet(title, scale, lines).lines.items()}
    for series, numbers in (paper or {}).items():
        for label in marks.keys() & numbers.keys():
            marks[label][series] = numbers[label]
    return Facet(title, scale, marks, guide)


def compared(caption: str, facets: Sequence[Facet], note: str = "", columns: int = 3) -> View:
    """The usual view: dots, and the same numbers as a table."""
    return View(dots(facets, columns), [table(caption, facets)], note)


def spaced(item: str) -> str:
    """A pair or a sum of relations, as a label."""
    return item.replace("/", " / ").replace("+", " + ")


def items(rows: Rows, whole: str) -> dict[str, Rows]:
    """A line for each item, with "all" last and called `whole`."""
    return rows.each("item", {item: spaced(item) for item in rows.distinct("item") if item != "all"} | {"all": whole})
