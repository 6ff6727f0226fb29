"""Finding rows that depend on each other, and giving them unrelated labels that keep that dependence.

A probe reads any slow target from any slow states, and any labels from things that it has already seen. So where such
dependence is found, the null must have it too. A surrogate is an order (n,): row i takes the labels of row order[i].
"""

import math
from functools import cache

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from worldprobe.analysis.neighbours import set_means

SURROGATES = 20
_COARSE_BLOCKS = 40
_CHECKED_ROWS = 256
_MOST_PAIRS_AT_ONCE = 2**22
# As shares of the usual distance between two rows.
_RADII = (0.003, 0.03, 0.1, 0.3)


def _run_means(values: Tensor, runs: Tensor) -> Tensor:
    means = set_means(values, runs)
    return means - means.mean(dim=0)


def _serial_evidence(values: Tensor) -> float:
    """How far neighbours among the centred `values` (m, k) are alike, in standard errors of independent rows."""
    covariance = values.T @ values
    return float((values[1:] * values[:-1]).sum() / (covariance.norm() / len(values) ** 0.5).clamp_min(1e-30))


def is_serial(target: Tensor, states: Tensor, clusters: Tensor) -> bool:
    """Whether neighbouring `clusters` (n,) are alike in `target` (n, k), and in `states` (n, d) beyond that.

    A table that is merely sorted by its target has the first and not the second.
    """
    runs = clusters.unique_consecutive(return_inverse=True)[1]
    target = _run_means(target.double(), runs)
    states = _run_means(states.double(), runs)
    beyond = states - target @ (torch.linalg.pinv(target, rtol=1e-6) @ states)
    # A slow drift under much noise shows only in the means of many rows.
    blocks = torch.arange(len(target)) // math.ceil(len(target) / _COARSE_BLOCKS)
    return all(
        max(_serial_evidence(values), _serial_evidence(_run_means(values, blocks))) > 2.5 for values in (target, beyond)
    )


def shifted_orders(count: int, generator: torch.Generator) -> list[Tensor]:
    """Shifts by a quarter to three quarters of the rows: in a circle, and turning back at the end with no seam."""
    shares = 0.25 + 0.5 * (torch.arange(SURROGATES // 2) + torch.rand(1, generator=generator)) / (SURROGATES // 2)
    forward = torch.arange(count)
    circles = (forward, forward.flip(0), torch.cat([forward, forward.flip(0)]), torch.cat([forward.flip(0), forward]))
    return [circle.roll(int(share * count))[:count] for circle in circles for share in shares]


def _nearest(points: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each of the `points`' (m, d) distance (m,) to the nearest of the `others`, and that one's number."""
    found = [torch.cdist(part, others).min(dim=1) for part in points.split(max(1, _MOST_PAIRS_AT_ONCE // len(others)))]
    return torch.cat([one.values for one in found]), torch.cat([one.indices for one in found])


def near_copies(
    points: Tensor, tested: Tensor, most: int, least_share: float, generator: torch.Generator
) -> Tensor | None:
    """A cluster (n,) for each of the `points` (n, d), or None if under `least_share` of the `tested` (n,) have a copy.

    Clusters form around the `most` points that are drawn. Of several radii, the one that gives most of them is taken.
    """
    order = torch.randperm(len(points), generator=generator)
    points = points - points[order[:_CHECKED_ROWS]].median(dim=0).values
    apart = torch.pdist(points[order[:_CHECKED_ROWS]])
    if not (apart > 0).any():
        return None
    usual = apart[apart > 0].median()
    # In many dimensions unrelated rows are all about as far apart, and then even a loose copy stands out.
    loosest = float((usual - 6.7 * (apart - usual).abs().median()).clamp(_RADII[-1] * usual, 0.9 * usual))
    checked, _ = _nearest(points[order[tested[order]][:_CHECKED_ROWS]], points[~tested])
    if (checked <= loosest).float().mean() < least_share:
        return None

    anchors = points[order[:most]]
    between = torch.cdist(anchors, anchors)
    distance, anchor = _nearest(points, anchors)

    @cache
    def joined(radius: float) -> Tensor:
        return torch.from_numpy(connected_components(csr_array((between <= radius).numpy()), directed=False)[1]).long()

    def stand_apart(radius: float) -> bool:
        """Whether the clusters stay apart as the radius grows.

        Those of copies do, and those on a smooth surface keep merging.
        """
        if radius <= _RADII[-1] * float(usual):
            return bool(joined(1.5 * radius).max() >= 0.7 * joined(radius).max())
        # A wider radius would also merge loose copies. But those are all near each other, and form no long chains.
        member = joined(radius)
        return bool(between[(member[:, None] == member) & (between > 0)].median() <= 1.3 * radius)

    found = []
    for radius in filter(stand_apart, sorted({*(share * float(usual) for share in _RADII), loosest})):
        alone = most + torch.arange(len(points))
        clusters = joined(radius)[anchor].where(distance <= radius, alone)
        # Most rows are not copies of one thing. They are a surface that the radius has joined up.
        clusters = clusters.where(2 * clusters.bincount()[clusters] <= len(points), alone)
        across = np.intersect1d(clusters[tested], clusters[~tested])
        if len(across) > 1:
            merit = np.isin(clusters[tested], across).mean() * np.log(len(across))
            found.append((merit, clusters))
    return max(found, key=lambda one: one[0])[1] if found else None


def are_alike_within(points: Tensor, clusters: Tensor) -> bool:
    """Whether rows of one of the `clusters` (n,) are nearer in `points` (n, d) than others, by a clear margin."""
    _, member, counts = clusters.unique(return_inverse=True, return_counts=True)
    if not 1 < len(counts) < 0.9 * len(clusters):
        return False
    points = points.double() - points.double().mean(dim=0)
    within = (points - set_means(points, member)[member]).square().sum() / (len(points) - len(counts))
    return bool(within < 0.98 * points.square().sum() / (len(points) - 1))


def traded_orders(clusters: Tensor, generator: torch.Generator) -> list[Tensor]:
    """Returns surrogate orders, in which each of the `clusters` (n,) takes the labels of another's rows, in turn."""
    _, member, counts = clusters.unique(return_inverse=True, return_counts=True)
    by_cluster = member.argsort(stable=True)
    starts = counts.cumsum(0) - counts
    place = by_cluster.argsort() - starts[member]
    # Each gives to the next in a random circle, since a large cluster that kept its own labels would be no null.
    circles = [torch.randperm(len(counts), generator=generator) for _ in range(SURROGATES)]
    donors = [circle.roll(1)[circle.argsort()][member] for circle in circles]
    return [by_cluster[starts[donor] + place % counts[donor]] for donor in donors]
