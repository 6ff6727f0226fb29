"""The policy's own episodes, with their truth, and what can be learned of the environment without the policy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Jackknife
from worldprobe.core.dataset import Dataset
from worldprobe.core.fingerprints import content_key
from worldprobe.core.splits import split_clusters
from worldprobe.core.targets import Target
from worldprobe.errors import InputError, require_known
from worldprobe.machine.devices import is_out_of_memory, require_memory
from worldprobe.machine.progress import progress
from worldprobe.policies.arena import Arena, Playthrough, in_batches, play
from worldprobe.policies.unrolled import UnrolledPolicy
from worldprobe.subjects.borrowing import own_random_state

_MOST_CLASSES = 16
_FEWER = "Lower `episodes` or `steps`."


class _RecordedPlay(Playthrough):
    """A game that keeps the `frames` that the policy is shown."""

    def __init__(self, arena: Arena, episodes: Tensor, of_all: int) -> None:
        super().__init__(arena, episodes, arena.targets)
        self.frames: list[dict[str, Tensor]] = []
        # The frames, their padded copy, and a batch of that on its way to the policy.
        self._step_bytes = 3 * of_all * sum(part[0].nbytes for part in self.observed.values())

    def observe(self) -> Mapping[str, Tensor] | None:
        if (tensors := super().observe()) is not None:
            self.frames.append({name: part.clone() for name, part in tensors.items()})
            if len(self.frames).bit_count() == 1:
                require_memory(len(self.frames) * self._step_bytes, "This recording", _FEWER)
        return tensors


@dataclass(frozen=True, eq=False)
class PolicyEpisodes:
    """Each of n episodes has a step for each action. After its length, its last observation is repeated."""

    arena: Arena
    observations: dict[str, Tensor]  # (n, steps, ...)
    actions: np.ndarray  # (n, steps, ...)
    truth: dict[str, Tensor]  # (n, steps, k), with NaN where a step had none
    lengths: Tensor  # (n,)
    returns: Tensor  # (n,)
    is_cut_off: Tensor  # (n,)

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def real(self) -> Tensor:
        """A mask (n, steps) that is False after an episode's end."""
        return torch.arange(self.actions.shape[1]) < self.lengths[:, None]

    @cached_property
    def split(self) -> np.ndarray:
        return split_clusters(np.arange(len(self)), self.arena.seed)

    def numbers(self, split: str) -> Tensor:
        return torch.from_numpy(self.split == split).nonzero()[:, 0]

    @cached_property
    def jackknife(self) -> Jackknife:
        """The jackknife over the test episodes, in the blocks that the study's other intervals leave out."""
        return Dataset(None, groups=range(len(self)), split=self.split).replace(seed=self.arena.seed).jackknife

    def dataset(self, kinds: Mapping[str, str]) -> Dataset:
        """Episodes are drawn independently, so each is a group of its own, also where a small world repeats them."""
        for name in kinds:
            require_known("target", name, self.truth, " for `kinds`")
            require_known("kind of target", kinds[name], ("number", "class"))
        truth = {name: _as_target(name, values, kinds.get(name)) for name, values in self.truth.items()}
        mask = self.real.clone()
        for name in (name for name, target in truth.items() if target.per_step):
            mask &= self.truth[name].isfinite().all(dim=2)
        examples = Dataset(self.observations, truth, mask=mask, groups=range(len(self)), split=self.split)
        return examples.replace(seed=self.arena.seed)

    @cached_property
    def replay_fault(self) -> str | None:
        """What differs when the held-out episodes are played again in other lanes, with the same seeds and actions."""
        held_out = torch.from_numpy(self.split != "train").nonzero()[:, 0].flip(0)
        with own_random_state(self.arena.seed):
            return next(filter(None, map(self._difference_in_replay, in_batches(held_out))), None)

    def _difference_in_replay(self, episodes: Tensor) -> str | None:
        game = Playthrough(self.arena, episodes)
        game.start()
        while game.playing and game.step < self.actions.shape[1]:
            for name, part in game.observed.items():
                recorded = self.observations[name][episodes, game.step].numpy()
                if not np.allclose(part[game.playing], recorded[game.playing], rtol=1e-4, atol=1e-6):
                    return f"another {name} at step {game.step}"
            game.advance(self.actions[episodes.numpy(), game.step])
        if game.playing or (game.lengths != self.lengths[episodes].numpy()).any():
            return "episodes of other lengths"
        return None if np.allclose(game.returns, self.returns[episodes], rtol=1e-4, atol=1e-6) else "other returns"

    @cached_property
    def blind_returns(self) -> dict[str, Tensor]:
        """The returns, by split, of a player that sees nothing. Of two, it is the better on validation episodes.

        One always takes the policy's commonest or mean action, and the other draws from all the actions that it took.
        """
        taken = self.actions[self.real.numpy() & (self.split == "train")[:, None]]
        if self.arena.actions.kind == "amounts":
            usual = taken.mean(axis=0, keepdims=True)
        else:
            distinct, counts = np.unique(taken, axis=0, return_counts=True)
            usual = distinct[[counts.argmax()]]
        tried = [(self._blind(repertoire, "validation"), repertoire) for repertoire in (usual, taken)]
        validation, repertoire = max(tried, key=lambda pair: float(pair[0].mean()))
        return {"validation": validation, "test": self._blind(repertoire, "test")}

    def _blind(self, repertoire: np.ndarray, split: str) -> Tensor:
        returns = []
        for episodes in in_batches(self.numbers(split)):
            game = Playthrough(self.arena, episodes)
            with own_random_state(game.noise_seed):
                game.start()
                while game.playing:
                    game.advance(repertoire[torch.randint(len(repertoire), episodes.shape).numpy()])
            returns.append(torch.from_numpy(game.returns))
        return torch.cat(returns)

    def lead_over_blind(self, split: str) -> Tensor:
        """Returns the policy's skill in each episode of the split (m,): its return minus the blind player's."""
        return self.returns[self.numbers(split)] - self.blind_returns[split]

    @cached_property
    def key(self) -> str:
        """A key for what the environment does, under the policy's actions and under others."""
        rules = [self.arena.steps, self.arena.deterministic, self.replay_fault]
        return content_key([self.actions, self.returns, self.blind_returns, rules])

    @property
    def distinct(self) -> int:
        """How many different sequences of observations there are."""
        return len({content_key([part[row] for part in self.observations.values()]) for row in range(len(self))})


