"""Which runs asked the same question, and what to call each."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import PurePath
from typing import Any

from worldprobe.report.studies import reporter
from worldprobe.report.styles import PALETTE, SHAPES, Series
from worldprobe.runs.files import readable
from worldprobe.runs.folder import Run


@dataclass(frozen=True, eq=False)
class Entrant:
    run: Run
    series: Series

    @property
    def label(self) -> str:
        return self.series.name

    @property
    def parameters(self) -> int | None:
        return self.run.record["model"].get("parameters")

    @property
    def step(self) -> int | None:
        """Of training: an agent's newest, or the number in a revision or folder named like step1000."""
        model, revision = self.run.record["model"], self.run.record["settings"].get("revision")
        if "steps" in model:
            return model["steps"][-1]
        named = re.search(r"(?:step|checkpoint)[-_]?(\d+)(k?)", revision or PurePath(model["name"]).name, re.IGNORECASE)
        return int(named[1]) * (1000 if named[2] else 1) if named else None


@dataclass(frozen=True)
class Lineup:
    entrants: list[Entrant]
    left_out: dict[str, str]

    @property
    def study(self) -> str:
        return self.entrants[0].run.record["study"]


def _terms(run: Run) -> dict[str, Any]:
    return {"study": run.record["study"]} | reporter(run).terms(run)


def _labels(runs: Sequence[Run]) -> list[str]:
    """The subject's name, and as much else as it takes to tell the runs apart."""
    labels = [PurePath(run.record["model"]["name"] or "The agent in the package").name for run in runs]
    for detail in (
        lambda run: run.record["settings"].get("revision"),
        lambda run: f"seed {run.record['seed']}",
        lambda run: run.record["settings"].get("dtype"),
        lambda run: str(run.path),
    ):
        pairs = [(label, detail(run)) for label, run in zip(labels, runs, strict=True)]
        kinds = Counter(label for label, _ in set(pairs))
        labels = [f"{label}, {own}" if own and kinds[label] > 1 else label for label, own in pairs]
    return [readable(label) for label in labels]


def line_up(runs: Sequence[Run], unreadable: Mapping[str, str]) -> Lineup:
    terms = [_terms(run) for run in runs]
    usual, left_out, kept = max(terms, key=terms.count), dict(unreadable), []
    for run, own in zip(runs, terms, strict=True):
        if differing := next((name for name in usual if own[name] != usual[name]), None):
            left_out[str(run.path)] = f"Its {differing} is {own[differing]}, and that of the others {usual[differing]}."
        else:
            kept.append(run)
    looks = zip(kept, _labels(kept), cycle(PALETTE), cycle(SHAPES))
    entrants = [
        Entrant(run, Series(label, colour, symbol, meaning=readable(str(run.path))))
        for run, label, colour, symbol in looks
    ]
    return Lineup(entrants, left_out)
