"""Is the target needed? The causal test takes its own part out of the states, and the loss should rise."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from worldprobe.analysis.seeds import generator_for
from worldprobe.core.causal.own_part import OwnPart
from worldprobe.core.causal.places import Places
from worldprobe.core.causal.trial import CausalTest
from worldprobe.core.claims import Contrast, Evidence
from worldprobe.core.context import Context, targets_of
from worldprobe.core.dataset import jackknife_at
from worldprobe.core.log import MeasurementLog
from worldprobe.core.sites import place_words, position_label
from worldprobe.core.span_swaps import swaps_at_positions
from worldprobe.core.standard.decoding import if_decodable
from worldprobe.core.standard.step_choice import chosen_step
from worldprobe.core.steps import sample_examples
from worldprobe.core.subject import Subject
from worldprobe.core.subspace import RANDOM_CONTROLS, followed_sites
from worldprobe.core.task_loss import Loss, TaskLoss, task_loss
from worldprobe.errors import InputError

_MOST_EXAMPLES = {"train": 1_000, "validation": 400, "test": 1_000}
_LOSSES = {
    "unedited": "with nothing erased",
    "model": "with the target erased",
    "random": "after the worst random edit",
    "constant": "a constant output",
}
# A target that the loss hardly reads still has this share of the gap at stake, so that rounding is not called use.
_LEAST_STAKE = 0.02
_CLEAR_ERRORS = 3  # A smaller cost counts if it lies so many standard errors above 0.
_MOST_OF_THE_WAY = 0.5
_NO_SKILL = "the network is not shown to beat a constant output, so no share of its skill can be judged"


class _Erasing:
    """The `EditKind` that removes a target's own `part` at each scored step. Its effect is the rise in the loss."""

    metric = "share_lost"
    control_words = "the worst random edit"
    may_lower_the_loss = True
    is_made_at_one_step = False

    def __init__(self, subject: Subject, part: OwnPart, loss: TaskLoss) -> None:
        self._subject = subject
        self._part = part
        self._loss = loss
        data = part.data
        generator = generator_for(part.data.seed, "erasure")
        rows = {
            split: sample_examples(data, getattr(data, split) & part.known, most, generator)
            for split, most in _MOST_EXAMPLES.items()
        }
        self._examples = {split: part.example[own].unique() for split, own in rows.items()}
        _, steps = part.example[rows["test"]].unique_consecutive(return_counts=True)
        self.jackknife = jackknife_at(data, rows["test"][steps.cumsum(0) - 1])
        self._constant = loss.best_constant(*next(self._unedited_outputs("train")))
        self.baselines = {split: self._baselines(split) for split in ("validation", "test")}

    def _unedited_outputs(self, split: str) -> Iterator[tuple[Any, Tensor]]:
        """Yields the outputs of each batch of the `split`, with the numbers of its examples."""
        rows = self.rows(self._part, split)
        data = self._part.data.take(rows)
        for batch in self._subject.batches(data):
            some = data.take(batch)
            # Training examples are never edited, so the subject need keep nothing of their pass.
            outputs = self._subject.run(some) if split == "train" else next(self._subject._run_each(some, [[]]))
            yield outputs, self._part.example[rows[batch]].unique()

    def _baselines(self, split: str) -> Tensor:
        """The losses (3, n) of the network, of the best constant output, and against another example's target."""
        parts = []
        order = []
        for outputs, examples in self._unedited_outputs(split):
            losses = [self._loss.true_loss(one, examples) for one in (outputs, self._constant(outputs, len(examples)))]
            parts.append(torch.stack([*losses, self._loss.exchanged_loss(outputs, examples, self._part.name)]))
            order.append(examples)
        return torch.cat(parts, dim=1)[:, torch.cat(order).argsort()]

    def examples(self, split: str) -> Tensor:
        return self._examples[split]

    def rows(self, part: OwnPart, split: str) -> Tensor:
        return torch.isin(part.example, self._examples[split]).nonzero()[:, 0]

    def changes(self, part: OwnPart, rows: Tensor, split: str, cases: Tensor) -> Tensor:
        return -part.own[rows]

    def losses(self, outputs: Any, split: str, cases: Tensor) -> Tensor:
        return self._loss.true_loss(outputs, self._examples[split][cases])[None]

    def effects(self, edited: Tensor, unedited: Tensor) -> Tensor:
        return edited[0] - unedited[0]

    def stakes(self, part: OwnPart, split: str) -> Tensor:
        """The own part's share of the gap to a constant output, or of as much of the gap as rests on this target.

        Under a squared error, losing a target costs half of what it costs to be scored against another example's.
        """
        unedited, constant, exchanged = self.baselines["validation"]
        costs = (exchanged - unedited)[(exchanged - unedited).isfinite()] / 2
        gap = (constant - unedited).nanmean()
        cost = costs.mean()
        is_read = cost > _LEAST_STAKE * gap or cost > _CLEAR_ERRORS * costs.std() / len(costs) ** 0.5
        resting_on_it = 1.0
        share = part.share
        if gap > 0 and is_read:
            resting_on_it = float((cost / gap).clamp(_LEAST_STAKE, 1))
            share = part.share_between_examples
        unedited, constant, _ = self.baselines[split]
        return (constant - unedited) * resting_on_it * max(share, _LEAST_STAKE)


