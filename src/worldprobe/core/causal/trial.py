"""The causal test of one target. Validation examples choose the edit and its control, and test examples score them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Estimate, Jackknife
from worldprobe.core.causal.edits import EditKind, Editor, TargetEdit
from worldprobe.core.causal.holders import Holder, by_preference, holding
from worldprobe.core.causal.own_part import OwnPart
from worldprobe.core.causal.places import Places
from worldprobe.core.causal.search import EditSearch, EditTrial, why_control_hides
from worldprobe.core.claims import Contrast, Evidence
from worldprobe.core.context import Context
from worldprobe.core.log import MeasurementLog
from worldprobe.core.sites import position_label
from worldprobe.core.subject import EditMissed
from worldprobe.core.subspace import RANDOM_CONTROLS, SMALLEST_SHARE
from worldprobe.errors import listed
from worldprobe.machine.progress import progress

_CURVE_CONTROLS = range(2)
# As shares of the best holder's clarity. An edit at a faint holder mostly changes what only goes with the target.
_CLEAR = 0.5
_LEAST_CLARITY = 0.05
# An edit that attains this share of another's effect is as good, and the simpler of the two is taken.
_AS_GOOD = 0.8
_ENOUGH_ALONE = 0.5


@dataclass(frozen=True)
class TestedEdit:
    """What an `edit` did on the test examples. Its shares are shares of what is at stake.

    `losses` (3, truths, n) are those with no edit, with this one, and with its control. The `jackknife` leaves out the
    cases where one is not finite. `unheld_share` is that of the same edit with no other target held fixed.
    `control` is the number of that control, and `smallest` the least share that counts.
    """

    edit: TargetEdit
    share: Estimate
    random_share: Estimate
    losses: Tensor
    jackknife: Jackknife
    control_words: str
    is_reversed: bool = False
    unheld_share: Estimate | None = None
    obstacle: str | None = None
    control: int = 0
    smallest: float = SMALLEST_SHARE

    @property
    def contrasts(self) -> list[Contrast]:
        """The contrasts that decide use. If the own part misleads the network, the target as a whole must be of use."""
        if not self.is_reversed:
            return [Contrast(self.control_words, self.share, self.random_share, self.smallest)]
        assert self.unheld_share is not None
        return [
            Contrast(self.control_words, self.unheld_share, self.random_share, self.smallest),
            Contrast("no change in the loss", self.share * -1, 0, self.smallest),
        ]

    @property
    def has_no_effect(self) -> bool:
        return not self.obstacle and any(contrast.verdict == "not supported" for contrast in self.contrasts)

    def evidence(self, finding: str, obstacle: str | None, quoted: Mapping[str, Estimate] | None = None) -> Evidence:
        unheld = {} if self.unheld_share is None else {"with nothing held": self.unheld_share}
        return Evidence(
            self.contrasts,
            finding,
            self.edit.site,
            obstacle,
            quoted={**(quoted or {}), **unheld},
            position=self.edit.part.position or self.edit.step,
            random_controls=RANDOM_CONTROLS,
        )

    @property
    def what_is_held(self) -> str:
        """A sentence, with no full stop, on what the edit can tell the target from."""
        part = self.edit.part
        if self.unheld_share is None:
            return f"No other target was given, so this is about {part.name} together with what goes with it"
        return f"This is about its own part, with {listed(part.rival_names)} held fixed"

    @property
    def scope(self) -> str:
        """The sentence of `what_is_held`, with this edit's share when nothing is held."""
        if self.unheld_share is None:
            return self.what_is_held
        return f"{self.what_is_held}, and with nothing held the share is {self.unheld_share.value:z.0%}"


