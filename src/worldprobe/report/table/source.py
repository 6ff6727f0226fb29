"""A table run as the sections see it, and the look of its probes."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from worldprobe.report.facets import Facet
from worldprobe.report.rows import Mark, Rows
from worldprobe.report.source import RunSource
from worldprobe.report.styles import BLUE, GREEN, GREY, ORANGE, SKY, Scale, Series
from worldprobe.runs.folder import Run

PROBES = {
    ("model", "ridge"): Series("Model", BLUE, "circle", "solid", "A ridge probe on the model under study."),
    ("model", "mlp"): Series("Model, MLP", SKY, "circle-open", "dot", "A probe with one hidden layer, on the model."),
    ("untrained", "ridge"): Series("Untrained", ORANGE, "square", "dash", "The same network with random weights."),
    ("embeddings", "ridge"): Series(
        "Embeddings", GREEN, "diamond", "dot", "The mean input embedding of the prompt up to the name's end."
    ),
    ("shuffled", "ridge"): Series(
        "Shuffled labels", GREY, "x", "longdash", "The model, fitted to other rows' targets."
    ),
}


class Source(RunSource):
    def __init__(self, run: Run) -> None:
        super().__init__(replace(run, measurements=run.measurements.astype({"site": str})))
        self.targets: list[dict[str, Any]] = run.record["table"]["targets"]
        self.sites: list[int | str] = run.record["settings"]["layers"]
        self.decoded = self.measured("decode")

    def chosen_sites(self, target: str) -> dict[tuple[str, str], str]:
        return {(one["condition"], one["probe"]): one["site"] for one in self.exhibit("chosen", target=target)}

    def at_chosen_sites(self, target: str) -> Rows:
        chosen = self.chosen_sites(target)
        return Rows([row for row in self.decoded if row["site"] == chosen.get((row["condition"], row["probe"]))])

    def headline(self, target: Mapping[str, Any]) -> str:
        return "accuracy" if target["kind"] == "class" else "skill" if self.record["settings"]["hold_out"] else "r2"


def marks(rows: Rows) -> dict[Series, Mark]:
    found = {series: rows.where(condition=name, probe=probe).mark() for (name, probe), series in PROBES.items()}
    return {series: mark for series, mark in found.items() if mark}


def facet(title: str, scale: Scale, lines: Mapping[Any, Rows], guide: float | None = None) -> Facet:
    return Facet(title, scale, {label: found for label, rows in lines.items() if (found := marks(rows))}, guide)


def site_name(site: int | str) -> str:
    return f"layer {site}" if re.fullmatch(r"0|[1-9][0-9]*", str(site)) else str(site)
