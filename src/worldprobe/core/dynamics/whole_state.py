"""Is the truth the world's whole state? Then the same truth and the same inputs lead to the same next truth."""

import torch
from scipy.spatial import KDTree
from torch import Tensor

from worldprobe.analysis.seeds import generator_for
from worldprobe.core.dynamics.histories import Histories, Unsuited
from worldprobe.core.dynamics.values import hashes

_MOST_MOVES = 8_000
_MOST_NUMBERS = 2**22
_FEWEST_REPEATS = 30
# Continuous values count as repeated within this many standard deviations, in each of at most so many columns.
_NEAR = 0.15
_MOST_COLUMNS = 12
# Two changes differ if their squared distance is this share of that between two at random. So many may, by an error.
_DIFFERENT = 0.25
_MAY_DIFFER = 0.03


def _repeats(histories: Histories, before: Tensor, inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The places (r,) of two moves with the same step, truth and `inputs`, among those that leave the rows `before`."""
    count = len(before)
    exact = [histories.step[before]]
    near = [torch.zeros(count, 0)]
    for values in histories.values.values():
        if values.is_discrete:
            exact.append(values.labels[before])
        else:
            near.append(values.of(before))
    for part in inputs:
        are_continuous = part.is_floating_point() and 2 * len(hashes([part], count).unique()) > count
        (near if are_continuous else exact).append(part.reshape(count, -1))
    columns = torch.cat(near, dim=1).double()
    columns = columns[:, (columns != columns[0]).any(dim=0)]
    if not 0 < columns.shape[1] <= _MOST_COLUMNS:
        keys, order = hashes([*exact, columns], count).sort(stable=True)
        is_repeat = keys[1:] == keys[:-1]
        return order[:-1][is_repeat], order[1:][is_repeat]
    groups = hashes(exact, count).unique(return_inverse=True)[1]
    points = torch.cat([columns / columns.std(dim=0), groups[:, None]], dim=1).numpy()
    nearest = torch.from_numpy(KDTree(points).query(points, k=2, p=torch.inf, distance_upper_bound=_NEAR)[1])
    places = torch.arange(count)
    other = nearest[:, 1].where(nearest[:, 1] != places, nearest[:, 0])
    return places[other < count], other[other < count]


def _share_that_differ(histories: Histories, name: str, moves: Tensor, one: Tensor, other: Tensor) -> float:
    """The share of repeats that lead to another value. They are the `moves` (m, 2) at the places `one` and `other`."""
    values = histories.values[name]
    if values.is_discrete:
        return float((values.labels[moves[one, 1]] != values.labels[moves[other, 1]]).float().mean())
    changes = values.of(moves[:, 1]) - values.of(moves[:, 0])
    apart = (changes[one] - changes[other]).square().sum(dim=1)
    # The two may have set out a little apart, and a world may as well draw them together as keep that distance.
    at_start = sum(
        (each.of(moves[one, 0]) - each.of(moves[other, 0])).square().sum(dim=1) for each in histories.values.values()
    )
    return float((apart > 2 * _DIFFERENT * changes.var(dim=0).sum() + 4 * at_start + 1e-9).float().mean())


def checked_whole_state(histories: Histories) -> bool:
    """Returns whether the data has the repeats to check the truth.

    It raises `Unsuited` if they lead to other truths.
    """
    if not len(histories.moves):
        return False
    width = sum(part[0].numel() for part in histories.inputs_into(histories.moves[:1, 1]))
    most = min(_MOST_MOVES, _MOST_NUMBERS // max(width, 1))
    moves = histories.moves
    # Moves repeat only within a step, so whole steps are sampled.
    steps = histories.step[moves[:, 0]]
    order = torch.randperm(int(steps.max()) + 1, generator=generator_for(histories.data.seed, "whole state"))
    moves = moves[order[steps].argsort(stable=True)[:most]]
    inputs = histories.inputs_into(moves[:, 1])
    one, other = _repeats(histories, moves[:, 0], inputs)
    if len(one) < _FEWEST_REPEATS:
        if not inputs:
            raise Unsuited("inputs at each step, or repeats which show that the truth moves on by itself")
        return False
    for name in histories.values:
        if (share := _share_that_differ(histories, name, moves, one, other)) > _MAY_DIFFER:
            raise Unsuited(
                f"truth that is the world's whole state, as it is after each step's input. In {share:.0%} of "
                f"{len(one):,} cases, the same truth and the same input led to another {name}"
            )
    return True
