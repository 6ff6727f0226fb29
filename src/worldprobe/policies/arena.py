"""Episodes of a Gymnasium environment, played side by side."""

import random
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from worldprobe.analysis.seeds import derive_seed
from worldprobe.core.steps import even_parts
from worldprobe.dreamer.environments.gymnasium import make_gymnasium
from worldprobe.dreamer.environments.labelled import Targets, read_targets
from worldprobe.errors import InputError
from worldprobe.policies.spaces import ActionLayout, ObservationLayout, within_space
from worldprobe.policies.unrolled import UnrolledPolicy
from worldprobe.subjects.borrowing import repeatable
from worldprobe.subjects.module.calls import Caller

LANES = 128
"""The most episodes that are played at once, each in a copy of the environment."""

_GIVE_A_MAKER = "Give a Gymnasium id, or a function that makes a new environment at each call"


class Arena:
    """Copies of an `environment`. An episode's number and the `seed` fix its reset, and it has at most `steps`."""

    def __init__(
        self, environment: str | Callable[[], Any], targets: Targets, steps: int, seed: int, deterministic: bool
    ) -> None:
        if not isinstance(environment, str) and not callable(environment):
            raise InputError(f"The environment is a {type(environment).__name__}. {_GIVE_A_MAKER}.")
        self.targets = targets
        self.steps = steps
        self.seed = seed
        self.deterministic = deterministic
        self._environment = environment
        self._copies: list[gymnasium.Env] = []
        first, _ = self.copies(2)
        self.name = first.spec.id if first.spec else type(first.unwrapped).__name__
        self.action_space = first.action_space
        self.actions = ActionLayout.of(first.action_space)
        self.observations = ObservationLayout(first.observation_space)

    def copies(self, count: int) -> list[gymnasium.Env]:
        while len(self._copies) < count:
            made = make_gymnasium(self._environment) if isinstance(self._environment, str) else self._environment()
            if not isinstance(made, gymnasium.Env):
                raise InputError(
                    f"The function gives a {type(made).__name__}. Return one gymnasium.Env, and no vector."
                )
            if self._copies and made.unwrapped is self._copies[-1].unwrapped:
                raise InputError(f"The function gives the same environment each time. {_GIVE_A_MAKER}.")
            self._copies.append(made)
        return self._copies[:count]

    def require_readable(self, targets: Targets) -> None:
        """Reads the `targets` after one step, so that a wrong name is refused before any long work."""
        game = Playthrough(self, torch.arange(1), targets)
        game.start()
        game.advance(np.zeros((1, *self.actions.shape), np.int64))

    def close(self) -> None:
        for env in self._copies:
            env.close()


def in_batches(episodes: Tensor) -> list[Tensor]:
    """The numbers of these `episodes` (n,), in parts that are played together."""
    return even_parts(episodes, LANES)


class Playthrough:
    """The `episodes` (n,) with these numbers, a lane for each. A lane that has ended keeps its last observation.

    With `watched`, the values of those targets go into `trails` at every step, and the actions into `taken`.
    """

    def __init__(self, arena: Arena, episodes: Tensor, watched: Targets | None = None) -> None:
        self.arena = arena
        self.episodes = episodes
        self.step = 0
        self.playing = list(range(len(episodes)))
        self.returns = np.zeros(len(episodes))
        self.lengths = np.zeros(len(episodes), np.int64)
        self.is_cut_off = np.zeros(len(episodes), bool)  # By the arena's limit, before the environment has ended it.
        self.observed = arena.observations.blank(len(episodes))
        self.taken: list[np.ndarray] = []
        self.trails: list[list[dict[str, list[float]]]] = [[] for _ in self.playing]
        self._watched = watched
        self._envs = arena.copies(len(episodes))
        self._infos: list[dict[str, Any]] = [{} for _ in self.playing]

    def start(self) -> None:
        for lane, episode in enumerate(self.episodes.tolist()):
            seed = derive_seed(self.arena.seed, "policy episode", episode) % 2**31
            # Many environments draw their start from the global generators, whatever seed they are given.
            np.random.seed(seed)
            random.seed(seed)
            observation, self._infos[lane] = self._envs[lane].reset(seed=seed)
            self.arena.observations.write(observation, self.observed, lane)
        # These draws depend on the batch, so that an environment that goes on using them does not seem to replay.
        later_seed = int(torch.randint(2**31, ()))
        np.random.seed(later_seed)
        random.seed(later_seed)
        self._watch(self.playing)

    def truth(self, targets: Targets, lane: int) -> dict[str, list[float]]:
        return read_targets(targets, self._envs[lane], self._infos[lane], is_first=not self.step)

    def _watch(self, lanes: Iterable[int]) -> None:
        if self._watched is not None:
            for lane in lanes:
                self.trails[lane].append(self.truth(self._watched, lane))

    def advance(self, actions: np.ndarray) -> None:
        """Takes the `actions` (n, ...) in the lanes that are still playing."""
        moved = self.playing
        self.playing = []
        self.step += 1
        self.taken.append(actions)
        for lane, action in zip(moved, within_space(actions[moved], self.arena.action_space), strict=True):
            observation, reward, is_terminal, is_truncated, self._infos[lane] = self._envs[lane].step(action)
            self.returns[lane] += float(reward)
            if is_terminal or is_truncated:
                continue
            if self.step == self.arena.steps:
                self.is_cut_off[lane] = True
            else:
                self.playing.append(lane)
                self.arena.observations.write(observation, self.observed, lane)
        self.lengths[moved] = self.step
        self._watch(moved)

    def observe(self) -> Mapping[str, Tensor] | None:
        """What the policy is shown next, or None at the end."""
        return {name: torch.from_numpy(part) for name, part in self.observed.items()} if self.playing else None

    def act(self, decision: Any) -> None:
        self.advance(self.drawn(decision, len(self.episodes)))

    def drawn(self, decision: Any, count: int) -> np.ndarray:
        return self.arena.actions.drawn(decision, count, self.arena.deterministic)

    @property
    def noise_seed(self) -> int:
        """Games of the same episodes get the same random numbers, so their returns differ only by what was edited."""
        return derive_seed(self.arena.seed, "policy actions", int(self.episodes[0])) % 2**31


class _LiveFeed:
    def __init__(self, game: Playthrough, network: UnrolledPolicy) -> None:
        self._game = game
        self._caller = Caller(network, None)

    def observe(self) -> Mapping[str, Tensor] | None:
        tensors = self._game.observe()
        return tensors and self._caller.prepared(tensors)

    def act(self, decision: Any) -> None:
        self._game.act(decision)


def play(network: UnrolledPolicy, game: Playthrough) -> None:
    """Plays the `game` to the end of all its episodes."""
    with repeatable(network, game.noise_seed):
        game.start()
        network(_LiveFeed(game, network))
