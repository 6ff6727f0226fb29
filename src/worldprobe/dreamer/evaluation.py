"""How well an agent plays, beside a random policy, and how well it predicts, beside predictors that learn nothing."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import binomtest
from torch import Tensor

from worldprobe.analysis.seeds import generator_for
from worldprobe.dreamer.environments.interface import ACHIEVED, Environment, Step
from worldprobe.dreamer.inference import follow, imagine_rollout
from worldprobe.dreamer.networks.agent import Agent
from worldprobe.dreamer.networks.dynamics import State
from worldprobe.dreamer.playing import AgentPolicy, Policy, random_policy
from worldprobe.dreamer.recording import Recording, record_episodes
from worldprobe.dreamer.training.metrics import crafter_score
from worldprobe.errors import with_options
from worldprobe.machine.progress import progress
from worldprobe.store.findings import CORE, VALUES

HORIZONS = (5, 15)
_START_EVERY = 10
_RESAMPLES = 2_000
_STEPS_WITHOUT_AN_END = 1_000

Row = dict[str, Any]


class _TimeLimit:
    """Ends an environment's episodes after `steps` at the latest. `cut_off` counts those that it had to end."""

    def __init__(self, environment: Environment, steps: int) -> None:
        self.actions = environment.actions
        self.cut_off = 0
        self._environment = environment
        self._steps = steps
        self._taken = 0

    def reset(self, seed: int) -> Step:
        self._taken = 0
        return self._environment.reset(seed)

    def step(self, action: int) -> Step:
        step = self._environment.step(action)
        self._taken += 1
        if step.is_last or self._taken < self._steps:
            return step
        self.cut_off += 1
        return step._replace(is_last=True)


def evaluate(
    agent: Agent, make_environment: Callable[[], Environment], episodes: int, seed: int, steps: int | None = None
) -> pd.DataFrame:
    """Both policies meet the same maps. Intervals resample whole episodes, in pairs where there is a difference.

    An episode has at most `steps`. By default only an environment that is not known to end gets such a limit.
    """
    if steps is None and not getattr(make_environment(), "always_ends", True):
        steps = _STEPS_WITHOUT_AN_END

    def play(label: str, policy: Policy) -> Iterator[Recording]:
        limited: list[_TimeLimit] = []

        def make() -> Environment:
            if steps is None:
                return make_environment()
            limited.append(_TimeLimit(make_environment(), steps))
            return limited[-1]

        with progress(label, episodes) as advance:
            for episode in record_episodes(make, policy, episodes, seed):
                yield episode
                advance(1)
        if cut_off := sum(one.cut_off for one in limited):
            message = (
                f"{label}: {cut_off} of {episodes} episodes were cut off after {steps:,} steps. Raise --steps for more."
            )
            logging.getLogger("worldprobe").warning("%s", with_options(message))

    chance = []
    pixel_sum = torch.zeros(64, 64, 3, dtype=torch.int64)
    frames = 0
    for episode in play("Random policy", random_policy(agent.shape.actions)):
        chance.append(_outcome(episode))
        pixel_sum += episode.images.sum(0)
        frames += len(episode.images)

    played = []
    errors = []
    for index, episode in enumerate(play("Agent", AgentPolicy(agent))):
        played.append(_outcome(episode))
        errors.append(
            prediction_errors(agent, episode, pixel_sum / frames / 255, generator_for(seed, "dreaming", index))
        )

    # The first row is the sample itself, so that one computation gives a value and its interval.
    draws = np.vstack(
        [np.arange(episodes), np.random.default_rng(seed).integers(episodes, size=(_RESAMPLES, episodes))]
    )
    rows = [*play_rows(pd.DataFrame(played), pd.DataFrame(chance), draws), *_prediction_rows(errors, draws)]
    return pd.DataFrame(rows, columns=CORE + VALUES)


def _outcome(episode: Recording) -> dict[str, float]:
    last = episode.rows.iloc[-1]
    reached = {name: float(last[name] > 0) for name in episode.rows if name.startswith(ACHIEVED)}
    return {"return": episode.rows["reward"].sum(), "length": last["episode_step"], **reached}


def play_rows(model: pd.DataFrame, random: pd.DataFrame, draws: np.ndarray) -> Iterator[Row]:
    """Each table has a row for each episode. `draws` (1 + resamples, episodes) picks episodes."""
    achievements = [name for name in model if name.startswith(ACHIEVED)]
    for metric in ("score", "return", "length") if achievements else ("return", "length"):
        ours, theirs = (
            crafter_score(np.stack([table[name].to_numpy()[draws].mean(1) for name in achievements], 1))
            if metric == "score"
            else table[metric].to_numpy()[draws].mean(1)
            for table in (model, random)
        )
        for condition, values in (("model", ours), ("random", theirs), ("model - random", ours - theirs)):
            yield _row("play", condition, "all", metric, len(model), *_interval(values))
    for name in achievements:
        for condition, table in (("model", model), ("random", random)):
            test = binomtest(int(table[name].sum()), len(table))
            low, high = test.proportion_ci(method="wilson")
            yield _row("play", condition, name.removeprefix(ACHIEVED), "success", len(table), test.statistic, low, high)


@torch.no_grad()
def prediction_errors(
    agent: Agent, episode: Recording, mean_frame: Tensor, generator: torch.Generator
) -> dict[tuple[int, str], np.ndarray]:
    """For each horizon and predictor, the mean squared error of a pixel in [0, 1], from each start in the episode.

    The agent sees the episode up to the start, and then dreams once under the actions that were really taken.
    """
    states = follow(agent, episode, generator)
    actions = episode.column("action")
    errors: dict[tuple[int, str], np.ndarray] = {}
    for horizon in HORIZONS:
        starts = torch.tensor(range(0, len(actions) - horizon, _START_EVERY), dtype=torch.int64)
        predictions = {"model": mean_frame, "last frame": episode.images[starts] / 255, "mean frame": mean_frame}
        if len(starts):
            taken = [actions[starts + step] for step in range(horizon)]
            imagined = imagine_rollout(agent, State(states.deter[starts], states.stoch[starts]), taken, generator)
            predictions["model"] = agent.dec(imagined.deter[-1], imagined.stoch[-1]).cpu()
        truth = episode.images[starts + horizon] / 255
        errors |= {
            (horizon, name): (made - truth).square().mean((1, 2, 3)).numpy() for name, made in predictions.items()
        }
    return errors


def _prediction_rows(errors: list[dict[tuple[int, str], np.ndarray]], draws: np.ndarray) -> Iterator[Row]:
    for horizon in HORIZONS:
        counts = np.array([len(episode[horizon, "model"]) for episode in errors])
        if not counts.any():
            continue
        usable = draws[counts[draws].any(1)]
        means = {
            name: np.array([episode[horizon, name].sum() for episode in errors])[usable].sum(1) / counts[usable].sum(1)
            for name in ("model", "last frame", "mean frame")
        }
        means["model - last frame"] = means["model"] - means["last frame"]
        for condition, values in means.items():
            yield _row("predict", condition, f"{horizon} steps", "mse", int((counts > 0).sum()), *_interval(values))


def _interval(values: np.ndarray) -> tuple[float, float, float]:
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return values[0], low, high


def _row(experiment: str, condition: str, item: str, metric: str, n: int, value: float, low: float, high: float) -> Row:
    identity = {"experiment": experiment, "variant": "history", "condition": condition, "site": "all", "item": item}
    return identity | {"metric": metric, "value": value, "low": low, "high": high, "n": n}
