"""The few rows that lie far from the rest, and whether they are corrupt or hold part of a code.

A row's *remoteness* is 1 at the fence around the ordinary rows. Being remote does not make a row corrupt, since a
sparse code or a rare event is remote too. So remote rows are sorted into tiers of like remoteness, and a ridge probe
tries each tier.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from scipy.special import gammaincc
from torch import Tensor

from worldprobe.analysis.ridge_path import RidgePath
from worldprobe.analysis.spectrum import apply
from worldprobe.analysis.streaming import Stream, collect, in_order, only, robust_scaler, thinned
from worldprobe.machine.fitting import fitted_on_device, in_float32, in_float64

_SAMPLED_ROWS = 400
# Times what nine rows in ten stay within: for a row's overall size, and for its farthest unit.
_FAR_OVERALL, _FAR_IN_A_UNIT = 2.5, 5
# In lengths of the range that holds the middle 90%. For normal values, that is 8 standard deviations from the mean.
_FENCE = 2
_TIER_GAP = 3
_MOST_TIERS = 3
# Remote rows do harm if they cost this share of the target's variance, and so many standard errors.
_HARM, _HARM_ERRORS = 0.01, 2
_RANGE_MARGIN = 0.1
_BY_CHANCE = 0.002
_WIDEST_SQUARED = 1_024


def _middle_range(values: Tensor) -> Tensor:
    """The 5th, 50th and 95th percentiles of the `values` (m, k), with shape (3, k)."""
    return values.T.contiguous().sort().values[:, [round(share * (len(values) - 1)) for share in (0.05, 0.5, 0.95)]].T


def value_remoteness(values: Tensor, among: Tensor) -> Tensor:
    """The remoteness (n, k) of the `values` (n, k) in the rows `among` (n,).

    Low values have a negative one, and other rows 0.
    """
    low, _, high = _middle_range(values[thinned(among, 2**22 // values.shape[1])])
    fence = ((_FENCE + 0.5) * (high - low)).where(high > low, torch.inf)
    return ((values - (low + high) / 2) / fence).where(among[:, None], 0)


@fitted_on_device
def state_remoteness(states: Stream, among: Tensor) -> Tensor:
    """The remoteness (n,) of the states in the rows `among` (n,), as a whole or in one unit. Other rows have 0."""
    low, middle, high = _middle_range(in_float32(collect(only(states, thinned(among, _SAMPLED_ROWS)))))
    ranges = high - low
    if not ranges.any():
        return torch.zeros(len(among))
    # A unit that is mostly silent is held to the range of a typical one.
    gain = ranges.clamp_min(ranges[ranges > 0].median()).reciprocal()

    def sizes(block: Tensor) -> Tensor:
        scaled = torch.addcmul(-middle * gain, in_float32(block), gain).abs_()
        return torch.stack([scaled.norm(dim=1), scaled.amax(dim=1)], dim=1)

    found = in_order(only(states, among), len(among), [sizes])[0].cpu()
    usual = found[among].kthvalue(max(1, round(0.9 * int(among.sum()))), dim=0).values
    return (found / (usual * torch.tensor([_FAR_OVERALL, _FAR_IN_A_UNIT])).clamp_min(1e-30)).amax(dim=1)


def _tiers(remoteness: Tensor) -> list[Tensor]:
    """Masks (n,) of the remote rows, nearest first. They are parted at the widest gaps in `remoteness` (n,)."""
    ascending = remoteness[remoteness > 1].sort().values
    gaps = (ascending[1:] / ascending[:-1]).topk(min(_MOST_TIERS, len(ascending)) - 1)
    ends = [1.0, *ascending[gaps.indices[gaps.values > _TIER_GAP].sort().values].tolist(), math.inf]
    return [(remoteness > start) & (remoteness <= end) for start, end in pairwise(ends)]


def readable_remoteness(sites: Sequence[Stream], remoteness: Tensor, used: Tensor, clusters: Tensor) -> float:
    """How remote a target may be and still count: up to the last tier that the states at some site tell from the rest.

    `remoteness` (n, k) is that of the targets of the `used` (n,) rows. The states know nothing of a -999 that stands
    for a missing value. Each half of the `clusters` (n,) is read by a probe that is fitted on the other half.
    """
    size, column = remoteness.abs().max(dim=1)
    ordinary = used & (size <= 1)
    tiers = _tiers(size)
    reach = 1.0
    # Extreme values may go on from the ordinary ones, or have a cause of their own.
    views = torch.cat([remoteness.clamp(-1, 1), remoteness.sign() * (remoteness.abs() > 1)], dim=1)
    for states in sites:
        readings = _crossed_readings(states, views, used, clusters % 2 == 0).unflatten(1, (2, -1))
        for tier in tiers:
            chances = (_chance(view, remoteness, column, tier, ordinary, clusters) for view in readings.unbind(1))
            if min(chances) < _BY_CHANCE / len(sites):
                reach = max(reach, float(size[tier].max()))
        if reach >= size.max():
            break
    return reach


@fitted_on_device
def _crossed_readings(states: Stream, targets: Tensor, used: Tensor, half: Tensor) -> Tensor:
    """Reads the `targets` (n, k) of the `used` (n,) rows in each `half` (n,), by a probe on the other half."""
    scale = robust_scaler(states, used)
    readings = torch.zeros(targets.shape, dtype=torch.float64)

    def features(block: Tensor) -> Tensor:
        scaled = scale(block)
        # The squares show a cause that lies at both ends of a unit's range.
        return torch.cat([scaled, scaled.square() / 2], dim=1) if block.shape[1] <= _WIDEST_SQUARED else scaled

    def featured() -> Iterator[tuple[Tensor, Tensor]]:
        return ((rows, features(block)) for rows, block in states())

    for fitted in (half, ~half) if (used & half).any() and (used & ~half).any() else ():
        solver = RidgePath(targets)
        solver.add(only(featured, used & fitted))
        (weights,) = solver.weights(solver.moments.variance.sum()[None].clamp_min(1e-30))
        for rows, block in only(featured, used & ~fitted)():
            readings[rows] = ((in_float64(block) - solver.moments.mean) @ weights).cpu()
    return readings


def _chance(
    readings: Tensor, remoteness: Tensor, column: Tensor, tier: Tensor, ordinary: Tensor, clusters: Tensor
) -> float:
    """The chance that unrelated `readings` (n, k) would lean as far toward the targets of a `tier` (n,) as these do.

    Each row counts in its most remote `column` (n,), and Fisher's method joins the `clusters` (n,).
    """
    surprise = torch.zeros(len(tier), dtype=torch.float64)
    for own in column[tier].unique():
        for side in (-1, 1):
            rows = tier & (column == own) & (side * remoteness[:, own] > 0)
            usual = (side * readings[ordinary, own]).sort().values
            as_far = len(usual) - torch.searchsorted(usual, side * readings[rows, own])
            surprise[rows] = -((as_far.double() + 1) / (len(usual) + 1)).log()
    _, member, counts = clusters[tier].unique(return_inverse=True, return_counts=True)
    # Two rows that are alike by chance each lift the other's reading, so the evidence counts half.
    return float(gammaincc(len(counts) / 2, float((surprise[tier] / counts[member]).sum()) / 2))


class _Trial(NamedTuple):
    """How a probe does that is fitted with some of the tiers."""

    errors: Tensor  # (m,): squared, on the validation rows. A row that is left out is read as the mean.
    left_out: Tensor  # (n,)
    misreads_most: bool  # Of the validation rows in its last tier.


@fitted_on_device
def corrupt_rows(
    states: Stream, remoteness: Tensor, masks: Mapping[str, Tensor], targets: Sequence[Tensor]
) -> list[Tensor]:
    """For each of the `targets` (n, k), a mask (n,) of the rows with remote states that break a linear probe.

    `masks` (n,) has the rows of each split. A tier stays unless the validation rows are clearly read better without
    it. Of a tier that stays, only those held-out rows go that the probe misreads.
    """
    train, validation, test = masks.values()
    joined = torch.cat(list(targets), dim=1).double()
    columns = torch.arange(joined.shape[1]).split([target.shape[1] for target in targets])
    solver = RidgePath(joined)
    kept = torch.zeros_like(train)
    trials: list[list[_Trial]] = [[] for _ in targets]
    for tier in [remoteness <= 1, *_tiers(remoteness)]:
        kept = kept | tier
        solver.add(only(states, train & tier))
        held_out = kept & (validation | (test & (remoteness > 1)))
        readings = _best_readings(solver, states, joined, columns, held_out, validation)
        for own, found in zip(columns, trials, strict=True):
            truth = joined[:, own]
            read = readings[:, own]
            mean = solver.moments.target_mean[own].cpu()
            misread = held_out & (remoteness > 1) & _is_misread(read, truth, truth[train], mean)
            left_out = (~kept | misread) & (train | validation | test)
            errors = (read.where(~left_out[:, None], mean) - truth)[validation].square().sum(dim=1)
            misreads_most = bool(2 * (misread & tier & validation).sum() > (tier & validation).sum())
            found.append(_Trial(errors, left_out, misreads_most))
    variances = [float(joined[train][:, own].var(dim=0).sum()) for own in columns]
    return [_most_rows(found, variance).left_out for found, variance in zip(trials, variances, strict=True)]


def _best_readings(
    solver: RidgePath, states: Stream, targets: Tensor, columns: Sequence[Tensor], read: Tensor, validation: Tensor
) -> Tensor:
    """Returns readings (n, k) in the rows `read` (n,).

    The `validation` rows choose a penalty for each target's `columns`.
    """
    moments = solver.moments
    targets = in_float64(targets)
    gain = moments.standardising_gain
    alphas = 10 ** in_float64(torch.arange(-8, 4)) * moments.count
    path = solver.weights(alphas * moments.variance.mean())
    path = path if gain is None else torch.cat([path, solver.weights(alphas, gain)])
    # No single row may choose the penalty, so none counts for more than a miss by the targets' whole range.
    worst = (targets[validation].amax(dim=0) - targets[validation].amin(dim=0)).square()
    errors = path.new_zeros(len(path), targets.shape[1])
    for rows, block in only(states, read & validation)():
        misses = apply(in_float64(block) - moments.mean, path) + moments.target_mean - targets[rows]
        errors += misses.square().minimum(worst).sum(dim=1)
    weights = torch.cat([path[errors[:, own].sum(dim=1).argmin()][:, own] for own in columns], dim=1)
    readings = torch.zeros_like(targets)
    for rows, block in only(states, read)():
        readings[rows] = (in_float64(block) - moments.mean) @ weights + moments.target_mean
    return readings.cpu()


def _is_misread(read: Tensor, truth: Tensor, fitted: Tensor, mean: Tensor) -> Tensor:
    """Marks (n,) where `read` (n, k) is beyond the range of the `fitted` targets, and worse than their `mean`."""
    low, high = fitted.aminmax(dim=0)
    is_outside = ((read - (low + high) / 2).abs() > (0.5 + _RANGE_MARGIN) * (high - low)).any(dim=1)
    return is_outside & ((read - truth).square().sum(dim=1) > (mean - truth).square().sum(dim=1))


def _most_rows(trials: Sequence[_Trial], variance: float) -> _Trial:
    """The last of the `trials` that is not clearly worse than the best."""
    sound = [trial for trial in trials if not trial.misreads_most]
    best = min(sound, key=lambda trial: float(trial.errors.sum()))

    def does_harm(trial: _Trial) -> bool:
        harm = trial.errors - best.errors
        return bool(harm.mean() > max(_HARM * variance, _HARM_ERRORS * float(harm.std()) / math.sqrt(len(harm))))

    return next(trial for trial in reversed(sound) if not does_harm(trial))
