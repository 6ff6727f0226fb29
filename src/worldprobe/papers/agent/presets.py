"""How much an agent study records, and what makes one run another."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path

POLICIES = ("wander", "agent")
FEWEST_EPISODES = 6


def other_policy(policy: str) -> str:
    return next(name for name in POLICIES if name != policy)


@dataclass(frozen=True)
class AgentPreset:
    episodes: int
    single_frames: int
    checkpoints: int


PRESETS = {
    "smoke": AgentPreset(6, 200, 2),
    "quick": AgentPreset(200, 3_000, 4),
    "paper": AgentPreset(600, 9_712, 12),
}


@dataclass(frozen=True)
class AgentSettings:
    """The settings that identify a run. The experiments are not among them, since more can be added later."""

    preset: str
    policy: str
    episodes: int
    checkpoints: int
    seed: int

    @property
    def further_episodes(self) -> int:
        """The number of episodes in each further recording: with random starts, and by the other player."""
        return max(FEWEST_EPISODES, self.episodes // 2)

    def command(self, source: str | None, experiment: str, out: Path) -> str:
        words = ["worldprobe", "dreamer", "probe", *([source] if source else []), "--experiments", experiment]
        words += [word for name, value in vars(self).items() for word in (f"--{name}", str(value))]
        return shlex.join([*words, "--out", os.fspath(out)])