class CausalTest:
    """The test of the target whose own `part` is given. The `kind` of edit says what is done to that part.

    An effect counts from the `smallest` share of the stake. In a text with spans, the edit is first sought at the
    position where the target is `held_at`. Another test of the same part may have found its `places` already.
    """

    def __init__(
        self,
        context: Context,
        part: OwnPart,
        kind: EditKind,
        held_at: int | str | None = None,
        *,
        smallest: float = SMALLEST_SHARE,
        places: Places | None = None,
    ) -> None:
        self._held_at = held_at
        self._smallest = smallest
        self._context = context
        self._part = part
        self._kind = kind
        self._editor = Editor(context.model.subject, kind)
        self._places = places or Places(context, part)
        self._scanned = self._places.scanned
        self._search = EditSearch(
            self._validation_shares, torch.ones(len(kind.examples("validation")), dtype=torch.bool)
        )

    @cached_property
    def holders(self) -> list[Holder]:
        return self._places.holders

    def _shares(self, edit: TargetEdit, split: str, losses: Tensor) -> Tensor:
        """The effect (len(losses) - 1, n) of each edited pass in each case, as a share of the mean stake."""
        stakes = self._kind.stakes(self._part, split)
        effects = torch.stack([self._kind.effects(one, losses[0]) for one in losses[1:]])
        return effects / stakes[stakes.isfinite()].mean().abs().clamp_min(1e-30)

    def _validation_shares(
        self, trials: Sequence[EditTrial[TargetEdit]], cases: Tensor
    ) -> dict[EditTrial[TargetEdit], Tensor]:
        """Measures `trials` for the search.

        They are all of one edit, whose own pass gives its controls their pushes.
        """
        edit = trials[0].edit
        controls = [trial.control for trial in trials if trial.control is not None]
        shares = self._shares(edit, "validation", self._editor.losses(edit, "validation", controls))
        return {EditTrial(edit, number): one[cases] for number, one in zip([None, *controls], shares, strict=True)}

    def _validated(self, edit: TargetEdit) -> list[float]:
        """The mean shares of the `edit` and of a few of its controls."""
        self._search.enter([edit], _CURVE_CONTROLS)
        return [self._search.mean_effect(EditTrial(edit, number)) for number in (None, *_CURVE_CONTROLS)]

    def _is_reversed(self, edit: TargetEdit) -> bool:
        may_be = self._kind.may_lower_the_loss and bool(self._part.rival_names)
        return may_be and self._validated(edit)[0] < -self._smallest

    def merit(self, edit: TargetEdit) -> float:
        """The `edit`'s lead over typical controls, on validation examples. More than the whole stake is no better."""
        own, *at_random = self._validated(edit)
        return min(1, -own if self._is_reversed(edit) else own) - max(0, sum(at_random) / len(at_random))

    def _as_good(self, edit: TargetEdit, other: TargetEdit) -> bool:
        return self.merit(edit) >= min(self.merit(other), _AS_GOOD * self.merit(other))

    def _chosen(self, holders: Sequence[Holder]) -> TargetEdit:
        """Chooses the edit.

        In a text with spans, one elsewhere must do clearly more than one where the target is held.
        """
        first, *others = by_preference(holders, self._held_at)
        best = self._best_of(first)
        for elsewhere in others:
            if self.merit(best) < _ENOUGH_ALONE and self.merit(other := self._best_of(elsewhere)) > self._smallest / 2:
                best = best if self._as_good(best, other) else other
        return best

    def _best_of(self, holders: Sequence[Holder]) -> TargetEdit:
        """The best edit at one site, or at several if one is not enough.

        Of sites that do as well, the clearest is taken.
        """
        alone = [TargetEdit((holder,)) for holder in holders]
        best = max(alone, key=self.merit)
        as_good = [one.holders[0] for one in alone if self._as_good(one, best)]
        best = TargetEdit((max(as_good, key=lambda holder: (holder.site in self._scanned, holder.clarity)),))
        if self.merit(best) < _ENOUGH_ALONE:
            parts = dict.fromkeys(holder.part for holder in holders)
            together = max(
                (TargetEdit(tuple(one for one in holders if one.part is part)) for part in parts), key=self.merit
            )
            if self.merit(together) > self._smallest / 2 and not self._as_good(best, together):
                best = self._without_idle_sites(together)
        may_be_timed = self._kind.is_made_at_one_step and best.part.groups_are_steps
        return self._at_one_step(best, alone) if may_be_timed else best

    def _at_one_step(self, best: TargetEdit, alone: Sequence[TargetEdit]) -> TargetEdit:
        """The `best` edit or one of a carried state `alone`, at one step, if that does as well as all steps do."""
        carried = self._context.model.subject.carried_sites()
        memories = [one for one in alone if one.part.by_step and one.holders[0].site in carried]
        momentary = [one for edit in dict.fromkeys([best, *memories]) for one in self._at_each_step(edit)]
        timed = max(momentary, key=self.merit, default=best)
        return timed if self.merit(timed) > self._smallest and self._as_good(timed, best) else best

    def _without_idle_sites(self, together: TargetEdit) -> TargetEdit:
        """Drops each site without which the edit does as well, so that it is not named as a place of use."""
        kept = together
        for holder in sorted(together.holders, key=lambda one: one.clarity):
            fewer = TargetEdit(tuple(one for one in kept.holders if one is not holder))
            kept = fewer if fewer.holders and self._as_good(fewer, together) else kept
        return kept

    def _at_each_step(self, throughout: TargetEdit) -> list[TargetEdit]:
        """The same edit at each single probed step that every example has, and that holds the target clearly."""
        part = throughout.part
        holder = max(throughout.holders, key=lambda one: one.clarity)
        in_every_example = part.step.bincount() == len(part.example.unique())
        steps = [step for step, clarity in holder.clarities.items() if clarity >= _CLEAR * holder.clarity]
        return [replace(throughout, step=step) for step in steps if in_every_example[step]]

    def _estimates(self, part: OwnPart, losses: Tensor) -> tuple[list[Estimate], Jackknife]:
        """The share of each edit whose `losses` (trials, truths, n) follow the unedited ones, in the finite cases."""
        stakes = self._kind.stakes(part, "test")
        jackknife = self._kind.jackknife.only(losses.isfinite().all(dim=1).all(dim=0) & stakes.isfinite())
        effects = [self._kind.effects(one, losses[0]) for one in losses[1:]]
        stake, *means = (jackknife.mean(one.nan_to_num(0, 0, 0)).replicates for one in (stakes, *effects))
        return [jackknife.estimate((mean / stake).nan_to_num(0, 0, 0)) for mean in means], jackknife

    def _log_curve(self, log: MeasurementLog) -> None:
        # Most cells of a map over positions hold nothing, and so have nothing to edit.
        mapped = [holder for holder in self.holders if holder.part.position and holder.clarity >= _LEAST_CLARITY]
        read = [*(holder for holder in self.holders if holder.part is self._part), *mapped]
        places = [(holder.site, holder.part.position) for holder in read if holder.site in self._scanned]
        with progress(f"Editing {self._part.name}", len(places)) as advance:
            for site, position in places:
                here = log.under(site=site, **position_label(position))
                edits = [
                    TargetEdit((one,)) for one in self.holders if (one.site, one.part.position) == (site, position)
                ]
                edit = max(edits, key=self.merit) if len(edits) > 1 else edits[0]
                losses = self._editor.losses(edit, "test", _CURVE_CONTROLS)
                shares, _ = self._estimates(self._part, torch.stack([*losses[:2], losses[2:].mean(dim=0)]))
                for condition, share in zip(("model", "random"), shares, strict=True):
                    here.add(self._kind.metric, share, self._part.name, condition=condition)
                advance(1)

    def _tested(self, edit: TargetEdit, log: MeasurementLog) -> TestedEdit:
        """Scores the `edit` on the test examples, beside its control that does the most on validation examples."""
        name = self._part.name
        metric = self._kind.metric
        obstacle = None
        control = self._search.strongest_control(edit)
        losses = self._editor.losses(edit, "test", [control])
        shares, jackknife = self._estimates(self._part, losses)
        log = log.under(site=edit.site, dimensions=edit.rank, steps=edit.step, **position_label(edit.part.position))
        own, at_random = (
            log.add(metric, share, name, condition=condition)
            for condition, share in zip(("model", "random"), shares, strict=True)
        )
        try:
            *distances, examples = self._editor.distances(edit, control)
            for condition, distance in zip(("model", "random"), distances, strict=True):
                log.add_value("state_distance", distance, examples, name, condition=condition)
        except EditMissed as miss:
            obstacle = str(miss)
        outcome = TestedEdit(
            edit, own, at_random, losses, jackknife, self._kind.control_words, control=control, smallest=self._smallest
        )
        if self._part.rival_names:
            unheld = edit.with_nothing_held(self._context.model)
            (share,), _ = self._estimates(self._part.with_nothing_held(), self._editor.losses(unheld, "test"))
            share = log.add(metric, share, name, condition="nothing held")
            outcome = replace(outcome, unheld_share=share, is_reversed=self._is_reversed(edit))
        if not outcome.is_reversed:
            obstacle = obstacle or why_control_hides(outcome.contrasts[0])
        return replace(outcome, obstacle=_not_finite(losses) or self._part.obstacle or obstacle)

    def _why_it_may_have_missed(self, holders: Sequence[Holder], log: MeasurementLog) -> str | None:
        """An obstacle for an edit with no effect, if it could have had none or one at the fainter `holders` has one."""
        try:
            for holder in holders:
                self._editor.require_carried_on(holder)
        except EditMissed as miss:
            return str(miss)
        edit = self._chosen(holders)
        if self.merit(edit) > self._smallest and not self._tested(edit, log).has_no_effect:
            return (
                f"an edit at {edit.words}, which holds it only faintly, may move the outputs. So faint a code cannot "
                "be told from what is merely correlated with it. To judge other sites alone, name them as `sites`"
            )
        return self._places.miss

    def outcome(self, log: MeasurementLog) -> TestedEdit:
        self._log_curve(log.under(variant="by site"))
        clear = holding(self.holders, _CLEAR, _LEAST_CLARITY)
        judged = dict.fromkeys(str(holder.site) for holder in clear if holder.site in self._scanned)
        log.plot_data("judged", target=self._part.name, sites=list(judged))
        outcome = self._tested(self._chosen(clear), log.under(variant="chosen"))
        if not outcome.has_no_effect:
            return outcome
        every = holding(self.holders, 0, _LEAST_CLARITY)
        return replace(outcome, obstacle=self._why_it_may_have_missed(every, log.under(variant="all holders")))


def _not_finite(losses: Tensor) -> str | None:
    """An obstacle, if any of the `losses` (3, truths, n) of a tested edit is inf or NaN."""
    counts = (~losses.isfinite()).any(dim=1).sum(dim=1).tolist()
    for count, when in zip(counts, ("with no edit", "after the edit", "after a random edit"), strict=True):
        if count:
            return f"the loss is inf or NaN {when}, for {count:,} of {losses.shape[2]:,} test examples. Mend the loss"
    return None
