"""What the probes read, and the baselines that need no network. `rows` are whole Crafter episodes, in order."""

import pandas as pd
import torch
from torch import Tensor

from worldprobe.analysis import Jackknife
from worldprobe.analysis.jackknife import Estimate
from worldprobe.core.targets import Target

DAY = 300
LAGS = (1, 2, 4, 8, 16, 32, 64)
# Opposites side by side. Crafter's y grows downwards.
MOVES = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
MOVE_ACTIONS = (1, 2, 3, 4)
STEPS = torch.tensor(list(MOVES.values()), dtype=torch.float32)
_CLOCK_MARKS = 16


def columns(rows: pd.DataFrame, *names: str) -> Tensor:
    return torch.tensor(rows[list(names)].to_numpy(), dtype=torch.float32)


def earlier(rows: pd.DataFrame, steps: int) -> Tensor:
    """For each row, the row so many `steps` before it, or else the first of its episode."""
    return torch.arange(len(rows)) - torch.tensor(rows["episode_step"].to_numpy()).clamp(max=steps)


def displacement_name(lag: int) -> str:
    return f"displacement {lag}"


def _displacements(rows: pd.DataFrame, position: Tensor) -> dict[str, Tensor]:
    return {displacement_name(lag): position - position[earlier(rows, lag)] for lag in LAGS}


class _Facing(Target):
    """A step in one of four directions, which is read rightly if it is the nearest to the probe's output."""

    def scores(self, output: Tensor, test: Tensor, jackknife: Jackknife) -> dict[tuple[str | None, str], Estimate]:
        right = (STEPS[(output @ STEPS.T).argmax(1)] == self.encoded).all(1)
        return {
            (None, "r2"): super().scores(output, test, jackknife)[None, "r2"],
            (None, "accuracy"): jackknife.rate(right[test]),
        }


def targets_of(rows: pd.DataFrame) -> dict[str, Target]:
    """`move` marks the step just taken, and is all zero where the agent stayed."""
    position = columns(rows, "x", "y")
    time = columns(rows, "episode_step")
    displacements = _displacements(rows, position)
    return {
        "position": Target(position, columns=("x", "y")),
        "time": Target(time),
        "time_of_day": Target(time[:, 0], period=DAY),
        "darkness": Target(1 - columns(rows, "daylight")),
        "facing": _Facing(columns(rows, "facing_x", "facing_y")),
        "move": Target((displacements[displacement_name(1)][:, None] == STEPS).all(2).float()),
    } | {name: Target(values) for name, values in displacements.items()}


def tried_moves(rows: pd.DataFrame) -> Tensor:
    """(n, 2): the step that each row's action asks for, which is 0 unless it is a move."""
    return (columns(rows, "action") == torch.tensor(MOVE_ACTIONS)).float() @ STEPS


def baselines_of(rows: pd.DataFrame) -> dict[str, dict[str, Tensor]]:
    """For each baseline, and each target that it is for, the features (n, d) that a probe gets."""
    tried = tried_moves(rows)
    # A row's action comes after its frame.
    total = tried.cumsum(0) - tried
    implied = total - total[earlier(rows, len(rows))]
    time = columns(rows, "episode_step")
    # Ramps let a linear probe follow any curve in time.
    clock = (time - time.quantile(torch.arange(_CLOCK_MARKS) / _CLOCK_MARKS)).relu()
    moved = _displacements(rows, columns(rows, "x", "y"))
    last = torch.cat([moved[displacement_name(1)], columns(rows, "facing_x", "facing_y")], 1)
    return {
        "actions": {"position": implied} | _displacements(rows, implied),
        "step": {"position": clock},
        "last_move": dict.fromkeys(moved, last),
    }


def circular_shift(rows: pd.DataFrame, groups: Tensor, generator: torch.Generator) -> Tensor:
    """The null: row numbers (n,) that give each episode the labels of another in its group (n,).

    They are read in a circle from a random step. So they change as slowly as real labels, and tell no time.
    """
    starts = torch.tensor(rows["is_first"].to_numpy()).nonzero()[:, 0]
    lengths = starts.diff(append=torch.tensor([len(rows)]))
    lenders = torch.arange(len(starts))
    for group in groups.unique():
        members = (groups[starts] == group).nonzero()[:, 0]
        members = members[torch.randperm(len(members), generator=generator)]
        lenders[members] = members.roll(1)
    offsets = (torch.rand(len(starts), generator=generator) * lengths[lenders]).long()
    first, length, offset = (part.repeat_interleave(lengths) for part in (starts[lenders], lengths[lenders], offsets))
    return first + (torch.tensor(rows["episode_step"].to_numpy()) + offset) % length
