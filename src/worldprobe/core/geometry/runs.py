"""Runs of neighbouring values that share one cluster, as the days of a year do in a code for the month.

A probe that lacks one value still knows the rest of its run. So mere clusters would pass for an order.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from worldprobe.analysis.neighbours import set_means
from worldprobe.core.claims import Contrast
from worldprobe.core.geometry.values import FewValues, UnseenReadings, UnseenValues
from worldprobe.store.activations import SiteName

_MOST_WAVES = 12


def _gain_by_noise(residuals: Tensor, count: int) -> float:
    """How much a cut may lower the sum of squares by luck, given the `residuals` (m, d) about `count` means.

    This is Laurent and Massart's bound on a sum of squares, for the best of that many places.
    """
    variances = torch.linalg.svdvals(residuals).square() / max(1, len(residuals) - count)
    surprise = math.log(count)
    return float(variances.sum() + 2 * variances.norm() * surprise**0.5 + 2 * variances[0] * surprise)


def _runs(means: Tensor, sizes: Tensor, price: float) -> Tensor:
    """Numbers (V,) the runs that fit the `means` (V, d) of so many rows (V,) best, at a `price` for each cut.

    The last run may go on into the first.
    """
    sums = torch.nn.functional.pad((means * sizes[:, None]).cumsum(dim=0), (0, 0, 1, 0))
    rows = torch.nn.functional.pad(sizes.cumsum(dim=0), (1, 0))
    gains = torch.cdist(sums, sums).square() / (rows - rows[:, None]) - price  # Of a run, by its start and its end.
    best = torch.zeros_like(rows)
    starts = [0]
    for end in range(1, len(rows)):
        best[end], start = (best[:end] + gains[:end, end]).max(dim=0)
        starts.append(int(start))
    is_start = torch.zeros(len(means), dtype=torch.long)
    end = len(means)
    while end := starts[end]:
        is_start[end] = 1
    run = is_start.cumsum(dim=0)
    joined = run % run[-1].clamp_min(2)
    return max(run, joined, key=lambda one: _worth(torch.nn.functional.one_hot(one).double(), means, sizes, price))


def _worth(columns: Tensor, means: Tensor, sizes: Tensor, price: float) -> float:
    """The sum of squares of the `means` (V, d) that the `columns` (V, k) explain, less the `price` of each."""
    weights = sizes.sqrt()[:, None]
    return float((torch.linalg.qr(weights * columns).Q.T @ (weights * means)).square().sum()) - price * columns.shape[1]


def _curves(values: FewValues) -> Iterator[Tensor]:
    """Bases (V, k) of ever less smooth curves through the values, open and closed."""
    along = 2 * (values.amounts - values.amounts[0]) / (values.amounts[-1] - values.amounts[0]) - 1
    polynomials = (along.clamp(-1, 1).acos()[:, None] * torch.arange(_MOST_WAVES + 1)).cos()
    waves = torch.cat([polynomials[:, :1], *map(values.circle, range(1, _MOST_WAVES // 2 + 1))], dim=1)
    for count in range(1, min(_MOST_WAVES + 1, len(along)) + 1):
        yield from (polynomials[:, :count], waves[:, :count])


def _rises_within(unseen: UnseenValues, run: Tensor, readings: UnseenReadings, labels: Tensor) -> bool:
    """Whether the `readings` follow the `labels` (V, k) inside the runs too, as on a line with a wide gap."""
    place = unseen.values.place[readings.rows]
    member = run[place].unique(return_inverse=True)[1]
    read, true = (one - set_means(one, member)[member] for one in (readings.read.double(), labels[place].double()))
    agreement = unseen.jackknife().mean((read * true).sum(dim=1))
    return agreement.bounds(Contrast.tail)[0] > 0


def shared_clusters(unseen: UnseenValues, site: SiteName, readings: UnseenReadings, labels: Tensor) -> Tensor | None:
    """Returns each value's run (V,), if the `readings` of the `labels` (V, k) at that `site` know only the runs."""
    place, profiles = unseen.profiles(site)
    present, member = place.unique(return_inverse=True)
    means = set_means(profiles, member)
    sizes = member.bincount().double()
    price = _gain_by_noise(profiles - means[member], len(means))
    found = _runs(means, sizes, price)
    # Noise also blurs the neighbours on a true line into runs, but then a smooth curve fits better.
    smooth = max(_worth(curve[present], means, sizes, price) for curve in _curves(unseen.values))
    stepped = _worth(torch.nn.functional.one_hot(found).double(), means, sizes, price)
    if not 0 < found.max() < len(present) - 1 or smooth >= stepped:
        return None
    # A value that only training rows have goes with the one before it.
    run = found[(torch.bucketize(torch.arange(len(labels)), present, right=True) - 1).clamp_min(0)]
    return None if _rises_within(unseen, run, readings, labels) else run
