"""An episode goes on from the state that the policy had in another, its donor.

The policy is shown the donor's observations up to some step, while the environment takes the episode's own recorded
actions. Then the policy plays on. So the state is never taken apart, and it may have any form.
"""

from collections.abc import Collection, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Jackknife
from worldprobe.analysis.seeds import generator_for
from worldprobe.core.causal.own_part import OwnPart
from worldprobe.core.dataset import Dataset
from worldprobe.dreamer.environments.labelled import Targets
from worldprobe.policies.arena import LANES, Playthrough
from worldprobe.policies.recording import PolicyEpisodes
from worldprobe.policies.subject import PolicySubject
from worldprobe.store.activations import SiteName
from worldprobe.subjects.contract import Batch, SiteInfo, Visit
from worldprobe.subjects.network import NetworkSubject

Donors = Literal["unlike", "alike", "own"]
"""A donor differs in the target, or shares it, or is the episode itself."""

_CANDIDATES = 16
# A donor is to share the episode's other targets above all, so that what it lacks is the one that is tested.
_WEIGHT_OF_RIVALS = 2
_CLEAR_DIFFERENCE = 1.0  # In standard deviations.
_NO_ROW = -1


class Splices:
    """Splices the validation and test episodes at a `moment`, from 0 at their first step to 1 at the last but one.

    `steps` (n,) is the last step at which each is shown its donor's observation. `donors` (n,) share its split.
    """

    def __init__(self, episodes: PolicyEpisodes, part: OwnPart, moment: float, donors: Donors = "unlike") -> None:
        self.episodes = episodes
        self.part = part
        self.moment = moment
        self._row = torch.full(episodes.real.shape, _NO_ROW)
        self._row[part.example, part.step] = torch.arange(len(part.example))
        wanted = moment * (episodes.lengths - 2).clamp_min(0)
        away = (torch.arange(self._row.shape[1]) - wanted[:, None]).abs()
        self.steps = away.where(self._row != _NO_ROW, torch.inf).argmin(dim=1)
        self.donors = torch.arange(len(episodes))
        for split in ("validation", "test") if donors != "own" else ():
            self.donors[episodes.numbers(split)] = self._chosen_donors(split, 1 if donors == "unlike" else -1)

    def _chosen_donors(self, split: str, sign: int) -> Tensor:
        """Returns each episode's best donor among a few drawn at random. One that outlasts them all is its own.

        A donor's merit is its distance in the target, capped and times the `sign`, minus its weighted distance in the
        other targets.
        """
        own = self.episodes.numbers(split)
        generator = generator_for(self.part.data.seed, f"{split} donors")
        ahead = torch.randint(1, len(own), (len(own), _CANDIDATES), generator=generator)
        candidates = own[(torch.arange(len(own))[:, None] + ahead) % len(own)]
        theirs = self._row[candidates, self.steps[own, None]]

        def distances(columns: Tensor) -> Tensor:
            return (columns[theirs] - columns[self.rows(own), None]).square().mean(dim=2).sqrt().nan_to_num(0)

        # Any clear difference is as good as another, or else the rarest class would give nearly all donors.
        unlikeness = distances(self.part.values).clamp_max(_CLEAR_DIFFERENCE)
        merits = sign * unlikeness - _WEIGHT_OF_RIVALS * distances(self.part.plain_rivals)
        best = merits.where(theirs != _NO_ROW, -torch.inf).argmax(dim=1, keepdim=True)
        return candidates.gather(1, best)[:, 0].where((theirs != _NO_ROW).any(dim=1), own)

    def with_donors(self, donors: Donors) -> "Splices":
        return Splices(self.episodes, self.part, self.moment, donors)

    def rows(self, episodes: Tensor) -> Tensor:
        """Returns the rows (m,) of the own part at which these `episodes` (m,) are spliced."""
        return self._row[episodes, self.steps[episodes]]

    def replayed_rows(self, episodes: Tensor) -> Tensor:
        """The rows of all steps at which these `episodes` are shown their donors' observations."""
        part = self.part
        rows = (torch.isin(part.example, episodes) & (part.step <= self.steps[part.example])).nonzero()[:, 0]
        return rows[self.donor_rows(rows) != _NO_ROW]

    def donor_rows(self, rows: Tensor) -> Tensor:
        """Returns, for each of the `rows` (m,), the row of its episode's donor at the same step."""
        return self._row[self.donors[self.part.example[rows]], self.part.step[rows]]

    def jackknife(self, split: str) -> Jackknife:
        """An episode is left out with its own block of episodes, and with its donor's."""
        own = self.episodes.numbers(split)
        data = self.part.data.inputs.examples
        blocks = data.jackknife_over(getattr(data, split)).kept
        return Jackknife(blocks * blocks[:, torch.searchsorted(own, self.donors[own])])

    def subject(self, policy: PolicySubject, watched: Targets | None = None) -> NetworkSubject:
        """Returns a subject whose `run` plays a dataset's episodes, under any edits, and gives the `Playthrough`."""
        return NetworkSubject(_SplicedNetwork(policy, self, watched))

    def returns(self, policy: PolicySubject, split: str) -> Tensor:
        """The return (m,) of each spliced episode of the split, with no edit."""
        subject = self.subject(policy)
        data = self.part.data.take(self.rows(self.episodes.numbers(split)))
        return torch.cat([torch.from_numpy(subject.run(data.take(rows)).returns) for rows in subject.batches(data)])


