"""Episodes of an environment as a dataset, for `examine` on any agent's network."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from worldprobe.core.dataset import Dataset
from worldprobe.core.targets import Target
from worldprobe.dreamer import recording
from worldprobe.dreamer.checkpoints import load_checkpoint
from worldprobe.dreamer.environments import make_environment
from worldprobe.dreamer.environments.labelled import Labelled, Targets, recorded_truth
from worldprobe.dreamer.playing import AgentPolicy, Policy, wandering_policy
from worldprobe.errors import InputError, checked_count, checked_seed
from worldprobe.machine.default_device import cpu_by_default
from worldprobe.machine.devices import require_memory
from worldprobe.machine.progress import progress

_FRAME_BYTES = 64 * 64 * 3


@cpu_by_default
def record_episodes(
    environment: str,
    targets: Targets,
    *,
    policy: Callable[[Tensor, Tensor, Tensor], Any] | str | os.PathLike[str] | None = None,
    episodes: int = 200,
    steps: int = 100,
    seed: int = 0,
) -> Dataset:
    """Play episodes of an environment, and return their frames, actions and true values as a dataset for `examine`.

    Args:
        environment: "crafter", or a Gymnasium id.
        targets: The quantities to probe for: keys of the environment's `info`, names of its attributes, or a function
            of (env, info) that returns a dict of values.
        policy: Who plays: a DreamerV3 checkpoint, or a function of (images, previous actions, is_first) that returns
            actions. Several environments are played at once, and each argument and the result have a row for each. By
            default a random action is held for a few steps.
        episodes: The number of episodes to play.
        steps: The most frames in an episode. A longer one is cut off.
        seed: Fixes the episodes.

    Returns:
        A `Dataset`. Its inputs are `image`, uint8 (episodes, steps, 64, 64, 3), and `action` (episodes, steps), which
        led to the image. Each target is (episodes, steps, k), and the mask marks the real steps.

    Examples:
        >>> episodes = wp.record_episodes("minigrid:MiniGrid-FourRooms-v0", "agent_pos", episodes=4, steps=10)
        >>> episodes.inputs["image"].shape
        torch.Size([4, 10, 64, 64, 3])
    """
    episodes = checked_count("episodes", episodes)
    steps = checked_count("steps", steps, 2)
    require_memory(2 * episodes * steps * _FRAME_BYTES, "This recording", "Lower `episodes` or `steps`.")
    player = _player(policy, environment)
    played = []
    with progress("Recording episodes", episodes) as advance:
        for episode in recording.record_episodes(
            lambda: Labelled(make_environment(environment), targets, steps), player, episodes, checked_seed(seed)
        ):
            played.append(episode)
            advance(1)

    def padded(parts: list[Tensor], filling: float = 0) -> Tensor:
        return pad_sequence(parts, batch_first=True, padding_value=filling)

    recorded = [recorded_truth(episode.rows) for episode in played]
    truth = {name: padded([torch.from_numpy(one[name]) for one in recorded], torch.nan) for name in recorded[0]}
    inputs = {
        "image": padded([episode.images for episode in played]),
        # An episode's last action is 0, so that is what leads to its first image.
        "action": padded([episode.column("action").roll(1) for episode in played]),
    }
    known = torch.cat(list(truth.values()), dim=2).isfinite().all(dim=2)
    return Dataset(inputs, {name: Target(one.nan_to_num(), per_step=True) for name, one in truth.items()}, mask=known)


def _player(policy: Any, environment: str) -> Policy:
    actions = range(len(make_environment(environment).actions))
    if policy is None:
        return wandering_policy(actions)
    if not callable(policy):
        checkpoint = load_checkpoint(policy)
        checkpoint.require_environment(environment)
        return AgentPolicy(checkpoint.agent)

    def checked(images: Tensor, previous: Tensor, is_first: Tensor, generators: Any) -> list[int]:
        chosen = torch.as_tensor(policy(images, previous, is_first)).flatten().tolist()
        if len(chosen) != len(images) or not all(action in actions for action in chosen):
            raise InputError(f"The policy gave {chosen}. Return {len(images)} actions, each from 0 to {actions[-1]}.")
        return list(map(int, chosen))

    return checked