def record(network: UnrolledPolicy, arena: Arena, episodes: int) -> PolicyEpisodes:
    games = []
    with progress("Playing episodes", episodes) as advance:
        for numbers in in_batches(torch.arange(episodes)):
            games.append(game := _RecordedPlay(arena, numbers, episodes))
            _play_or_explain(network, game)
            advance(len(numbers))
    steps = max(game.step for game in games)
    if steps < 2:
        raise InputError("Every episode ends at its first step, so there is no memory to test. Use `examine` instead.")

    def padded(parts: Sequence[Tensor]) -> Tensor:
        return torch.stack([*parts, *[parts[-1]] * (steps - len(parts))], dim=1)

    def joined(arrays: Sequence[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.concatenate(arrays))

    observations = {
        name: torch.cat([padded([frame[name] for frame in game.frames]) for game in games])
        for name in games[0].observed
    }
    returns = joined([game.returns for game in games])
    if not returns.isfinite().all():
        raise InputError("The environment gives a reward that is NaN or infinite. Mend its rewards.")
    return PolicyEpisodes(
        arena,
        observations,
        torch.cat([padded(list(map(torch.from_numpy, game.taken))) for game in games]).numpy(),
        # A trail also has the truth after the last action, which the policy never sees.
        _truth_of([trail[:-1] for game in games for trail in game.trails], steps),
        joined([game.lengths for game in games]),
        returns,
        joined([game.is_cut_off for game in games]),
    )


def _play_or_explain(network: UnrolledPolicy, game: _RecordedPlay) -> None:
    try:
        play(network, game)
    except Exception as error:  # The user's code can fail in any way.
        is_the_policys_turn = len(game.frames) > len(game.taken)
        if isinstance(error, InputError) or is_out_of_memory(error) or not is_the_policys_turn:
            raise
        given = ", ".join(f"{name} as {part.dtype} {tuple(part.shape)}" for name, part in game.frames[-1].items())
        state = "its own last state" if game.step else "None as its first state"
        raise InputError(
            f"policy(observations, state) fails at step {game.step} ({type(error).__name__}: {error}). It was given "
            f"{given}, and {state}."
        ) from error


def _truth_of(trails: Sequence[Sequence[Mapping[str, Any]]], steps: int) -> dict[str, Tensor]:
    """Returns each target with shape (n, steps, k), and with NaN where a step had none."""
    truth: dict[str, np.ndarray] = {}
    for episode, trail in enumerate(trails):
        for step, values in enumerate(trail):
            for name, numbers in values.items():
                if name not in truth:
                    truth[name] = np.full((len(trails), steps, len(numbers)), np.nan)
                if len(numbers) != truth[name].shape[2]:
                    raise InputError(f"The target {name} changes its size. Give as many numbers at every step.")
                truth[name][episode, step] = numbers
    if not truth:
        raise InputError("No target was recorded. Give `targets`: names in the environment's info, or a function.")
    return {name: torch.from_numpy(values) for name, values in truth.items()}


def _as_target(name: str, values: Tensor, kind: str | None) -> Target:
    """`values` is (n, steps, k). A target that never changes within an episode is about the whole episode."""
    known = values.isfinite().all(dim=2)
    if not known.any(dim=1).all():
        raise InputError(f"The target {name} is missing or NaN all through an episode. Give it a value in each.")
    first = values[torch.arange(len(values)), known.int().argmax(dim=1)]
    filled = values.where(known[..., None], first[:, None])
    per_step = bool((filled != first[:, None]).any())
    kept = filled if per_step else first
    if (kind or _kind_of(filled)) == "number":
        return Target(kept.float(), per_step=per_step)
    if (kept != kept.round()).any():
        raise InputError(f'The target {name} has fractions, so it is no class. Give it the kind "number".')
    return Target(kept.long().squeeze(-1), per_step=per_step, kind="class")


def _kind_of(values: Tensor) -> str:
    """A single whole number with few values is a label, unless it moves in steps of 1 among more than two of them."""
    count = len(values.unique())
    moves = values.diff(dim=1).abs()
    if values.shape[2] > 1 or (values != values.round()).any() or count > _MOST_CLASSES:
        return "number"
    return "number" if count > 2 and moves.max() == 1 else "class"
