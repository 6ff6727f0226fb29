"""Does the target guide the policy? An episode goes on from another's state, and this part alone is put back."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from worldprobe.core.causal.edits import Editor, TargetEdit
from worldprobe.core.causal.holders import Holder, holding
from worldprobe.core.causal.own_part import OwnPart
from worldprobe.core.causal.trial import TestedEdit
from worldprobe.core.claims import Evidence
from worldprobe.core.context import Context
from worldprobe.core.log import MeasurementLog
from worldprobe.core.standard.decoding import if_decodable
from worldprobe.core.subspace import RANDOM_CONTROLS, SMALLEST_SHARE
from worldprobe.dreamer.environments.labelled import Targets
from worldprobe.policies.arena import Game
from worldprobe.policies.paths import log_paths
from worldprobe.policies.recording import PolicyEpisodes
from worldprobe.policies.splices import Splices
from worldprobe.policies.subject import PolicySubject
from worldprobe.policies.trial import (
    ClosedLoopTest,
    cut_off_note,
    holders_at,
    is_clearly_positive,
    own_part_by_step,
    why_returns_cannot_tell,
)

# As shares of an episode, with the likeliest first. They are dense at the start, where a cue is soon acted on.
_MOMENTS = (0.5, 0.75, 0.25, 1.0, 0.12, 0.05, 0.0)
# Another's state must cost this share of the policy's skill, or else that skill is what is at stake.
_LEAST_COST = 0.02
_MOST_OF_THE_STAKE = 0.5
_LEAST_CLARITY = 0.05
_RETURNS = {
    "own state": "with its own state",
    "unedited": "from the other episode's state",
    "model": "with the target put back",
    "random": "after the best random edit",
}


class Restoring:
    """The `EditKind` that gives a donor's state the episode's own target. Its effect is the gain in return."""

    metric, control_words = "share_restored", "the best random edit"
    may_lower_the_loss, is_made_at_one_step = False, False

    def __init__(self, policy: PolicySubject, splices: Splices) -> None:
        self.splices = splices
        self.jackknife = splices.jackknife("test")
        self.editor = Editor(splices.subject(policy), self)
        self._policy = policy
        self._returns: dict[str, Tensor] = {}

    def examples(self, split: str) -> Tensor:
        return self.splices.episodes.numbers(split)

    def rows(self, part: OwnPart, split: str) -> Tensor:
        return self.splices.rows(self.examples(split))

    def changes(self, part: OwnPart, rows: Tensor, split: str, cases: Tensor) -> Tensor:
        return part.values[rows] - part.values[self.splices.donor_rows(part.example[rows])]

    def losses(self, outputs: Game, split: str, cases: Tensor) -> Tensor:
        return -torch.from_numpy(outputs.returns)[None]

    def effects(self, edited: Tensor, unedited: Tensor) -> Tensor:
        return unedited[0] - edited[0]

    def returns(self, split: str) -> Tensor:
        """(2, n): from the episode's own state, and from its donor's."""
        if split not in self._returns:
            both = (self.splices.with_donors("own"), self.splices)
            self._returns[split] = torch.stack([one.returns(self._policy, split) for one in both])
        return self._returns[split]

    def costs(self, split: str) -> Tensor:
        """(n,): the return that is lost by going on from the donor's state."""
        own, spliced = self.returns(split)
        return own - spliced

    @cached_property
    def is_costly(self) -> bool:
        """Whether the return is shown to rest on the state, in validation episodes."""
        skill = max(0, float(self.splices.episodes.lead_over_blind("validation").mean()))
        return is_clearly_positive(self.costs("validation"), self.splices.jackknife("validation"), _LEAST_COST * skill)

    def stakes(self, part: OwnPart, split: str) -> Tensor:
        return self.costs(split) if self.is_costly else self.splices.episodes.lead_over_blind(split)

    def other_form(self) -> str | None:
        """An edit moves what is linear in the target. The return may rest on the same target in another form."""
        if not self.is_costly:
            return None
        regained = self.splices.with_donors("alike").returns(self._policy, "test") - self.returns("test")[1]
        if regained.mean() < _MOST_OF_THE_STAKE * self.costs("test").mean():
            return None
        return (
            f"the whole state of an episode with a like {self.splices.part.name} does restore the return. So the "
            "policy acts on it in a form that no straight edit reaches, or on something that goes with it"
        )