class _SplicedPlay(Playthrough):
    def __init__(self, splices: Splices, episodes: Tensor, watched: Targets | None) -> None:
        super().__init__(splices.episodes.arena, episodes, watched)
        self._recorded = splices.episodes
        self._donors = splices.donors[episodes]
        self._last_replayed = splices.steps[episodes]
        # A reading of the states may ask for any step that was recorded.
        self._fewest_steps = int(splices.episodes.lengths[episodes].max())

    def observe(self) -> Mapping[str, Tensor] | None:
        if not self.playing and self.step >= self._fewest_steps:
            return None
        shown = {name: torch.from_numpy(part) for name, part in self.observed.items()}
        is_replayed = self.step <= self._last_replayed
        if not is_replayed.any():
            return shown
        donors = self._donors[is_replayed]
        return {
            name: part.index_put((is_replayed,), self._recorded.observations[name][donors, self.step])
            for name, part in shown.items()
        }

    def act(self, decision: Any) -> None:
        actions = self.drawn(decision, len(self.episodes)).copy()
        is_replayed = (self.step <= self._last_replayed).numpy()
        if is_replayed.any():
            actions[is_replayed] = self._recorded.actions[self.episodes.numpy()[is_replayed], self.step]
        self.advance(actions)


class _SplicedNetwork:
    """The policy under the contract for networks, with the spliced episodes as its inputs."""

    batch_size = LANES

    def __init__(self, policy: PolicySubject, splices: Splices, watched: Targets | None) -> None:
        self._policy = policy
        self._splices = splices
        self._watched = watched
        self.name = policy.name
        self.key = policy.key
        self.device = policy.device
        self.dtype = policy.dtype

    def sites(self) -> Mapping[SiteName, SiteInfo]:
        return self._policy.network.sites()

    def encode(self, examples: Dataset) -> Batch:
        return Batch(examples.numbers, len(examples), self._policy.network.encode(examples).masks)

    def forward(
        self, batch: Batch, sites: Collection[SiteName], visit: Visit, *, reads_only: bool = False
    ) -> Playthrough:
        def at_recorded_steps(site: SiteName, states: Tensor, first: int) -> Tensor:
            return visit(site, states, first) if first < self._splices.episodes.real.shape[1] else states

        game = _SplicedPlay(self._splices, batch.inputs, self._watched)
        self._policy.play(game, sites, at_recorded_steps, batch.count)
        return game

    def redrawn(self, seed: int) -> None:
        return None
