"""A policy in an environment, one step at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from worldprobe.dreamer.agent import Agent
from worldprobe.dreamer.distributions import stream, stream_seed
from worldprobe.dreamer.environments.interface import Environment


class Policy(Protocol):
    def __call__(self, image: np.ndarray, previous: int, is_first: bool, generator: torch.Generator) -> int: ...


class AgentPolicy:
    """Samples the agent's actions, and carries its recurrent `state`."""

    def __init__(self, agent: Agent) -> None:
        self.agent, self.state = agent, agent.dyn.blank(1)

    def __call__(self, image: np.ndarray, previous: int, is_first: bool, generator: torch.Generator) -> int:
        self.state, action = self.agent.act(self.state, torch.from_numpy(image), previous, is_first, generator)
        return action


def random_policy(actions: int) -> Policy:
    return lambda image, previous, is_first, generator: int(torch.randint(actions, (), generator=generator))


class Frame(NamedTuple):
    image: np.ndarray
    # episode, episode_step, action (chosen after seeing the image; 0 on a last step), reward, is_first, is_last,
    # is_terminal, and the environment's labels
    row: dict[str, Any]


class Player:
    """Plays episode after episode. Those of two `purpose`s are unrelated, so evaluation never meets a training map."""

    def __init__(self, environment: Environment, policy: Policy, seed: int, purpose: str) -> None:
        self.environment, self.policy, self.seed, self.purpose = environment, policy, seed, purpose
        self.episode = 0
        self.actions: list[int] = []  # of this episode; the environment has yet to take the last

    def step(self) -> Frame:
        is_first, previous = not self.actions, self.actions[-1] if self.actions else 0
        seen = self.environment.reset(self._episode_seed()) if is_first else self.environment.step(previous)
        generator = stream(self._episode_seed(), "acting", len(self.actions))
        action = self.policy(seen.image, previous, is_first, generator)
        row = {
            "episode": self.episode,
            "episode_step": len(self.actions),
            "action": 0 if seen.is_last else action,
            "reward": seen.reward,
            "is_first": is_first,
            "is_last": seen.is_last,
            "is_terminal": seen.is_terminal,
        }
        self.actions.append(action)
        if seen.is_last:
            self.episode, self.actions = self.episode + 1, []
        return Frame(seen.image, row | seen.labels)

    def return_to(self, episode: int, actions: Sequence[int]) -> None:
        """Bring the environment to where it was, by playing the unfinished episode again."""
        self.episode, self.actions = episode, list(actions)
        if actions:
            self.environment.reset(self._episode_seed())
            for action in actions[:-1]:
                self.environment.step(action)

    def _episode_seed(self) -> int:
        return stream_seed(self.seed, self.purpose, self.episode)
