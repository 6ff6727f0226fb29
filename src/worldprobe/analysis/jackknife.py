"""Intervals that resample clusters of rows, by leaving each one out in turn.

A statistic is computed 1 + J times, along a leading axis: on all rows, then without each of the J clusters. Those are
episodes for an agent, and objects for sentences. A row in two clusters is left out twice, so intervals err wide.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from scipy.special import ndtri, stdtrit
from torch import Tensor

from worldprobe.errors import InputError

_FEWEST_CLUSTERS = 3
# With this many, the bounds on a count near 0 are about the exact binomial ones.
_UNSEEN_CASES = 4


@dataclass(frozen=True, eq=False)
class Estimate:
    """`replicates` is (1 + J,). Estimates from the same rows subtract pair by pair, which keeps their covariance.

    `resolution` is how far one case would move a count. Replicates that all agree, as when no case of 72 succeeds, do
    not show that none ever would, so bounds allow for a few cases that were not seen.

    Examples:
        >>> mean = analysis.Jackknife.over(torch.arange(4)).mean(torch.tensor([1.0, 2.0, 3.0, 4.0]))
        >>> mean.value, round(mean.error, 2)
        (2.5, 0.65)
    """

    replicates: Tensor
    rows: int
    is_rate: bool = False
    labels: Mapping[str, Any] = field(default_factory=dict)  # Of the measurement that it is.
    resolution: float = 0

    def labelled(self, **labels: Any) -> "Estimate":
        """Returns a copy with the labels of its row in the table of measurements, so that a verdict can point to it."""
        return replace(self, labels={**self.labels, **labels})

    @property
    def value(self) -> float:
        """The estimate on all rows."""
        return float(self.replicates[0])

    @property
    def clusters(self) -> int:
        """How many clusters, or blocks of them, were left out in turn."""
        return int(self.replicates[1:].isfinite().sum())

    @property
    def error(self) -> float:
        """Its standard error."""
        if self.clusters < _FEWEST_CLUSTERS:
            return math.inf
        partial = self.replicates[1:][self.replicates[1:].isfinite()]
        return math.sqrt((self.clusters - 1) * float(partial.var(correction=0)))

    def bounds(self, tail: float = 0.025) -> tuple[float, float]:
        """Bounds with the probability `tail` outside each: Student's, or Wilson's for a rate."""
        error = self.error
        if math.isinf(error):
            return -math.inf, math.inf
        if self.is_rate:
            spread = self.value * (1 - self.value)
            independent_rows = spread / error**2 if error > 1e-9 else self.clusters
            return wilson(self.value, min(self.rows, independent_rows), tail)
        quantile = float(stdtrit(self.clusters - 1, 1 - tail))
        reach = math.hypot(error, math.sqrt(_UNSEEN_CASES) * self.resolution) * quantile
        return self.value - reach, self.value + reach

    def __sub__(self, other: "Estimate | float") -> "Estimate":
        if not isinstance(other, Estimate):
            return Estimate(self.replicates - other, self.rows, resolution=self.resolution)
        if len(other.replicates) != len(self.replicates):
            raise InputError("The two estimates leave out different clusters. Make both with the same Jackknife.")
        resolution = max(self.resolution, other.resolution)
        return Estimate(self.replicates - other.replicates, self.rows, resolution=resolution)

    def __mul__(self, factor: float) -> "Estimate":
        return Estimate(self.replicates * factor, self.rows, resolution=self.resolution * abs(factor))


def share_of_a_case(cases: int) -> float:
    """Returns the `resolution` of a share of so many `cases`."""
    return 1 / (cases + _UNSEEN_CASES)


def mean_of(estimates: Sequence[Estimate]) -> Estimate:
    """The mean, replicate by replicate, of `estimates` that were made on the same rows."""
    replicates = torch.stack([one.replicates for one in estimates]).mean(dim=0)
    return Estimate(replicates, estimates[0].rows, resolution=estimates[0].resolution)


def wilson(rate: float, cases: float, tail: float = 0.025) -> tuple[float, float]:
    """Wilson's interval for a `rate` in so many `cases`, with the probability `tail` outside each end.

    Examples:
        >>> [round(end, 2) for end in analysis.wilson(0.5, 100)]
        [0.4, 0.6]
    """
    pull = float(ndtri(1 - tail)) ** 2 / cases
    reach = math.sqrt(pull * rate * (1 - rate) + pull**2 / 4)
    return max(0.0, (rate + pull / 2 - reach) / (1 + pull)), min(1.0, (rate + pull / 2 + reach) / (1 + pull))


@dataclass(frozen=True, eq=False)
class Jackknife:
    """Estimates that leave out each of J clusters in turn.

    `kept` (1 + J, n) holds 1 for each row that a replicate keeps.

    Examples:
        >>> analysis.Jackknife.over(torch.arange(400) // 10).mean(Y[:, 0]).clusters
        40
    """

    kept: Tensor

    @classmethod
    def over(cls, *slots: Sequence[object]) -> "Jackknife":
        """Returns the jackknife that leaves out each cluster in turn.

        Each of the `slots` names a cluster for every row.
        """
        names, codes = np.unique(np.asarray(slots, dtype=str), return_inverse=True)
        kept = torch.ones(1 + len(names), len(slots[0]), dtype=torch.float64)
        kept[1 + torch.from_numpy(codes.reshape(len(slots), -1)), torch.arange(kept.shape[1])] = 0
        return cls(kept)

    def only(self, chosen: Tensor) -> "Jackknife":
        """Returns a jackknife with the same replicates, in which only the rows that `chosen` (n,) marks count."""
        return Jackknife(self.kept * chosen)

    def estimate(self, replicates: Tensor) -> Estimate:
        """Returns the `Estimate` that has these `replicates` (1 + J,), a figure for each row of `kept`."""
        return Estimate(replicates, int(self.kept[0].sum()))

    def average(self, values: Tensor) -> Tensor:
        """Returns the mean of the `values` (n, k) in each replicate, with shape (1 + J, k)."""
        return self.kept @ values.double() / self.kept.sum(dim=1, keepdim=True)

    def mean(self, values: Tensor) -> Estimate:
        """Estimates the mean of the `values` (n,)."""
        return self.estimate(self.average(values[:, None])[:, 0])

    def rate(self, successes: Tensor) -> Estimate:
        """The share of `successes` (n,) that are true."""
        mean = self.mean(successes)
        return Estimate(mean.replicates, mean.rows, is_rate=True, resolution=share_of_a_case(mean.rows))

    def mean_recall(self, found: Tensor, present: Tensor) -> Estimate:
        """Estimates the mean recall of the classes that occur.

        `present` (n, classes) counts each row's cases, and `found` those that were read rightly.
        """
        cases = self.kept @ present.double()
        recall = (self.kept @ found.double() / cases).nanmean(dim=1)
        seen = cases[0][cases[0] > 0]
        return Estimate(recall, int(self.kept[0].sum()), resolution=1 / float(len(seen) * (seen.min() + _UNSEEN_CASES)))

    def r2(self, predicted: Tensor, truth: Tensor) -> Estimate:
        """The share of variance explained, pooled over the columns of (n, k)."""
        truth = truth.double()
        variance = self.average(truth.square()) - self.average(truth).square()
        return self.estimate(1 - self.average((predicted - truth).square()).sum(dim=1) / variance.sum(dim=1))

    def correlation(self, one: Tensor, other: Tensor) -> Estimate:
        """Estimates Pearson's correlation of `one` (n,) and `other` (n,). It is NaN where either is constant."""
        one = one.double() - one[0]
        other = other.double() - other[0]
        a, b, aa, bb, ab = self.average(torch.stack([one, other, one * one, other * other, one * other], dim=1)).T
        return self.estimate((ab - a * b) / ((aa - a * a) * (bb - b * b)).sqrt())

    def class_means(self, states: Tensor, labels: Tensor, classes: int) -> Tensor:
        """Returns each replicate's class means (1 + J, classes, d), of `states` (n, d) with these `labels` (n,)."""
        members = [labels == label for label in range(classes)]
        return torch.stack([Jackknife(self.kept[:, rows]).average(states[rows]) for rows in members], dim=1)


def at_rows(jackknife: Jackknife, over: Tensor, rows: Tensor) -> Jackknife:
    """The replicates of a `jackknife` over the rows that the mask `over` (n,) marks, for some of those rows alone.

    `rows` (m,) are their numbers among all n rows, and may repeat.
    """
    column = over.cumsum(dim=0) - 1
    return Jackknife(jackknife.kept[:, column[rows]])


def jackknife_weights(states: Tensor, targets: Tensor, alpha: float, jackknife: Jackknife) -> Tensor:
    """Ridge weights (1 + J, k, d) for `states` (n, d) and `targets` (n, k), both centred once, on all rows.

    One inverse serves every replicate: leaving rows out is a small correction to the dual solution.

    Examples:
        >>> analysis.jackknife_weights(X, Y, 1.0, analysis.Jackknife.over(torch.arange(400) // 10)).shape
        torch.Size([41, 2, 16])
    """
    states, targets = (values.double() - values.double().mean(dim=0) for values in (states, targets))
    kernel = states @ states.T
    kernel.diagonal().add_(max(alpha, 1e-10 * float(kernel.trace()), 1e-30))
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(kernel))
    dual = inverse @ targets
    duals = [
        dual - inverse[:, out] @ torch.linalg.solve(inverse[out][:, out], dual[out]) for out in jackknife.kept == 0
    ]
    return torch.stack(duals).mT @ states
