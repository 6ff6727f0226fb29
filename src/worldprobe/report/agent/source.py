"""An agent run as the sections see it, and the look of its conditions."""

from collections.abc import Callable, Mapping
from typing import Any

from worldprobe.report.blocks import View
from worldprobe.report.facets import Facet
from worldprobe.report.rows import Rows
from worldprobe.report.source import RunSource
from worldprobe.report.styles import BLUE, BROWN, GREEN, GREY, INDIGO, ORANGE, PINK, RED, SKY, SLATE, Scale, Series
from worldprobe.runs.folder import Run

CONDITIONS = {
    "model": Series("Agent", BLUE, "circle", "solid", "The agent under study. Probes are ridge unless marked."),
    "untrained": Series("Untrained", ORANGE, "square", "dash", "The same network with random weights."),
    "pixels": Series(
        "Pixels", GREEN, "diamond", "dot", "The current frame, pooled to 16 by 16: what the screen shows."
    ),
    "shuffled": Series("Shuffled episodes", GREY, "x", "longdash", "The agent, with the labels of other episodes."),
    "actions": Series("Actions", BROWN, "hexagon", "dash", "The sum of the moves that were tried, blocked or not."),
    "step": Series("Step number", PINK, "triangle-up", "dashdot", "The step within the episode, and nothing else."),
    "last_move": Series("Last move", SLATE, "triangle-left", "dot", "The last step and the facing: no memory at all."),
    "random": Series("Random", RED, "cross", "dash", "As many units, or a push or subspace as large, drawn at random."),
    "strongest": Series(
        "Strongest control", INDIGO, "bowtie", "dot", "The one control draw that changes the frames most."
    ),
}
AGENT = CONDITIONS["model"]
MLPS = {
    "model": Series("Agent, MLP", SKY, "circle-open", "dot", "A probe with one hidden layer, on the agent."),
    "pixels": Series("Pixels, MLP", GREEN, "diamond-open", "dot", "The same probe on the pixels."),
}
SITES = {
    "encoder": "the tokens made from the current frame",
    "deter": "the recurrent state, which has not yet seen that frame",
    "stoch": "the one-hot sample of the latents",
    "logits": "the posterior's logits",
    "policy": "the actor's last hidden layer",
    "decoder": "the 4 by 4 map that the decoder starts from",
}
TARGETS = {"position": "Position", "time": "Time in the episode"}
R2 = Scale(3)


class Source(RunSource):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.steps: list[int] = run.record["model"]["steps"]

    def by_step(self, rows: Rows, view: Callable[[Rows], View], choice: str | None = None) -> list[View]:
        """A view for each checkpoint."""
        if not rows:
            return []
        return [view(at_step(rows, step)).at(step if len(self.steps) > 1 else None, choice) for step in self.steps]


def at_step(rows: Rows, step: int) -> Rows:
    """One checkpoint's rows, and those of the controls that all checkpoints share."""
    return Rows([row for row in rows if row.get("checkpoint") in (step, None)])


def facet(title: str, scale: Scale, lines: Mapping[Any, Rows], guide: float | None = 0, mlps: bool = False) -> Facet:
    """Each line's conditions side by side. With `mlps`, the rows hold both probes."""
    marks = {}
    for label, rows in lines.items():
        found = {}
        for name, series in CONDITIONS.items():
            own = rows.where(condition=name)
            found[series] = (own.where(probe="ridge") if mlps else own).mark()
            if mlps and name in MLPS:
                found[MLPS[name]] = own.where(probe="mlp").mark()
        if present := {series: mark for series, mark in found.items() if mark}:
            marks[label] = present
    return Facet(title, scale, marks, guide)


def by_site(rows: Rows) -> dict[str, Rows]:
    """A line for each site, and one for all that needs no agent."""
    others = Rows([row for row in rows if row["site"] not in SITES])
    return {site: rows.where(site=site) for site in SITES} | {"no agent": others}