def _memories(context: Context, target: str) -> list[Holder]:
    return holders_at(context, own_part_by_step(context, target), context.model.subject.carried_sites())


def best_restoring(context: Context, episodes: PolicyEpisodes, target: str) -> Restoring | None:
    """At the moment that validation episodes choose, or None if no episode can go on from another's state."""
    if episodes.replay_fault or not context.model.subject.carried_sites():
        return None
    return context.once(lambda: _at_the_best_moment(context, episodes, target), (best_restoring, target))


def _at_the_best_moment(context: Context, episodes: PolicyEpisodes, target: str) -> Restoring:
    """It is where the edit gains most, or if it gains next to nothing, where another's state costs most."""
    edit = TargetEdit(tuple(holding(_memories(context, target), 0, _LEAST_CLARITY)))
    gains: dict[Restoring, float] = {}
    for moment in _MOMENTS:
        splices = Splices(episodes, edit.part, moment)
        if not any(splices.steps.equal(tried.splices.steps) for tried in gains):
            kind = Restoring(context.model.subject, splices)
            unedited, edited = kind.editor.losses(edit, "validation")
            gains[kind] = float(kind.effects(edited, unedited).mean())
    costs = {kind: float(kind.costs("validation").mean()) for kind in gains}
    merits = gains if max(gains.values()) > SMALLEST_SHARE * max(costs.values()) else costs
    return max(merits, key=merits.__getitem__)


def _evidence(kind: Restoring, found: TestedEdit, log: MeasurementLog) -> Evidence:
    splices, edit = kind.splices, found.edit
    here = log.under(variant="chosen", site=edit.site, dimensions=edit.rank)
    returns = {
        words: here.add("return", found.jackknife.mean(values), edit.part.name, condition=condition)
        for (condition, words), values in zip(
            _RETURNS.items(), [kind.returns("test")[0], *-found.losses[:, 0]], strict=True
        )
    }
    own, spliced, edited, at_random = (f"{estimate.value:z.3g}" for estimate in returns.values())
    steps = splices.steps[kind.examples("test")].unique().tolist()
    when = f"after step {steps[0]}" if len(steps) == 1 else f"{splices.moment:.0%} of the way through"
    stake = "what was lost" if kind.is_costly else "its lead over a player that sees nothing"
    finding = (
        f"Going on from another episode's state {when} takes the return from {own} to {spliced}. Putting back this "
        f"part alone, at {edit.words}, gives {edited}, against {at_random} for the best of {RANDOM_CONTROLS} random "
        f"edits of that size. The gain is {found.share.value:z.0%} of {stake}{cut_off_note(splices.episodes)}. "
        f"{found.scope}"
    )
    obstacle = why_returns_cannot_tell(found, kind.stakes(edit.part, "test"), splices.episodes) or found.obstacle
    if not obstacle and found.has_no_effect:
        obstacle = kind.other_form()
    return replace(found.evidence(finding, obstacle, returns), position=steps[0] if len(steps) == 1 else None)


def _guide_target(
    context: Context, episodes: PolicyEpisodes, target: str, path: Targets | None, log: MeasurementLog
) -> Evidence:
    kind = best_restoring(context, episodes, target)
    if kind is None and episodes.replay_fault:
        return Evidence(
            [],
            f"an environment that replays. With the same seed and actions it gave {episodes.replay_fault}. Have it "
            "draw from self.np_random after super().reset(seed=seed), and keep nothing from one episode to the next",
        )
    if kind is None:
        return Evidence([], "a state that the policy carries from step to step, and none was found")
    found = ClosedLoopTest(context, kind, kind.editor, _memories(context, target), is_momentary=True).outcome(log)
    log_paths(context.model.subject, kind, kind.splices, found.edit, path, log)
    return _evidence(kind, found, log)


def guide(context: Context, log: MeasurementLog, episodes: PolicyEpisodes, path: Targets | None) -> dict[str, Evidence]:
    """`path` is what the report follows through some episodes."""
    return {name: _guide_target(context, episodes, name, path, log) for name in episodes.truth}


def guides(context: Context, target: str) -> Evidence:
    evidence = context.outcome[target]
    return if_decodable(context, target, evidence) if evidence.contrasts else evidence
