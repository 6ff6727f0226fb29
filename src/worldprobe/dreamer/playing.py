"""A policy in several environments side by side. One step of the agent costs about as much for all as for one."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from worldprobe.analysis.seeds import derive_seed, generator_for
from worldprobe.dreamer.environments.interface import Environment, Step
from worldprobe.dreamer.networks.agent import Agent
from worldprobe.dreamer.networks.distributions import draw_noise

_HOLD = 0.8


class Policy(Protocol):
    def __call__(
        self, images: Tensor, previous: Tensor, is_first: Tensor, generators: Sequence[torch.Generator]
    ) -> list[int]:
        """An action for each of B lanes, from uint8 `images` (B, 64, 64, 3) and the actions (B,) that led to them."""


class AgentPolicy:
    """Samples the agent's actions, and carries its recurrent `state`."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.state = agent.dyn.blank(1)

    def __call__(
        self, images: Tensor, previous: Tensor, is_first: Tensor, generators: Sequence[torch.Generator]
    ) -> list[int]:
        agent = self.agent
        if len(self.state.deter) != len(images):
            self.state = agent.dyn.blank(len(images))
        noise = torch.stack(
            [draw_noise(generator, agent.shape.stoch + agent.shape.actions) for generator in generators]
        )
        self.state, actions = agent.act(self.state, *(x.to(agent.device) for x in (images, previous, is_first, noise)))
        return actions.tolist()


def random_policy(actions: int) -> Policy:
    return lambda images, previous, is_first, generators: [
        int(torch.randint(actions, (), generator=generator)) for generator in generators
    ]


def wandering_policy(moves: Sequence[int]) -> Policy:
    """Holds one of the `moves` for several steps. A random policy hardly leaves the place where it starts."""

    def choose(previous: int, generator: torch.Generator) -> int:
        holds = previous in moves and torch.rand((), generator=generator) < _HOLD
        return previous if holds else moves[int(torch.randint(len(moves), (), generator=generator))]

    return lambda images, previous, is_first, generators: list(map(choose, previous.tolist(), generators))


class Frame(NamedTuple):
    image: np.ndarray
    # episode, episode_step, action (chosen after seeing the image; 0 on a last step), reward, is_first, is_last,
    # is_terminal, and the environment's labels
    row: dict[str, Any]


class Place(NamedTuple):
    """Where a lane is. The environment has yet to take the last of the `actions`."""

    episode: int
    actions: list[int]


class Player:
    """Of B lanes, lane b plays episodes b, b + B, and so on.

    An episode's map and draws follow from `seed`, `purpose` and its number. Those of two purposes are unrelated, so
    evaluation does not repeat the maps of training.
    """

    def __init__(self, environments: Sequence[Environment], policy: Policy, seed: int, purpose: str) -> None:
        self.environments = environments
        self.policy = policy
        self.seed = seed
        self.purpose = purpose
        self.places = [Place(lane, []) for lane in range(len(environments))]

    def step(self, episodes: float = float("inf")) -> list[Frame]:
        """A frame from each lane. Lanes rest, and give none, once their next episode's number reaches `episodes`."""
        seen = {lane: self._see(lane) for lane, place in enumerate(self.places) if place.episode < episodes}
        images = np.zeros((len(self.places), 64, 64, 3), np.uint8)
        for lane, step in seen.items():
            images[lane] = step.image
        chosen = self.policy(
            torch.from_numpy(images),
            torch.tensor([actions[-1] if actions else 0 for _, actions in self.places]),
            torch.tensor([not actions for _, actions in self.places]),
            [generator_for(self.seed, f"{self.purpose} {episode}", len(actions)) for episode, actions in self.places],
        )
        return [self._note(lane, step, chosen[lane]) for lane, step in seen.items()]

    def return_to(self, places: Sequence[Place]) -> None:
        """Bring each environment to where it was, by playing its unfinished episode again."""
        for lane, (episode, actions) in enumerate(places):
            self.places[lane] = Place(episode, [])
            for action in actions:
                self._see(lane)
                self.places[lane].actions.append(action)

    def _see(self, lane: int) -> Step:
        environment = self.environments[lane]
        episode, actions = self.places[lane]
        if actions:
            return environment.step(actions[-1])
        return environment.reset(derive_seed(self.seed, self.purpose, episode))

    def _note(self, lane: int, step: Step, action: int) -> Frame:
        episode, actions = self.places[lane]
        row = {
            "episode": episode,
            "episode_step": len(actions),
            "action": 0 if step.is_last else action,
            "reward": step.reward,
            "is_first": not actions,
            "is_last": step.is_last,
            "is_terminal": step.is_terminal,
        }
        actions.append(action)
        if step.is_last:
            self.places[lane] = Place(episode + len(self.places), [])
        return Frame(step.image, row | step.labels)
