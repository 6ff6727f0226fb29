"""The paper's protocol: single frames, and rows split at random."""

import torch

import worldprobe as wp
from worldprobe.analysis import Moments
from worldprobe.studies.agent.conditions import AgentContext

PENALTIES = torch.logspace(0.8, 4.1, 12, dtype=torch.float64)


def run(context: AgentContext, log: wp.MeasurementLog) -> None:
    for condition in context.conditions:
        frames = condition.read("paper")
        for site in frames.activations.sites:
            here = log.under(experiment="decode", variant="paper", split="rows", **condition.labels, site=site)
            states = frames.states(site)
            if not Moments.of(frames.activations.stream(site), frames.truth["time"].encoded).varies.any():
                here.plot_data("constant")
            for item, target in frames.truth.items():
                # Leave-one-out needs no validation rows, so ridge has the whole 80%.
                ridge = wp.fit_ridge(states[~frames.test], target.encoded[~frames.test], PENALTIES)
                scores = {
                    "ridge": target.scores(ridge.predict(states), frames.test, frames.jackknife),
                    "mlp": condition.scan(item, "paper", "mlp").scores(site),
                }
                for probe, own in scores.items():
                    for (column, metric), estimate in own.items():
                        here.add(metric, estimate, column or item, probe=probe)
