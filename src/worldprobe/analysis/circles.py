"""Angles on circles. An angle of t turns lies on the circle of harmonic h at (cos 2πht, sin 2πht)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

MOST_HARMONIC = 256
# The sine of half a turn is 0, and what rounding leaves of it must not pass for a column that varies.
_ROUNDING = 1e-6
_TRIALS_A_TURN, _MOST_TRIALS_AT_ONCE = 16, 2**22
_ON_THE_LATTICE = 1e-3  # Of the distance between two of its points.


def encode_angles(turns: Tensor, harmonics: Sequence[int]) -> Tensor:
    """`turns` (n, k) to (n, 2 * len(harmonics) * k): the cosines and then the sines, each harmonic by harmonic."""
    radians = 2 * math.pi * torch.cat([harmonic * turns.double() for harmonic in harmonics], dim=1)
    encoded = torch.cat([radians.cos(), radians.sin()], dim=1)
    return encoded.masked_fill(encoded.abs() < _ROUNDING, 0).to(turns.dtype)


def by_harmonic(encoded: Tensor, count: int) -> Tensor:
    """Angles that are `encoded` on `count` harmonics, as (count, n, 2 * k), each laid out as for one harmonic."""
    return encoded.unflatten(1, (2, count, -1)).permute(2, 0, 1, 3).flatten(2)


def decode_angles(output: Tensor, harmonics: Sequence[int]) -> Tensor:
    """The turns (n, k), from 0 to 1, whose encoding is nearest to a probe's `output` (n, 2 * len(harmonics) * k)."""
    cosines, sines = output.double().unflatten(1, (2, len(harmonics), -1)).permute(1, 0, 3, 2)
    points = torch.complex(cosines, sines)  # (n, k, harmonics)
    if tuple(harmonics) == (1,):
        return points[..., 0].angle() / (2 * math.pi) % 1
    speeds = 2 * math.pi * torch.tensor(harmonics, dtype=torch.float64)
    trials = torch.arange(count := _TRIALS_A_TURN * max(harmonics), dtype=torch.float64) / count
    waves = torch.exp(-1j * speeds[:, None] * trials)
    parts = points.split(max(1, _MOST_TRIALS_AT_ONCE // (count * points.shape[1])))
    turns = trials[torch.cat([(part @ waves).real.argmax(dim=-1) for part in parts])]
    # Near the best trial, each circle asks for a small turn of its own. Those are averaged, by least squares.
    left = points * torch.exp(-1j * speeds * turns[..., None])
    weights = left.abs() * speeds
    return (turns + (weights * left.angle()).sum(dim=-1) / (weights * speeds).sum(dim=-1).clamp_min(1e-30)) % 1


def lattice_size(turns: Tensor) -> int | None:
    """The least N for which the `turns` (n, k) differ by multiples of 1/N, as months do for 12, if there is one."""
    apart = (turns.double() - turns[0].double()).unique()
    if len(apart) > 8 * MOST_HARMONIC:
        return None
    steps = torch.arange(1, 2 * MOST_HARMONIC + 1)[:, None] * apart
    sizes = ((steps - steps.round()).abs().amax(dim=1) < _ON_THE_LATTICE).nonzero()
    return int(sizes[0]) + 1 if len(sizes) else None


def repeats_a_turn(harmonics: Sequence[int], lattice: int | None) -> int:
    """How many angles look the same on all of these circles. With 1 they identify the angle."""
    return math.gcd(*harmonics, lattice or 0)
