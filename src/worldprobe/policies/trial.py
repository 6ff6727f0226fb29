"""What the two tests by the return share: the core's causal test, with its passes made in closed loop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Estimate, Jackknife
from worldprobe.core.causal.edits import EditKind, Editor, TargetEdit
from worldprobe.core.causal.holders import Holder
from worldprobe.core.causal.own_part import OwnPart
from worldprobe.core.causal.trial import CausalTest, TestedEdit
from worldprobe.core.claims import Contrast, Evidence
from worldprobe.core.context import Context
from worldprobe.core.log import MeasurementLog
from worldprobe.core.subspace import SMALLEST_SHARE
from worldprobe.policies.recording import PolicyEpisodes
from worldprobe.store.activations import SiteName

# With fewer changed returns than this, an interval cannot be trusted to allow for those that were not seen.
_FEW_CHANGES = 5
# An event that n episodes never show can still have a rate of this many in n, at the tail of a verdict's bounds.
_UNSEEN_CHANGES = 4.6


def own_part_by_step(context: Context, target: str) -> OwnPart:
    """Returns the own part with a row for each step, since in closed loop nobody knows which step will be the last."""

    def made() -> OwnPart:
        part = OwnPart.of(context, target)
        return part.at_all_steps(context) or part

    return context.once(made, (own_part_by_step, target))


def holders_at(context: Context, part: OwnPart, sites: Sequence[SiteName]) -> list[Holder]:
    def made(site: SiteName) -> Holder:
        return context.once(lambda: Holder(context.model, part, site), (Holder, part, site))

    return [made(site) for site in dict.fromkeys(sites)]


@dataclass(frozen=True)
class _MomentaryEdit(TargetEdit):
    """An edit that is made at one step of each episode, though not at the same step in all."""

    @property
    def site(self) -> SiteName:
        return TargetEdit(self.holders, step=0).site


class ClosedLoopTest(CausalTest):
    """The `editor` plays the episodes, and only these `holders` are tried. The loss is the return, with a minus."""

    def __init__(
        self, context: Context, kind: EditKind, editor: Editor, holders: list[Holder], is_momentary: bool = False
    ) -> None:
        super().__init__(context, holders[0].part, kind)
        self._editor = editor
        self._is_momentary = is_momentary
        self.holders = holders
        self._scanned = [site for site in self._scanned if site in (holder.site for holder in holders)]

    def _chosen(self, holders: Sequence[Holder]) -> TargetEdit:
        edit = super()._chosen(holders)
        return _MomentaryEdit(edit.holders) if self._is_momentary else edit


def logged_returns(
    found: TestedEdit, conditions: Mapping[str, str], returns: Sequence[Tensor], log: MeasurementLog
) -> dict[str, Estimate]:
    """Logs the mean of the `returns` (n,) in each of the `conditions`, and gives it under that condition's words."""
    edit = found.edit
    here = log.under(variant="chosen", site=edit.site, dimensions=edit.rank)
    return {
        words: here.add("return", found.jackknife.mean(values), edit.part.name, condition=condition)
        for (condition, words), values in zip(conditions.items(), returns, strict=True)
    }


def is_clearly_positive(values: Tensor, jackknife: Jackknife, least: float = 0) -> bool:
    """Whether the mean of `values` (n,), one for each episode, is shown to be above `least`."""
    return jackknife.mean(values).bounds(Contrast.tail)[0] > least


def lack_of_skill(episodes: PolicyEpisodes, log: MeasurementLog) -> Evidence | None:
    """No edit can settle anything for a policy that does no better than a blind player, so none is played."""
    jackknife = episodes.jackknife
    if is_clearly_positive(episodes.lead_over_blind("test"), jackknife):
        return None
    returns = {"model": episodes.returns[episodes.numbers("test")], "constant": episodes.blind_returns["test"]}
    own, blind = (log.add("return", jackknife.mean(values), condition=name) for name, values in returns.items())
    advice = ". Its reward may come later: raise `steps`" if episodes.is_cut_off.any() else ""
    return Evidence(
        [Contrast("a player that sees nothing", own, blind, 0)],
        f"The policy's mean return is {own.value:z.3g}, against {blind.value:z.3g} for a player that sees nothing",
        obstacle=f"it is not shown to do better, so it has no return to lose{advice}",
    )


def why_returns_cannot_tell(found: TestedEdit, stakes: Tensor) -> str | None:
    """`stakes` (n,) are those of the test episodes."""
    if not is_clearly_positive(stakes, found.jackknife):
        return "the policy is not shown to have any return to lose in the test episodes"
    changed = int((found.losses[1] != found.losses[0]).sum())
    typical_change = stakes.square().sum() / stakes.abs().sum()
    unseen_share = _UNSEEN_CHANGES * typical_change / stakes.sum()
    if found.has_no_effect and changed < _FEW_CHANGES and unseen_share > SMALLEST_SHARE:
        return f"{len(stakes)} test episodes are too few to rule out a loss that is rare. Give more `episodes`"
    return None


def cut_off_note(episodes: PolicyEpisodes) -> str:
    """Returns a sentence on episodes that were cut off, or nothing. It begins with the full stop of the one before."""
    share = float(episodes.is_cut_off.to(torch.float64).mean())
    return f". Only the first {episodes.arena.steps:,} steps count, and {share:.0%} of episodes go on" if share else ""