def why_erasure_may_miss(context: Context, part: OwnPart, loss: TaskLoss) -> str | None:
    """An obstacle for an erasure that had no effect, if the outputs follow a swap of some site's whole state.

    An erasure removes only what is linear in the target. The outputs may take it from the same site in another form.
    """
    with suppress(InputError):  # There may be too few examples to swap.
        judged = chosen_step(context, part.name).step
        for position, swaps in swaps_at_positions(context.model, part.name, loss, part, judged):
            if not (swaps.moves_the_loss and swaps.full_move.bounds(Contrast.tail)[0] > 0):
                return None
            if sites := followed_sites(swaps, _MOST_OF_THE_WAY):
                place = place_words(sites[0], position)
                return f"the outputs follow a swap of all of {place}, so the erasure has left some of it there"
    return None


def _told_apart(losses: Sequence[float]) -> list[str]:
    """Writes the `losses` with three digits, or with up to seven where they share a large offset."""
    spread = max(losses) - min(losses)
    size = max(map(abs, losses))
    shared = int(math.log10(size / spread)) if 0 < spread < math.inf else 0
    return [f"{one:.{min(3 + shared, 7)}g}" for one in losses]


def _erase_target(context: Context, name: str, loss: TaskLoss, log: MeasurementLog) -> Evidence:
    places = Places.of(context, name)
    part = places.part.beside_the_step()
    places = places if part is places.part else Places(context, part)
    erasure = _Erasing(context.model.subject, part, loss)
    found = CausalTest(context, part, erasure, chosen_step(context, name).step, places=places).outcome(log)
    edit = found.edit
    unedited, constant, _ = erasure.baselines["test"].nan_to_num(0, 0, 0)
    here = log.under(variant="chosen", site=edit.site, dimensions=edit.rank, **position_label(edit.part.position))
    by_condition = dict(zip(_LOSSES, [*found.losses[:, 0].nan_to_num(0, 0, 0), constant], strict=True))
    losses = {
        words: here.add("loss", found.jackknife.mean(by_condition[condition]), name, condition=condition)
        for condition, words in _LOSSES.items()
    }
    before, erased, at_random, at_best_constant = _told_apart([estimate.value for estimate in losses.values()])
    finding = (
        f"Erasing it at {edit.words} takes the loss from {before} to {erased}, against {at_random} for the worst of "
        f"{RANDOM_CONTROLS} random edits of that size and {at_best_constant} for a constant output"
    )
    if found.losses.isfinite().all() and not found.jackknife.mean(constant - unedited).bounds(Contrast.tail)[0] > 0:
        # A share of a stake that may be 0 can be any number, so none is given.
        return replace(found.evidence(finding, _NO_SKILL, losses), has_stake=False)
    share = f"That is {found.share.value:z.0%} of the skill that could rest on it"
    result = "The outputs read it, and it misleads them" if found.is_reversed else share
    obstacle = why_erasure_may_miss(context, part, loss) if found.has_no_effect else found.obstacle
    return found.evidence(f"{finding}. {result}. {found.scope}", obstacle, losses)


def erase(context: Context, log: MeasurementLog, function: Loss) -> dict[str, Evidence]:
    loss = task_loss(context, function)
    with torch.no_grad():
        return {name: _erase_target(context, name, loss, log) for name in targets_of(context)}


def needed(context: Context, target: str) -> Evidence:
    return if_decodable(context, target, context.outcome[target])
