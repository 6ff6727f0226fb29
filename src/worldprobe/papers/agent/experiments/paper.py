"""The paper's protocol: single frames, and rows split at random."""

import torch

from worldprobe.analysis import Moments
from worldprobe.analysis.ridge import fit_ridge
from worldprobe.core.log import MeasurementLog
from worldprobe.papers.agent.experiments.conditions import AgentContext

PENALTIES = torch.logspace(0.8, 4.1, 12, dtype=torch.float64)


def run(context: AgentContext, log: MeasurementLog) -> None:
    for condition in context.conditions:
        frames = condition.read("paper")
        for site in frames.activations.sites:
            here = log.under(experiment="decode", variant="paper", split="rows", **condition.labels, site=site)
            states = frames.states(site)
            if not Moments.of(frames.activations.stream(site), frames.truth["time"].encoded).varies.any():
                here.plot_data("constant")
            for item, target in frames.truth.items():
                # Leave-one-out needs no validation rows, so ridge has the whole 80%.
                ridge = fit_ridge(states[~frames.test], target.encoded[~frames.test], PENALTIES)
                scores = {
                    "ridge": target.scores(ridge.predict(states), frames.test, frames.jackknife),
                    "mlp": condition.scan(item, "paper", "mlp").scores(site),
                }
                for probe, own in scores.items():
                    for (column, metric), estimate in own.items():
                        here.add(metric, estimate, column or item, probe=probe)
