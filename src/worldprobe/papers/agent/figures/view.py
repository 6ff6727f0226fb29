"""The look of an agent run's conditions, and the names of its sites and targets."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from worldprobe.report.facets import Facet
from worldprobe.report.legend import MLP, Legend, usual
from worldprobe.report.rows import Rows
from worldprobe.report.styles import BROWN, GREEN, INDIGO, PINK, SLATE, Scale, Series

CONDITIONS = {
    "model": usual("model", name="Agent", meaning="The agent under study. Probes are ridge unless marked."),
    "untrained": usual("untrained"),
    "pixels": Series(
        "Pixels", GREEN, "diamond", "dot", "The current frame, pooled to 16 by 16: what the screen shows."
    ),
    "shuffled": usual("shuffled", name="Shuffled episodes", meaning="The agent, with the labels of other episodes."),
    "actions": Series("Actions", BROWN, "hexagon", "dash", "The sum of the moves that were tried, blocked or not."),
    "step": Series("Step number", PINK, "triangle-up", "dashdot", "The step within the episode, and nothing else."),
    "last_move": Series("Last move", SLATE, "triangle-left", "dot", "The last step and the facing: no memory at all."),
    "random": usual("random", meaning="As many units, or an edit of the same rank and size, drawn at random."),
    "nothing held": usual("nothing held"),
    "unedited": usual("unedited", meaning="The agent, with no intervention."),
    "strongest": Series(
        "Strongest control", INDIGO, "bowtie", "dot", "The one control draw that changes the frames most."
    ),
}
AGENT = CONDITIONS["model"]
LEGEND = Legend(
    CONDITIONS,
    {
        ("model", "mlp"): replace(MLP, name="Agent, MLP"),
        ("pixels", "mlp"): Series("Pixels, MLP", GREEN, "diamond-open", "dot", "The same probe on the pixels."),
    },
)
SITES = {
    "encoder": "the encoding of the current frame",
    "deter": "the recurrent state",
    "stoch": "the sampled latents",
    "logits": "the latents' logits",
    "policy": "the actor's last hidden layer",
    "decoder": "the decoder's first feature map",
}
TARGETS = {"position": "Position", "time": "Time in the episode"}
R2 = Scale(3)


def facet(title: str, scale: Scale, lines: Mapping[Any, Rows], guide: float | None = 0) -> Facet:
    """Returns a facet in the agent study's looks. Its rows must all be of one kind of probe."""
    return Legend(CONDITIONS | {"baseline pixels": CONDITIONS["pixels"]}, {}).facet(title, scale, lines, guide)


def by_site(rows: Rows) -> dict[str, Rows]:
    """A line for each site, and one for all that needs no agent."""
    others = Rows([row for row in rows if row["site"] not in SITES])
    return {site: rows.where(site=site) for site in SITES} | {"no agent": others}
