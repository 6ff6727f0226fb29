"""The causal test's erasure, in imagined rollouts. What does it cost the agent's predictions, and do to its policy?"""

import torch
from torch import Tensor

from worldprobe.core.causal.own_part import OwnPart
from worldprobe.core.causal.trial import CausalTest, TestedEdit
from worldprobe.core.claims import Evidence
from worldprobe.core.context import Condition
from worldprobe.core.dataset import Dataset
from worldprobe.core.log import MeasurementLog
from worldprobe.core.standard.erasing import why_erasure_may_miss
from worldprobe.core.subspace import RANDOM_CONTROLS
from worldprobe.core.task_loss import task_loss
from worldprobe.papers.agent.experiments.conditions import AgentContext, Concepts, concept_truth
from worldprobe.papers.agent.experiments.dreams import Dream, DreamCases, Dreams, draw_moments
from worldprobe.papers.agent.experiments.swapping import next_frames

HORIZON = 5
# Most of a frame's error has nothing to do with any one target, so a small rise counts.
_EXTRA_ERROR = 0.01


class _DreamErasing(DreamCases):
    """The `EditKind` that removes a target's own part. Its effect is the rise in the error, as a share of that."""

    metric = "extra_error"
    control_words = "the worst random edit"

    def __init__(self, dreams: Dreams, data: Dataset) -> None:
        super().__init__(data, ~data.train)
        self._real = {}
        self._log_policy = {}
        self._errors = {}
        for split in ("validation", "test"):
            part = data.take(self.examples(split))
            unedited = Dream(*map(torch.cat, zip(*map(dreams.run, map(part.take, dreams.batches(part))), strict=True)))
            self._real[split] = dreams.recorded.inputs.images(dreams.moments[part.inputs] + HORIZON)
            self._log_policy[split] = unedited.policy.log_softmax(dim=1)
            self._errors[split] = self.losses(unedited, split, torch.arange(len(part)))[0]

    def changes(self, part: OwnPart, rows: Tensor, split: str, cases: Tensor) -> Tensor:
        return -part.own[rows]

    def losses(self, outputs: Dream, split: str, cases: Tensor) -> Tensor:
        """(2, b): the squared error of a pixel, and the divergence from the unedited policy."""
        error = (outputs.frames[:, 0] - self._real[split][cases] / 255).square().flatten(1).mean(dim=1)
        before = self._log_policy[split][cases]
        return torch.stack([error, (before.exp() * (before - outputs.policy.log_softmax(dim=1))).sum(dim=1)])

    def effects(self, edited: Tensor, unedited: Tensor) -> Tensor:
        return edited[0] - unedited[0]

    def stakes(self, part: OwnPart, split: str) -> Tensor:
        return self._errors[split]


def _log_test(found: TestedEdit, log: MeasurementLog) -> None:
    edit = found.edit
    name = found.edit.part.name
    here = log.under(variant="chosen", site=edit.site, dimensions=edit.rank)
    for condition, losses in zip(("unedited", "model", "random"), found.losses.nan_to_num(0, 0, 0), strict=True):
        for metric, values in zip(("mse", "divergence"), losses, strict=True):
            here.add(metric, found.jackknife.mean(values), name, condition=condition)
    edit.save_directions(log)


def _finding(found: TestedEdit) -> str:
    return (
        f"Erasing it at {found.edit.words} changes the prediction error by {found.share.value:+z.1%}, against "
        f"{found.random_share.value:+z.1%} for the worst of {RANDOM_CONTROLS} random edits of that size. {found.scope}"
    )


@torch.no_grad()
def run(concepts: Concepts, context: AgentContext, log: MeasurementLog) -> dict[Condition, dict[str, Evidence]]:
    truth, known = concept_truth(context, concepts)
    moments = draw_moments(context.model.dataset(), known, HORIZON)
    outcomes: dict[Condition, dict[str, Evidence]] = {model: {} for model in context.models}
    for model in context.models:
        dreams = Dreams(model, moments, [HORIZON])
        dreaming = dreams.context({name: values[moments] for name, values in truth.items()})
        erasing = _DreamErasing(dreams, dreaming.model.dataset())
        here = log.under(**model.labels, split="episodes")
        for name in concepts:
            found = CausalTest(dreaming, OwnPart.of(dreaming, name), erasing, smallest=_EXTRA_ERROR).outcome(here)
            _log_test(found, here)
            obstacle = found.obstacle
            if found.has_no_effect:
                swapping, loss = next_frames(concepts, context, model)
                obstacle = why_erasure_may_miss(swapping, OwnPart.of(swapping, name), task_loss(swapping, loss))
            outcomes[model][name] = found.evidence(_finding(found), obstacle)
    return outcomes
