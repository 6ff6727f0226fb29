"""Is the target needed? The policy plays on with its own part erased at every step, and the return should fall.

An edited episode soon leaves the recorded one. So an unedited copy of the policy, its *shadow*, is shown the same
observations, and the states are held where the shadow's would lie without the own part of the truth as it now is.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldprobe.core.causal.edits import Editor, TargetEdit
from worldprobe.core.causal.holders import Holder
from worldprobe.core.causal.own_part import OwnPart, in_groups, slopes
from worldprobe.core.causal.pushes import Hold, RowDirections, Starts
from worldprobe.core.claims import Evidence
from worldprobe.core.context import Context
from worldprobe.core.log import MeasurementLog
from worldprobe.core.subspace import RANDOM_CONTROLS
from worldprobe.core.targets import Target
from worldprobe.policies.arena import Playthrough, in_batches
from worldprobe.policies.recording import PolicyEpisodes
from worldprobe.policies.restoring import Restoring, best_restoring
from worldprobe.policies.subject import PolicySubject
from worldprobe.policies.trial import (
    ClosedLoopTest,
    cut_off_note,
    holders_at,
    lack_of_skill,
    logged_returns,
    own_part_by_step,
    why_returns_cannot_tell,
)
from worldprobe.store.activations import SiteName

_FEWEST_ROWS = 10
_MOST_REFERENCE_ROWS = 2_000
_LEAST_OWN_SHARE = 0.02
_RETURNS = {
    "unedited": "with nothing erased",
    "model": "with the target erased",
    "random": "after the worst random edit",
    "constant": "a player that sees nothing",
}

_Pushes = dict[SiteName, list[Tensor]]
"""The amounts (lanes, r) by which each site was pushed, step by step."""


class _LiveOwnPart:
    """The own `part` of any truth: that of the nearest recorded step, and a linear correction for what differs."""

    def __init__(self, part: OwnPart, episodes: PolicyEpisodes, targets: Mapping[str, Target]) -> None:
        self._part = part
        self._widths = {name: values.shape[2] for name, values in episodes.truth.items()}
        self._classes = {name: torch.tensor(target.classes) for name, target in targets.items()}
        recorded = self._columns({name: values[part.example, part.step] for name, values in episodes.truth.items()})
        fitted = part.fitted[recorded[part.fitted].isfinite().all(dim=1)]
        self._scale = recorded[fitted].std(dim=0).clamp_min(1e-12)
        self._references: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        for group, rows in in_groups(fitted, part.group):
            if len(rows) >= _FEWEST_ROWS:
                rows = rows[:: 1 + len(rows) // _MOST_REFERENCE_ROWS]
                columns = recorded[rows] / self._scale
                own = part.own[rows].double()
                self._references[group] = (columns, own, slopes(columns, own))

    def _columns(self, truth: Mapping[str, Tensor]) -> Tensor:
        """Joins each target's values (m, k) into columns (m, j). Classes become one-hot, and what is missing is NaN."""
        columns = []
        for name, values in truth.items():
            if len(self._classes[name]):
                one_hot = (values[..., None] == self._classes[name]).to(values.dtype)
                columns.append(one_hot.where(values[..., None].isfinite(), torch.nan).flatten(1))
            else:
                columns.append(values)
        return torch.cat(columns, dim=1)

    def now(self, game: Playthrough) -> tuple[int, Tensor]:
        """The group of rows that stands for the game's step, and the own part (lanes, r), which is 0 where unknown."""
        own = torch.zeros(len(game.episodes), self._part.own.shape[1])
        wanted = game.step if self._part.by_step else 0
        group = max((group for group in self._references if group <= wanted), default=None)
        if group is None:
            return 0, own
        found = [game.truth(game.arena.targets, lane) for lane in game.playing]
        truth = {
            name: torch.tensor([one.get(name, [np.nan] * width) for one in found], dtype=torch.float64).view(-1, width)
            for name, width in self._widths.items()
        }
        columns = self._columns(truth) / self._scale
        references, theirs, slope = self._references[group]
        nearest = torch.cdist(columns.nan_to_num(0), references).argmin(dim=1)
        own[game.playing] = (theirs[nearest] + (columns - references[nearest]) @ slope).nan_to_num(0).float()
        return group, own


class _ShadowedPlay(Playthrough):
    """The policy gets each observation twice. The first half of its rows act, and the second half are their shadows."""

    def observe(self) -> Mapping[str, Tensor] | None:
        tensors = super().observe()
        return tensors and {name: torch.cat([part, part]) for name, part in tensors.items()}

    def act(self, decision: Any) -> None:
        self.advance(self.drawn(decision, 2 * len(self.episodes))[: len(self.episodes)])


class _ErasingInPlay:
    """The `EditKind` that removes a target's own part at each step. Its effect is the fall in the return."""

    metric = "share_lost"
    control_words = "the worst random edit"
    may_lower_the_loss = True
    is_made_at_one_step = False

    def __init__(self, episodes: PolicyEpisodes, part: OwnPart, restoring: Restoring | None) -> None:
        self.episodes = episodes
        self.targets = part.truth
        self.jackknife = episodes.jackknife
        # As for any network, to lose a target costs about half of what it costs to be given another's.
        skill = float(episodes.lead_over_blind("validation").mean())
        cost = float(restoring.costs("validation").mean()) / 2 if restoring and restoring.is_costly else skill
        self._resting_on_it = cost / skill if 0 < cost < skill else 1

    def examples(self, split: str) -> Tensor:
        return self.episodes.numbers(split)

    def rows(self, part: OwnPart, split: str) -> Tensor:
        return torch.isin(part.example, self.examples(split)).nonzero()[:, 0]

    def changes(self, part: OwnPart, rows: Tensor, split: str, cases: Tensor) -> Tensor:
        return -part.own[rows]

    def losses(self, outputs: Playthrough, split: str, cases: Tensor) -> Tensor:
        return -torch.from_numpy(outputs.returns)[None]

    def effects(self, edited: Tensor, unedited: Tensor) -> Tensor:
        return edited[0] - unedited[0]

    def stakes(self, part: OwnPart, split: str) -> Tensor:
        return self.episodes.lead_over_blind(split) * self._resting_on_it * max(part.share, _LEAST_OWN_SHARE)


