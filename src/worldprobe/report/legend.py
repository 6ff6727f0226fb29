"""The look of each condition, and its numbers set side by side."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import cycle
from typing import Any

from worldprobe.report.facets import Facet
from worldprobe.report.prose import sentence_case
from worldprobe.report.rows import Mark, Record, Rows
from worldprobe.report.styles import (
    BLUE,
    GREEN,
    GREY,
    INDIGO,
    INK,
    ORANGE,
    PALETTE,
    PINK,
    RED,
    SHAPES,
    SKY,
    SLATE,
    Scale,
    Series,
)
from worldprobe.report.view import Controls

_USUAL = {
    "model": Series("Model", BLUE, "circle", "solid", "The model under study. Probes are linear unless marked."),
    "untrained": Series(
        "Untrained", ORANGE, "square", "dash", "The same network with random weights: what needs no learning."
    ),
    "embeddings": Series(
        "Embeddings", GREEN, "diamond", "dot", "The mean of the model's input embeddings: words without their order."
    ),
    "inputs": Series(
        "Inputs", INDIGO, "triangle-up", "dot", "The inputs so far, with no network: what needs no model."
    ),
    "outputs": Series("Outputs", PINK, "triangle-down", "dashdot", "The network's outputs, with their softmax."),
    "shuffled": Series("Shuffled labels", GREY, "x", "longdash", "The model, fitted to other rows' targets."),
    "random": Series("Random", RED, "cross", "dash", "The same intervention, as large but in random directions."),
    "nothing held": Series(
        "Nothing held", SKY, "circle-open", "dot", "The same edit, with no other target held fixed."
    ),
    "unedited": Series("Unedited", INK, "star", "solid", "The model, with no intervention."),
    "constant": Series("Constant", SLATE, "hourglass", "dot", "The best output that is the same for all examples."),
}
_USUAL_ROLES = {
    "untrained": "twin",
    "embeddings": "inputs",
    "inputs": "inputs",
    "outputs": "outputs",
    "shuffled": "null",
}
_MEANINGS = {
    "inputs": "Features that need no network.",
    "outputs": "What the network gives out.",
    "null": "The model, with its states and the targets paired in another way.",
    None: "The study's own.",
}
_NONLINEAR = Series(
    "Model, non-linear", SKY, "hexagon", "dot", "The linear probe, with non-linear fits of what it leaves added."
)
MLP = Series("Model, MLP", SKY, "circle-open", "dot", "A probe with one hidden layer, on the model.")


def usual(condition: str, **changes: str) -> Series:
    """Returns the look of a condition that studies share, perhaps with another `name` or `meaning`."""
    return replace(_USUAL[condition], **changes)


def _is_usual(condition: str, controls: Controls) -> bool:
    """A control has the look of a standard one only if it has that role too."""
    if condition not in controls:
        return condition in _USUAL
    return condition in _USUAL_ROLES and controls.role(condition) == _USUAL_ROLES[condition]


class Legend:
    """A series for each of the `conditions`, and for the `probes` that stand apart, by (condition, probe)."""

    def __init__(self, conditions: Mapping[str, Series], probes: Mapping[tuple[str, str], Series]) -> None:
        self.conditions = conditions
        self.probes = probes

    @classmethod
    def of(cls, rows: Rows, controls: Controls) -> "Legend":
        """Gives the standard conditions their usual looks, and a new look to each other condition and probe."""
        names = [name for name in rows.distinct("condition") if not _is_usual(name, controls)]
        looks = zip(names, cycle(PALETTE[7:] + PALETTE[2:6]), cycle(list(SHAPES)[3:]))
        own = {}
        for name, colour, symbol in looks:
            role = controls.role(name)
            title = sentence_case(name) if role else str(name)
            if role == "twin":
                own[name] = usual("untrained", name=title, symbol=symbol)
            else:
                own[name] = Series(title, colour, symbol, "dashdot", _MEANINGS[role])
        every = _USUAL | own
        # The twins stand together, after the model.
        first = {name: every[name] for name in ("model", *controls.with_role("twin")) if name in every}
        conditions = first | every
        probes = {("model", "mlp"): MLP, ("model", "nonlinear"): _NONLINEAR}
        for name, series in conditions.items():
            for probe, symbol in zip(rows.where(condition=name).distinct("probe")[1:], cycle(list(SHAPES)[3:])):
                probes.setdefault((name, probe), replace(series, name=f"{series.name}, {probe}", symbol=symbol))
        return cls(conditions, probes)

    def grouped(self, rows: Rows) -> dict[Series, Rows]:
        groups: dict[Series | None, list[Record]] = defaultdict(list)
        for row in rows:
            own = self.probes.get((row["condition"], row.get("probe", "")))
            groups[own or self.conditions.get(row["condition"])].append(row)
        return {one: Rows(groups[one]) for one in (*self.conditions.values(), *self.probes.values()) if one in groups}

    def key(self, rows: Rows) -> list[Series]:
        return list(self.grouped(rows))

    def marks(self, rows: Rows) -> dict[Series, Mark]:
        return {series: mark for series, own in self.grouped(rows).items() if (mark := own.mark())}

    def facet(
        self,
        title: str,
        scale: Scale,
        lines: Mapping[Any, Rows],
        guide: float | None = None,
        guide_look: Series | None = None,
    ) -> Facet:
        """Sets each line's conditions side by side. Lines that were not measured are left out."""
        marks = {label: found for label, rows in lines.items() if (found := self.marks(rows))}
        return Facet(title, scale, marks, guide, guide_look)
