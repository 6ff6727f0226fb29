"""The edit that puts an episode's own target back into its donor's state, and the moment at which it is made."""

from functools import cached_property

import torch
from torch import Tensor

from worldprobe.core.causal.edits import Editor, TargetEdit
from worldprobe.core.causal.holders import Holder, holding
from worldprobe.core.causal.own_part import OwnPart
from worldprobe.core.context import Context
from worldprobe.policies.arena import Playthrough
from worldprobe.policies.recording import PolicyEpisodes
from worldprobe.policies.splices import Splices
from worldprobe.policies.subject import PolicySubject
from worldprobe.policies.trial import holders_at, is_clearly_positive, own_part_by_step

# As shares of an episode, with the likeliest first. They are dense at the start, where a cue is soon acted on.
_MOMENTS = (0.5, 0.75, 0.25, 1.0, 0.12, 0.05, 0.0)
# Another's state must cost this share of the policy's skill, or else that skill is what is at stake.
_LEAST_COST = 0.02
_MOST_OF_THE_STAKE = 0.5
_LEAST_CLARITY = 0.05
_LEAST_SIZE = 0.5  # Of an edit, as a share of its greatest size at any moment.


class Restoring:
    """The `EditKind` that gives a donor's state the episode's own target. Its effect is the gain in return.

    A policy that keeps a window or a cache of earlier steps has no one carried state, so each of those steps is edited.
    """

    metric = "share_restored"
    control_words = "the best random edit"
    may_lower_the_loss = False
    is_made_at_one_step = False

    def __init__(self, policy: PolicySubject, splices: Splices) -> None:
        self.splices = splices
        self.jackknife = splices.jackknife("test")
        self.editor = Editor(splices.subject(policy), self)
        self.is_momentary = bool(policy.carried_sites())
        self._policy = policy
        self._returns: dict[str, Tensor] = {}

    def examples(self, split: str) -> Tensor:
        return self.splices.episodes.numbers(split)

    def rows(self, part: OwnPart, split: str) -> Tensor:
        episodes = self.examples(split)
        return self.splices.rows(episodes) if self.is_momentary else self.splices.replayed_rows(episodes)

    def changes(self, part: OwnPart, rows: Tensor, split: str, cases: Tensor) -> Tensor:
        return part.values[rows] - part.values[self.splices.donor_rows(rows)]

    def losses(self, outputs: Playthrough, split: str, cases: Tensor) -> Tensor:
        return -torch.from_numpy(outputs.returns)[None]

    def effects(self, edited: Tensor, unedited: Tensor) -> Tensor:
        return unedited[0] - edited[0]

    def size_of(self, edit: TargetEdit) -> float:
        """How far the `edit` pushes a validation episode's states, on average."""
        rows = self.rows(edit.part, "validation")
        changes = self.changes(edit.part, rows, "validation", torch.arange(len(rows)))[:, None]
        return sum(float((changes @ one.gains[edit.part.group[rows]]).norm(dim=2).mean()) for one in edit.holders)

    def returns(self, split: str) -> Tensor:
        """The returns (2, n) of going on from the episode's own state, and from its donor's."""
        if split not in self._returns:
            both = (self.splices.with_donors("own"), self.splices)
            self._returns[split] = torch.stack([one.returns(self._policy, split) for one in both])
        return self._returns[split]

    def costs(self, split: str) -> Tensor:
        """The return (n,) that each episode loses by going on from the donor's state."""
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
            "policy acts on it in a form or at a site that the edit does not reach, or on something that goes with it"
        )


def memories(context: Context, target: str) -> list[Holder]:
    policy = context.model.subject
    sites = policy.sites_in_play(policy.carried_sites() or policy.sites)
    return holders_at(context, own_part_by_step(context, target), sites)


def best_restoring(context: Context, episodes: PolicyEpisodes, target: str) -> Restoring | None:
    """Returns the edit at the moment that validation episodes choose, or None if the environment does not replay."""
    if episodes.replay_fault:
        return None
    return context.once(lambda: _at_the_best_moment(context, episodes, target), (best_restoring, target))


def _at_the_best_moment(context: Context, episodes: PolicyEpisodes, target: str) -> Restoring:
    """The best moment is where the edit gains most, or with no clear gain where another's state costs most."""
    edit = TargetEdit(tuple(holding(memories(context, target), 0, _LEAST_CLARITY)))
    gains: dict[Restoring, Tensor] = {}
    for moment in _MOMENTS:
        splices = Splices(episodes, edit.part, moment)
        if not any(splices.steps.equal(tried.splices.steps) for tried in gains):
            kind = Restoring(context.model.subject, splices)
            unedited, edited = kind.editor.losses(edit, "validation")
            gains[kind] = kind.effects(edited, unedited)
    clear = [kind for kind in gains if is_clearly_positive(gains[kind], kind.splices.jackknife("validation"))]
    if clear:
        return max(clear, key=lambda kind: float(gains[kind].mean()))
    # Before the state holds the target there is nothing to put back, and no gain would prove nothing.
    sizes = {kind: kind.size_of(edit) for kind in gains}
    telling = [kind for kind in gains if sizes[kind] >= _LEAST_SIZE * max(sizes.values())]
    return max(telling, key=lambda kind: float(kind.costs("validation").mean()))