class _PlayingEditor(Editor):
    """Scores an edit in closed loop. The checks that the edit shows and carries on are made on recorded episodes."""

    def __init__(self, policy: PolicySubject, kind: _ErasingInPlay) -> None:
        super().__init__(policy, kind)
        self._policy = policy
        self._episodes = kind.episodes
        self._live = cache(partial(_LiveOwnPart, episodes=kind.episodes, targets=kind.targets))
        self._played = cache(self._batch_losses)
        self._pushes: dict[tuple[TargetEdit, str, int], _Pushes] = {}

    def losses(self, edit: TargetEdit, split: str, controls: Sequence[int] = ()) -> Tensor:
        trials = [(TargetEdit(()), None), (edit, None), *((edit, control) for control in controls)]
        batches = range(len(in_batches(self._kind.examples(split))))
        return torch.stack(
            [torch.cat([self._played(*trial, split, one) for one in batches], dim=1) for trial in trials]
        )

    def _batch_losses(self, edit: TargetEdit, control: int | None, split: str, batch: int) -> Tensor:
        """Returns the losses (1, b) of one batch. A `control` repeats the edit's pushes, in its own directions."""
        cases = in_batches(torch.arange(len(self._kind.examples(split))))[batch]
        game = _ShadowedPlay(self._episodes.arena, self._kind.examples(split)[cases])
        pushes = self._pushes.setdefault((edit, split, batch), defaultdict(list))
        holders = {holder.site: holder for holder in edit.holders}
        own_at = cache(lambda step: self._live(edit.part).now(game))

        def visit(site: SiteName, states: Tensor, step: int) -> Tensor:
            change: Callable[[Tensor], Tensor]
            if control is None:
                change = partial(_erased, holders[site], *own_at(game.step), pushes[site])
            else:
                # Under a control an episode may outlast the edited ones, and then their last push is repeated.
                amounts = pushes[site][min(step, len(pushes[site]) - 1)]
                change = partial(_pushed, holders[site].controls[control], amounts)
            return self._policy.info(site).pooling.changed(states[:, 0], change)[:, None]

        self._policy.play(game, holders, visit, 2 * len(cases))
        return self._kind.losses(game, split, cases)


def _for_all(bases: Tensor, lanes: int) -> RowDirections:
    return RowDirections(bases[None], torch.zeros(lanes, dtype=torch.long))


def _erased(holder: Holder, group: int, own: Tensor, pushes: list[Tensor], states: Tensor) -> Tensor:
    """The `states` (2 * lanes, d), with the `own` part (lanes, r) out of the first half. It adds to the `pushes`."""
    acting, shadows = states.chunk(2)
    lanes = torch.arange(len(own))
    origin = Starts(_for_all(holder.bases[group], len(own)))
    origin.apply(shadows, lanes)
    hold = Hold(origin, -own @ holder.gains[group])
    erased = hold.apply(acting, lanes)
    pushes.append(hold.amounts)
    return torch.cat([erased, shadows])


def _pushed(bases: Tensor, amounts: Tensor, states: Tensor) -> Tensor:
    acting, shadows = states.chunk(2)
    return torch.cat([_for_all(bases, len(amounts)).moved(acting, torch.arange(len(amounts)), amounts), shadows])


def _erase_target(context: Context, episodes: PolicyEpisodes, name: str, log: MeasurementLog) -> Evidence:
    policy = context.model.subject
    part = own_part_by_step(context, name)
    restoring = best_restoring(context, episodes, name)
    kind = _ErasingInPlay(episodes, part, restoring)
    holders = holders_at(context, part, policy.sites_in_play([*policy.carried_sites(), *policy.sites]))
    found = ClosedLoopTest(context, kind, _PlayingEditor(policy, kind), holders).outcome(log)
    returns = logged_returns(found, _RETURNS, [*-found.losses[:, 0], episodes.blind_returns["test"]], log)
    before, erased, at_random, blind = (f"{estimate.value:z.3g}" for estimate in returns.values())
    share = f"That is {found.share.value:z.0%} of the skill that could rest on it"
    finding = (
        f"Erasing it at {found.edit.words} while the policy plays takes the return from {before} to {erased}, against "
        f"{at_random} for the worst of {RANDOM_CONTROLS} random edits of that size and {blind} for a player that sees "
        f"nothing. {'The policy reads it, and is misled' if found.is_reversed else share}{cut_off_note(episodes)}. "
        f"{found.scope}"
    )
    obstacle = why_returns_cannot_tell(found, kind.stakes(part, "test")) or found.obstacle
    if not obstacle and found.has_no_effect and restoring:
        obstacle = restoring.other_form()
    return found.evidence(finding, obstacle, returns)


def erase_in_play(context: Context, log: MeasurementLog, episodes: PolicyEpisodes) -> dict[str, Evidence]:
    unskilled = lack_of_skill(episodes, log)
    return {name: unskilled or _erase_target(context, episodes, name, log) for name in episodes.truth}
