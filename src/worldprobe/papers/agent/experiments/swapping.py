"""Swapping a target in `deter` for another moment's. Does the frame that the agent then imagines show the donor's?

A frame has no label, so a judge reads it: a linear probe that is fitted on real frames.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from worldprobe.analysis.ridge import RidgeProbe
from worldprobe.api.scan import scan
from worldprobe.api.subspace import fit_subspace
from worldprobe.core.claims import Evidence
from worldprobe.core.context import Condition
from worldprobe.core.dataset import Dataset
from worldprobe.core.log import MeasurementLog
from worldprobe.core.subspace import Subspace
from worldprobe.papers.agent.experiments.conditions import RIDGE, AgentContext, sample_rows
from worldprobe.papers.agent.experiments.rollouts import Rollouts

_STARTS, _JUDGES_FRAMES, _JUDGES_SIDE = 8, 4_000, 16
_STEPS, _BATCH_SIZE = 40, 32


def _pooled(frames: Tensor) -> Tensor:
    """(n, rows, columns, 3) in [0, 1], to (n, d)."""
    return adaptive_avg_pool2d(frames.permute(0, 3, 1, 2), min(_JUDGES_SIDE, frames.shape[1])).flatten(1)


def _judge(context: AgentContext, target: str) -> RidgeProbe:
    dataset = context.model.dataset()
    rows = sample_rows(dataset.truth[target].known, _JUDGES_FRAMES, context.seed, "judge").nonzero()[:, 0]
    frames = Dataset(None, {target: dataset.truth[target].take(rows)}, split=dataset.split[rows.numpy()])
    return scan({"pixels": _pooled(dataset.inputs.images(rows) / 255)}, frames, probe=RIDGE)[target].probe()


def _loss(judge: RidgeProbe, target: str, frames: Tensor, truth: dict[str, Tensor]) -> Tensor:
    read = _pooled(frames) @ judge.weights.to(frames) + judge.bias.to(frames)
    return (read - truth[target]).square().mean(dim=1)


def _swap(context: AgentContext, model: Condition, target: str, judge: RidgeProbe) -> Subspace:
    dataset = model.dataset()
    truth = dataset.truth[target]
    own, twin = (Rollouts(one, truth.known.roll(-1), 1, _STARTS) for one in (model, context.with_role("twin")[0]))
    rows = own.rows.numpy()
    return fit_subspace(
        own.next_frame(),
        torch.arange(len(rows)),
        {target: truth.encoded[own.rows + 1]},
        partial(_loss, judge, target),
        sites="deter",
        ranks=truth.encoded.shape[1],
        groups=dataset.rows["episode"].to_numpy()[rows],
        split=dataset.split[rows],
        seed=context.seed,
        untrained=twin.next_frame,
        steps=_STEPS,
        batch_size=_BATCH_SIZE,
    )


def run(targets: tuple[str, ...], context: AgentContext, log: MeasurementLog) -> dict[Condition, dict[str, Subspace]]:
    found: dict[Condition, dict[str, Subspace]] = {model: {} for model in context.models}
    for target in targets:
        judge = _judge(context, target)
        for model in context.models:
            found[model][target] = _swap(context, model, target, judge)
            log.under(**model.labels).add_subspace(found[model][target], target)
    return found


def steerable(context: AgentContext, target: str) -> Evidence:
    return context.outcome[context.model][target].evidence()
