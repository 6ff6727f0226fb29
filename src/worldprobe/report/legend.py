"""The look of each condition, and its numbers set side by side."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import cycle
from typing import Any

from worldprobe.report.facets import Facet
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
    "unedited": Series("Unedited", INK, "star", "solid", "The model, with no intervention."),
    "constant": Series("Constant", SLATE, "hourglass", "dot", "The best output that is the same for all examples."),
}
_NONLINEAR = Series(
    "Model, non-linear", SKY, "hexagon", "dot", "The linear probe, with non-linear fits of what it leaves added."
)
MLP = Series("Model, MLP", SKY, "circle-open", "dot", "A probe with one hidden layer, on the model.")


def usual(condition: str, **changes: str) -> Series:
    """A condition that studies share, perhaps under another `name` or `meaning`."""
    return replace(_USUAL[condition], **changes)


class Legend:
    """A series for each of the `conditions`, and for the `probes` that stand apart, by (condition, probe)."""

    def __init__(self, conditions: Mapping[str, Series], probes: Mapping[tuple[str, str], Series]) -> None:
        self.conditions, self.probes = conditions, probes

    @classmethod
    def of(cls, rows: Rows) -> "Legend":
        """The usual looks, and a new one for each condition and further probe of the study's own."""
        names = [name for name in rows.distinct("condition") if name not in _USUAL]
        looks = zip(names, cycle(PALETTE[7:] + PALETTE[2:6]), cycle(list(SHAPES)[3:]))
        own = {name: Series(str(name), colour, symbol, "dashdot", "The study's own.") for name, colour, symbol in looks}
        for name, series in own.items():
            if re.fullmatch(r"untrained \d+", str(name)):
                own[name] = usual(
                    "untrained", name=name.capitalize(), symbol=series.symbol, meaning="Another draw of it."
                )
            elif str(name).startswith("baseline "):
                own[name] = replace(
                    series, name=f"Baseline{name.removeprefix('baseline')}", meaning="Features that you gave."
                )
        # The further twins stand beside the first.
        first = {name: _USUAL[name] for name in ("model", "untrained")}
        twins = {name: series for name, series in own.items() if series.colour == ORANGE}
        conditions, probes = first | twins | _USUAL | own, {("model", "mlp"): MLP, ("model", "nonlinear"): _NONLINEAR}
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

    def facet(self, title: str, scale: Scale, lines: Mapping[Any, Rows], guide: float | None = None) -> Facet:
        """Each line's conditions side by side. Lines that were not measured are left out."""
        return Facet(
            title, scale, {label: found for label, rows in lines.items() if (found := self.marks(rows))}, guide
        )
