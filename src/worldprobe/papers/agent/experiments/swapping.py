"""The causal test's swap. Does the next frame that the agent imagines show the donor's target?

A frame has no label, so a judge reads it: a linear probe that is fitted on real frames.
"""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from worldprobe.analysis.ridge import RidgeProbe
from worldprobe.api.scan import scan
from worldprobe.core.claims import Evidence
from worldprobe.core.context import Condition, Context
from worldprobe.core.dataset import Dataset
from worldprobe.core.log import MeasurementLog
from worldprobe.core.standard.swapping import swap
from worldprobe.core.task_loss import Loss
from worldprobe.papers.agent.experiments.conditions import RIDGE, AgentContext, Concepts, concept_truth, sample_rows
from worldprobe.papers.agent.experiments.dreams import Dream, Dreams, draw_moments

_JUDGES_FRAMES = 4_000
_JUDGES_SIDE = 16


def pooled(frames: Tensor) -> Tensor:
    """Averages frames (n, rows, columns, 3) down to at most 16 by 16 pixels, and flattens them to (n, d)."""
    return adaptive_avg_pool2d(frames.permute(0, 3, 1, 2), min(_JUDGES_SIDE, frames.shape[1])).flatten(1)


def _judges(concepts: Concepts, context: AgentContext) -> dict[str, RidgeProbe]:
    recorded = context.model.dataset()
    truth, known = concept_truth(context, concepts)
    rows = sample_rows(known, _JUDGES_FRAMES, context.seed, "judge").nonzero()[:, 0]
    frames = Dataset(None, {name: values[rows] for name, values in truth.items()}, split=recorded.split[rows.numpy()])
    scans = scan({"pixels": pooled(recorded.inputs.images(rows) / 255)}, frames, probe=RIDGE)
    return {name: scans[name].probe() for name in concepts}


def judges_of(concepts: Concepts, context: AgentContext) -> dict[str, RidgeProbe]:
    return context.once(partial(_judges, concepts, context), _judges)


def _misreading(judges: Mapping[str, RidgeProbe], dream: Dream, truth: dict[str, Tensor]) -> Tensor:
    """(n,): the squared error of what the `judges` read in the first frame, summed over the targets."""
    pixels = pooled(dream.frames[:, 0])
    readings = {name: pixels @ judge.weights.to(pixels) + judge.bias.to(pixels) for name, judge in judges.items()}
    return torch.stack([(read - truth[name]).square().mean(dim=1) for name, read in readings.items()]).sum(dim=0)


def next_frames(concepts: Concepts, context: AgentContext, model: Condition) -> tuple[Context, Loss]:
    """Rollouts of one step, whose truth is that of the real next frame, and their loss."""
    truth, known = concept_truth(context, concepts)
    moments = draw_moments(model.dataset(), known.roll(-1), 1)
    next_truth = {name: values[moments + 1] for name, values in truth.items()}
    judges = judges_of(concepts, context)
    return Dreams(model, moments, [1]).context(next_truth), partial(_misreading, judges)


def run(concepts: Concepts, context: AgentContext, log: MeasurementLog) -> dict[Condition, dict[str, Evidence]]:
    outcomes = {}
    for model in context.models:
        dreaming, loss = next_frames(concepts, context, model)
        outcomes[model] = swap(dreaming, log.under(**model.labels), loss)
    return outcomes
