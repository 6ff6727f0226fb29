"""The paper's protocol: single frames, and rows split at random."""

from collections.abc import Sequence
from typing import Any

import torch

from worldprobe.analysis import MLPSearch, Moments, derive_seed
from worldprobe.analysis.ridge import fit_ridge
from worldprobe.core.log import MeasurementLog
from worldprobe.papers.agent.experiments.conditions import AgentContext

PENALTIES = torch.logspace(0.8, 4.1, 12, dtype=torch.float64)
WEIGHT_DECAYS = (0.01, 0.03, 0.1, 0.3)


def mlp(seed: int) -> MLPSearch:
    return MLPSearch(WEIGHT_DECAYS, derive_seed(seed, "mlp"), robust=False)


def frames_record(context: AgentContext) -> dict[str, Any]:
    """How many single frames there are, and where they came from."""
    single = context.dataset("paper")
    return {"lone": len(single), "lone_from": single.inputs.origin}


def run(controls: Sequence[str], context: AgentContext, log: MeasurementLog) -> None:
    """Runs the protocol on every checkpoint, and on the `controls` with these names."""
    for condition in [*context.models, *(one for name, one in context.controls.items() if name in controls)]:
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
