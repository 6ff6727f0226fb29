"""Is the target steerable? The causal test moves the states as a donor's target would, and the outputs should follow.

A code that bends does not follow so straight a push. Where the outputs do follow a site's whole state, a subspace of
that site is learned. No other site is searched, since a search can steer by a path that the network never uses.
"""

import logging
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Jackknife
from worldprobe.core.causal.own_part import OwnPart
from worldprobe.core.causal.places import Places
from worldprobe.core.causal.trial import CausalTest, TestedEdit
from worldprobe.core.claims import Contrast, Evidence
from worldprobe.core.context import Context, targets_of
from worldprobe.core.costs import duration_words, seconds_on
from worldprobe.core.dataset import examples_of
from worldprobe.core.interchange import Interchange, SwapLosses
from worldprobe.core.log import MeasurementLog
from worldprobe.core.sites import position_label, position_words
from worldprobe.core.span_swaps import swaps_at_positions
from worldprobe.core.standard.decoding import if_decodable
from worldprobe.core.standard.estimates import search_costs
from worldprobe.core.standard.step_choice import chosen_step
from worldprobe.core.steps import Steps
from worldprobe.core.subspace import (
    NO_PREFERENCE,
    RANDOM_CONTROLS,
    SubspaceSearch,
    followed_sites,
    tested_subspace,
    why_a_swap_may_exist,
)
from worldprobe.core.task_loss import Loss, TaskLoss, task_loss
from worldprobe.store.activations import SiteName


class _Swapping:
    """The `EditKind` that gives a target a donor's value. Its effect is how much better the outputs fit the donor."""

    metric = "share_followed"
    control_words = "the best random edit"
    may_lower_the_loss = False
    is_made_at_one_step = True

    def __init__(self, swaps: Interchange, part: OwnPart) -> None:
        self._swaps = swaps
        self._part = part

    @property
    def jackknife(self) -> Jackknife:
        return self._swaps.jackknife

    def examples(self, split: str) -> Tensor:
        return self._part.example[self._swaps.pairs[split].rows]

    def rows(self, part: OwnPart, split: str) -> Tensor:
        if part.by_step:
            return torch.isin(part.example, self.examples(split)).nonzero()[:, 0]
        return self._swaps.pairs[split].rows

    def changes(self, part: OwnPart, rows: Tensor, split: str, cases: Tensor) -> Tensor:
        donors = self._swaps.pairs[split].donors[cases, 0]
        # Truth about a whole example is the same in all its rows, so the donor's first one serves.
        return part.values[torch.searchsorted(part.example, donors) if part.by_step else donors] - part.values[rows]

    def losses(self, outputs: Any, split: str, cases: Tensor) -> Tensor:
        return torch.stack(self._swaps.losses_of(outputs, split, cases))

    def effects(self, edited: Tensor, unedited: Tensor) -> Tensor:
        return SwapLosses(*edited).preference - SwapLosses(*unedited).preference

    def stakes(self, part: OwnPart, split: str) -> Tensor:
        return self._swaps.unedited(split).own_preference


def _pushed_evidence(swaps: Interchange, found: TestedEdit, log: MeasurementLog) -> Evidence:
    edit = found.edit
    name = found.edit.part.name
    here = log.under(variant="chosen", site=edit.site, dimensions=edit.rank, steps=edit.step)
    here = here.under(**position_label(edit.part.position))
    for condition, losses in zip(("unedited", "model", "random"), found.losses, strict=True):
        for metric, score in swaps.scores(SwapLosses(*losses)).items():
            if metric != "share_followed":
                here.add(metric, score, name, condition=condition)
    edit.save_directions(log)
    finding = (
        f"A swap of rank {edit.rank} at {edit.words} moves the outputs {found.share.value:z.0%} of the way to the "
        f"donor's, against {found.random_share.value:z.0%} for the best of {RANDOM_CONTROLS} random edits of that "
        f"size. {found.scope}"
    )
    if found.losses.isfinite().all() and not swaps.full_move.bounds(Contrast.tail)[0] > 0:
        # A share of a stake that may be 0 can be any number, so none is given.
        made = found.evidence(f"A swap of rank {edit.rank} was made at {edit.words}", NO_PREFERENCE)
        return replace(made, has_stake=False)
    return found.evidence(finding, found.obstacle)


def _tell_of_search(swaps: Interchange, name: str, sites: list[SiteName]) -> None:
    """The run's estimate cannot count it, since only the plain swap shows whether it is needed."""
    subject = swaps.subject
    costs = search_costs(subject, examples_of(swaps.data), sites)
    if costs.model_operations:
        taken = duration_words(seconds_on(costs, torch.device(subject.device), subject.dtype))
        logging.getLogger("worldprobe").info("A subspace of %s is learned too, which takes up to %s more.", name, taken)


def _swap_target(context: Context, name: str, loss: TaskLoss, log: MeasurementLog) -> Evidence:
    places = Places.of(context, name)
    part = places.part
    swaps = Interchange(context.model, name, loss, part)
    if not swaps.moves_the_loss:
        is_scored_at_the_end = isinstance(swaps.data.inputs, Steps) and not loss.has_steps
        where = " at the last step or with a value for each step" if is_scored_at_the_end else ""
        return Evidence([], f"a loss that depends on {name}{where}, since otherwise no output can be said to follow it")
    judged = chosen_step(context, name).step
    found = CausalTest(context, part, _Swapping(swaps, part), judged, places=places).outcome(log)
    pushed = _pushed_evidence(swaps, found, log)
    if pushed.obstacle or found.contrasts[0].verdict == "supported":
        return pushed
    doubt = None
    for position, there in swaps_at_positions(context.model, name, loss, part, judged):
        if not (sites := followed_sites(there)):
            continue
        _tell_of_search(there, name, sites)
        subspace = tested_subspace(there, SubspaceSearch(), sites)
        log.under(**position_label(position)).add_subspace(subspace, name, variant="learned")
        learned = subspace.evidence()
        if learned.contrasts[0].verdict == "supported" and not learned.obstacle:
            where = "" if position is None else f" It is made at {position_words(position)}."
            finding = f"{learned.finding}.{where} {found.what_is_held}"
            return replace(learned, finding=finding, position=position)
        doubt = doubt or why_a_swap_may_exist(subspace, position)
    return replace(pushed, obstacle=doubt)


def swap(context: Context, log: MeasurementLog, function: Loss) -> dict[str, Evidence]:
    loss = task_loss(context, function)
    with torch.no_grad():
        return {name: _swap_target(context, name, loss, log) for name in targets_of(context)}


def steerable(context: Context, target: str) -> Evidence:
    return if_decodable(context, target, context.outcome[target])
