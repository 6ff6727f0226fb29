"""The paper's protocol: lone frames, and rows split at random."""

import torch

from worldprobe.analysis.ridge import fit_ridge
from worldprobe.analysis.streaming import Moments, collect
from worldprobe.studies.agent.splits import Split
from worldprobe.studies.agent.study import Study, read_by_mlp
from worldprobe.studies.agent.targets import columns
from worldprobe.studies.notes import Notes

PENALTIES = torch.logspace(0.8, 4.1, 12, dtype=torch.float64)
# The paper calls its time target both the elapsed time and the episode count.
_TARGETS = {"position": ("x", "y"), "time": ("episode_step",), "episode": ("episode",)}


def run(study: Study, notes: Notes) -> None:
    rows = study.pixels.read("paper").rows
    split = Split(rows, "rows", study.seed)
    notes = notes.under(experiment="decode", variant="paper", split=split.by)
    for condition in study.conditions:
        for site in map(str, condition.read("paper").sites):
            stream, here = condition.states(site, "paper"), condition.label(notes, site=site)
            states = collect(stream)
            if not Moments.of(stream, columns(rows, "x")).varies.any():
                here.exhibit("constant")
            for item, names in _TARGETS.items():
                target = columns(rows, *names)
                # Leave-one-out needs no validation rows, so ridge has the whole 80%.
                probe = fit_ridge(states[~split.test], target[~split.test], PENALTIES)
                split.reading(probe.predict(states[~split.train]), target).note(here.under(probe="ridge"), item)
                read_by_mlp(stream, target, split, study.seed).note(here.under(probe="mlp"), item)
