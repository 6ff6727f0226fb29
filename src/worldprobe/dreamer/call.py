"""Training a DreamerV3 agent, and evaluating one."""

import logging
import os
from dataclasses import asdict
from functools import partial
from pathlib import Path

import pandas as pd

from worldprobe.dreamer.checkpoints import load_checkpoint
from worldprobe.dreamer.environments import make_environment
from worldprobe.dreamer.evaluation import evaluate
from worldprobe.dreamer.training.restarts import Start
from worldprobe.dreamer.training.run import find_start, train
from worldprobe.dreamer.training.settings import PRESETS, SCHEDULE, TrainingSettings, choose_settings
from worldprobe.errors import checked_count
from worldprobe.keys import digest
from worldprobe.machine.default_device import cpu_by_default
from worldprobe.machine.devices import choose_device, memory_explained
from worldprobe.store.files import folder_name

log = logging.getLogger("worldprobe")

_MOST_EPISODES = 100_000


@cpu_by_default
def train_dreamer(
    *,
    out: str | os.PathLike[str] | None = None,
    preset: str = "quick",
    environment: str | None = None,
    size: str | None = None,
    steps: int | None = None,
    seed: int = 0,
    device: str | None = None,
    batch_size: int | None = None,
    batch_length: int | None = None,
    train_ratio: float | None = None,
    learning_rate: float | None = None,
    entropy_bonus: float | None = None,
    reward_weight: float | None = None,
    replay_gib: float | None = None,
    checkpoint_every: int | None = None,
    start_from: str | os.PathLike[str] | None = None,
    dtype: str | None = None,
) -> Path:
    """Train a DreamerV3 agent. The same call resumes, and a call with more `steps` extends a finished run.

    A setting that is None takes the preset's value.

    Args:
        out: The run's folder.
        preset: "smoke", "quick", "long", "paper" or "room".
        environment: "crafter", "dark-room", or a Gymnasium id.
        size: "tiny", "1m", "12m", "25m", "50m", "100m", "200m" or "400m".
        steps: Steps in the environment, with any that `start_from` has taken.
        seed: Fixes the weights, the maps and every draw.
        device: Where the agent is trained. By default it is the best one present.
        batch_size: Sequences in an update.
        batch_length: Steps in each of those sequences.
        train_ratio: Replayed steps for each new one.
        learning_rate: That of the optimiser.
        entropy_bonus: The weight of the policy's entropy in its loss.
        reward_weight: The weight of the reward's loss.
        replay_gib: The most memory that the replay may take, in GiB.
        checkpoint_every: Steps between two checkpoints.
        start_from: A run folder or a checkpoint, ours or official, whose weights a new run trains further.
        dtype: "float32", or "bfloat16" for the updates. The weights stay in float32.

    Returns:
        The path of the run's folder.

    Examples:
        >>> wp.train_dreamer(preset="smoke", environment="recall", out="runs/agent").name
        'agent'
    """
    place = choose_device(device)
    folder = None if out is None else Path(out)
    start = None if start_from is None else find_start(Path(start_from), environment, folder)
    settings = choose_settings(
        preset,
        start,
        environment=environment,
        size=size,
        steps=steps,
        seed=seed,
        batch_size=batch_size,
        batch_length=batch_length,
        train_ratio=train_ratio,
        learning_rate=learning_rate,
        entropy_bonus=entropy_bonus,
        reward_weight=reward_weight,
        replay_gib=replay_gib,
        checkpoint_every=checkpoint_every,
        dtype=dtype,
    )
    folder = folder or _default_folder(preset, settings, start)
    with memory_explained("Free some and run the same command again, or lower --size, --batch-size or --replay-gib."):
        train(settings, folder, place, start)
    return folder


@cpu_by_default
def evaluate_dreamer(
    checkpoint: str | os.PathLike[str] | None = None,
    *,
    episodes: int = 100,
    seed: int = 0,
    device: str | None = None,
    environment: str | None = None,
    steps: int | None = None,
) -> pd.DataFrame:
    """Play fresh episodes, and measure the agent's score, return and predictions beside their baselines.

    Args:
        checkpoint: A run folder or a checkpoint, ours or official. By default it is the Crafter agent that comes with
            worldprobe, and "dark-room" names the agent that comes for the dark room.
        episodes: How many are played.
        seed: Fixes the maps and the actions that are drawn.
        device: Where the agent runs. By default it is the best one present.
        environment: By default it is the one that the agent was trained on.
        steps: An episode is cut off after so many: by default after 1,000, and only if the environment has no time
            limit.

    Returns:
        A table with the columns of a run's `measurements.csv`.

    Examples:
        >>> table = wp.evaluate_dreamer(episodes=2)
        >>> scores = table.query("metric == 'score'")[["condition", "value", "low", "high"]]
    """
    episodes = checked_count("episodes", episodes, 2, _MOST_EPISODES)
    seed = checked_count("seed", seed, 0)
    steps = None if steps is None else checked_count("steps", steps)
    place = choose_device(device)
    loaded = load_checkpoint(checkpoint)
    environment = loaded.require_environment(environment)
    trained = f"{loaded.step:,} steps and {loaded.updates:,} updates"
    log.info("Evaluating %s (%s) on %d episodes of %s, on %s", loaded.path, trained, episodes, environment, place)
    with memory_explained("Free some, or choose another --device."):
        return evaluate(loaded.agent.to(place), partial(make_environment, environment), episodes, seed, steps)


def _default_folder(preset: str, settings: TrainingSettings, start: Start | None) -> Path:
    """Named after whatever makes the run another run, so that two commands never meet in one folder."""
    named = ("environment", "size", "seed", *SCHEDULE)
    usual = asdict(PRESETS[preset])
    changes = {name: value for name, value in asdict(settings).items() if name not in named and value != usual[name]}
    extras = [f"seed{settings.seed}"] if settings.seed else []
    if start:
        extras.append(f"from{start.step}")
        changes["start"] = start.weights
    if changes:
        extras.append(digest(changes)[:6])
    return Path("runs", "-".join(["dreamer", folder_name(settings.environment), settings.size, preset, *extras]))
