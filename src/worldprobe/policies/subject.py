"""A policy as the subject of a study. It is read on its recorded episodes, and can be edited while it plays."""

import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from worldprobe.analysis.seeds import generator_for
from worldprobe.core.dataset import Dataset
from worldprobe.core.dynamics.step_inputs import StepInputs
from worldprobe.core.fingerprints import content_key
from worldprobe.errors import InputError
from worldprobe.policies.arena import Playthrough, play
from worldprobe.policies.recording import PolicyEpisodes
from worldprobe.policies.unrolled import UnrolledPolicy
from worldprobe.policies.wrappers import policy_name
from worldprobe.store.activations import SiteName
from worldprobe.subjects.contract import STEPS, Visit
from worldprobe.subjects.module.inputs import Slot
from worldprobe.subjects.module.subject import ModuleSubject
from worldprobe.subjects.module.taps import PassSize, Tap, watching

_SURVEYED_EPISODES = 32
_SURVEYED_FRAMES = 2_000


class PolicySubject(ModuleSubject):
    def __init__(
        self,
        unrolled: UnrolledPolicy,
        episodes: PolicyEpisodes,
        sites: Sequence[SiteName] | str | None,
        untrained: Callable[[], nn.Module] | None,
    ) -> None:
        form = {name: Slot(name) for name in episodes.observations}
        jumbled = _jumbled(episodes)
        super().__init__(unrolled, form, jumbled, sites, untrained)
        if sites is None:
            # Logits are a site where two heads add up to them, and a probe cannot read those of forbidden actions.
            states = self.read_edited(jumbled.by_step(), self.sites_in_play(self.sites), ())
            self.sites = self._usual.names = [str(site) for site, rows in states.items() if rows.isfinite().all()]
        self._unrolled = unrolled
        self._inputs = episodes.observations
        self._actions = episodes.arena.actions
        self.name = policy_name(unrolled.policy)
        if not self.sites_in_play(self.sites):
            raise InputError("None of the policy's sites runs once at each step. Name others with `sites`.")

    def sites_in_play(self, sites: Iterable[SiteName]) -> list[SiteName]:
        """Returns the `sites` that run once at each step. A cache that grows may have all steps in one call."""
        taps = self.network.survey.taps
        return [site for site in sites if self.info(site).stream == STEPS and _runs_at_each_step(taps[str(site)])]

    def step_inputs(self, examples: Dataset) -> StepInputs | None:
        inputs = super().step_inputs(examples)
        if inputs is None or self._actions.kind == "amounts":
            return inputs
        return replace(inputs, probabilities=self._actions.probabilities)

    def play(self, game: Playthrough, sites: Collection[SiteName], visit: Visit, rows: int) -> None:
        """Does what `Network.forward` does, in closed loop. The game shows the policy so many `rows` at each step."""
        taps = {str(site): self.network.survey.taps[str(site)] for site in sites}
        # An edited episode may last longer than any that was recorded.
        endless = {
            name: replace(tap, calls=range(tap.calls.start, sys.maxsize, tap.calls.step)) for name, tap in taps.items()
        }
        with watching(self._unrolled, endless, PassSize(rows, {}), visit):
            play(self._unrolled, game)


def _runs_at_each_step(tap: Tap) -> bool:
    return len(tap.calls) > 1 or tap.opening is not None


def _jumbled(episodes: PolicyEpisodes) -> Dataset:
    """Distinct observations in a random order, on which the network's axes are measured.

    That takes inputs that differ from row to row and from step to step, and real episodes may be nearly all alike.
    """
    generator = generator_for(0, "jumbled")
    steps = episodes.real.shape[1]
    real = episodes.real.nonzero()
    # A cue may be shown only at the start of a long episode.
    places = torch.cat([real[real[:, 1] == 0], real[torch.randperm(len(real), generator=generator)]])
    tried = torch.cat([places[:_SURVEYED_FRAMES], places[-_SURVEYED_FRAMES:]]).tolist()
    by_content = {
        content_key([part[episode, step] for part in episodes.observations.values()]): (episode, step)
        for episode, step in tried
    }
    if len(by_content) < 2:
        raise InputError("The policy is shown the same observation at every step, so it can know nothing of its world.")
    drawn: Tensor = torch.randint(len(by_content), (_SURVEYED_EPISODES, steps), generator=generator)
    episode, step = torch.tensor(list(by_content.values()))[drawn].unbind(2)
    inputs = {name: part[episode, step] for name, part in episodes.observations.items()}
    return Dataset(inputs, mask=torch.ones_like(drawn, dtype=torch.bool))
