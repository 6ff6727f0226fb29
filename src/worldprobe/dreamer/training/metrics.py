"""A run's learning curve, as the lines of `metrics.jsonl`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from worldprobe.dreamer.environments.interface import ACHIEVED

FORMAT = 1
_RECENT = 100


def crafter_score(rates: ArrayLike) -> np.ndarray:
    """Returns exp(mean(log(1 + 100 * rate))) - 1, for success `rates` (..., achievements) in [0, 1]."""
    return np.expm1(np.log1p(100 * np.asarray(rates, float)).mean(-1))


@dataclass
class Metrics:
    """The figures of a run so far. They are plain values, so that they are saved with its state as they are."""

    lines: list[dict[str, Any]] = field(default_factory=list)
    episodes: int = 0
    successes: dict[str, int] = field(default_factory=dict)
    recent: list[dict[str, Any]] = field(default_factory=list)
    earned: dict[str, float] = field(default_factory=dict)  # in each unfinished episode
    sums: dict[str, float] = field(default_factory=dict)  # over the `summed` updates since the last line
    summed: int = 0

    def add_step(self, row: Mapping[str, Any]) -> None:
        key = str(row["episode"])
        self.earned[key] = self.earned.get(key, 0.0) + row["reward"]
        if row["is_last"]:
            reached = {name: int(count > 0) for name, count in row.items() if name.startswith(ACHIEVED)}
            self.successes = {name: self.successes.get(name, 0) + success for name, success in reached.items()}
            episode = {"return": self.earned.pop(key), "length": row["episode_step"], "reached": list(reached.values())}
            self.recent = [*self.recent, episode][-_RECENT:]
            self.episodes += 1

    def add_update(self, figures: Mapping[str, float]) -> None:
        self.sums = {name: self.sums.get(name, 0.0) + value for name, value in figures.items()}
        self.summed += 1

    def close_line(self, step: int, updates: int, names: Sequence[str]) -> dict[str, Any]:
        """A figure is None until there is an update, or an episode, to take it from."""
        line: dict[str, Any] = {"format": FORMAT, "step": step, "updates": updates, "episodes": self.episodes}
        line |= {name: self.sums[name] / self.summed if self.summed else None for name in names}
        line |= {name: fmean(e[name] for e in self.recent) if self.recent else None for name in ("return", "length")}
        line |= {"score": None, "recent_score": None}
        if self.successes:
            line["score"] = float(crafter_score(np.array(list(self.successes.values())) / self.episodes))
            line["recent_score"] = float(crafter_score(np.mean([episode["reached"] for episode in self.recent], 0)))
        self.lines.append(line)
        self.sums = {}
        self.summed = 0
        return line
