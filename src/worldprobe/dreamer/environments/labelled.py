"""An environment whose steps carry the targets that a user has asked for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from worldprobe.dreamer.environments.interface import Environment, Step
from worldprobe.errors import InputError, as_list

Targets = str | Sequence[str] | Callable[[Any, dict[str, Any]], Mapping[str, Any]]
"""Names in an environment's `info` or of its attributes, or a function from (env, info) to values by name."""

_PREFIX = "truth/"


class Labelled:
    """Cuts episodes off after `most_frames`, and labels each step with the `targets`, a column for each number."""

    def __init__(self, environment: Environment, targets: Targets, most_frames: int) -> None:
        self.actions = environment.actions
        self._environment = environment
        self._targets = targets
        self._most_frames = most_frames
        self._frames = 0

    def reset(self, seed: int) -> Step:
        self._frames = 0
        return self._labelled(self._environment.reset(seed))

    def step(self, action: int) -> Step:
        return self._labelled(self._environment.step(action))

    def _labelled(self, step: Step) -> Step:
        env = getattr(self._environment, "env", self._environment)
        info = getattr(self._environment, "info", step.labels)
        labels = {
            f"{_PREFIX}{name}/{place}": number
            for name, numbers in read_targets(self._targets, env, info, is_first=not self._frames).items()
            for place, number in enumerate(numbers)
        }
        self._frames += 1
        return step._replace(labels=labels, is_last=step.is_last or self._frames >= self._most_frames)


def read_targets(targets: Targets, env: Any, info: dict[str, Any], is_first: bool) -> dict[str, list[float]]:
    """The numbers of each target, as the environment now stands. At an episode's first step some may be missing."""
    values = targets(env, info) if callable(targets) else _looked_up(as_list(targets), env, info, is_first)
    if not isinstance(values, Mapping):
        raise InputError(f"The function for the targets gave a {type(values).__name__}. Return {{name: value}}.")
    return {name: _numbers(name, value) for name, value in values.items()}


def _looked_up(names: Sequence[str], env: Any, info: Mapping[str, Any], is_first: bool) -> dict[str, Any]:
    found = {}
    for name in names:
        if name in info:
            found[name] = info[name]
        elif hasattr(inner := getattr(env, "unwrapped", env), name):
            found[name] = getattr(inner, name)
        elif not is_first:  # Many environments fill in their `info` only once they have taken a step.
            raise InputError(
                f"The environment has no {name!r}, in its info or as an attribute. Its info has: "
                f"{', '.join(map(str, info)) or 'nothing'}. Give other --targets."
            )
    return found


def _numbers(name: str, value: Any) -> list[float]:
    numbers = np.asarray(value)
    if numbers.dtype.kind not in "biuf":
        raise InputError(f"The target {name} is {value!r:.60}. Give a number or a vector of numbers at each step.")
    return numbers.astype(float).ravel().tolist()


def recorded_truth(rows: pd.DataFrame) -> dict[str, np.ndarray]:
    """The targets (n, k) among a recording's `rows`, with NaN where a step had none."""
    columns: dict[str, list[str]] = {}
    for column in rows:
        if column.startswith(_PREFIX):
            columns.setdefault(column.removeprefix(_PREFIX).rpartition("/")[0], []).append(column)
    if not columns:
        raise InputError("No target was recorded. Give --targets: names in the environment's info, or a function.")
    return {name: rows[own].to_numpy(np.float32, copy=True) for name, own in columns.items()}
