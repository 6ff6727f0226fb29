"""Ridge on rows that come in blocks, so that memory grows with their width and not with their number."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from worldprobe.analysis.readout import PENALTY_SHARES
from worldprobe.analysis.ridge import RidgeProbe
from worldprobe.analysis.spectrum import apply, gram

Stream = Callable[[], Iterable[tuple[Tensor, Tensor]]]
"""Each call goes through the same blocks again: row numbers (m,), and those rows (m, d)."""

K = TypeVar("K", bound=Hashable)

# A spread this small, as a share of the rows' size, is float32 rounding.
_ROUNDING = 1e-5
_SAMPLED_ROWS, _FURTHEST = 2_048, 8


def only(stream: Stream, chosen: Tensor) -> Stream:
    """The rows that the mask `chosen` (n,) marks."""

    def blocks() -> Iterator[tuple[Tensor, Tensor]]:
        for rows, block in stream():
            if (kept := chosen[rows]).any():
                yield rows[kept], block[kept]

    return blocks


def collect(stream: Stream, transform: Callable[[Tensor], Tensor] = lambda block: block) -> Tensor:
    """In the order that they come."""
    return torch.cat([transform(block) for _, block in stream()])


def in_order(stream: Stream, count: int, transform: Callable[[Tensor], Tensor]) -> Tensor:
    """(count, k), with each transformed row at its number, and zeros for those that do not come."""
    whole = torch.empty(0)
    for rows, block in stream():
        part = transform(block)
        whole = whole if len(whole) else part.new_zeros(count, part.shape[1])
        whole[rows] = part
    return whole


def tamed(stream: Stream, chosen: Tensor) -> Stream:
    """Scaled by the bulk of the `chosen` (n,) rows, and clipped, so that a few huge rows do not drown the rest."""
    every = -(-int(chosen.sum()) // _SAMPLED_ROWS)
    sample = collect(only(stream, chosen & (chosen.cumsum(0) % every == 0)))
    low, middle, high = sample.sort(dim=0).values[[round(share * (len(sample) - 1)) for share in (0.16, 0.5, 0.84)]]
    # A unit that is mostly silent has no bulk to go by.
    spread = ((high - low) / 2).where(high > low, sample.std(dim=0))
    gain = spread.reciprocal().where(spread > _ROUNDING * middle.abs(), 0)
    return lambda: ((rows, (block - middle).mul_(gain).clamp_(-_FURTHEST, _FURTHEST)) for rows, block in stream())


@dataclass(frozen=True, eq=False)
class Moments:
    """Of rows X (n, d) and targets Y (n, k), in float64."""

    mean: Tensor  # (d,)
    variance: Tensor  # (d,)
    target_mean: Tensor  # (k,)
    covariance: Tensor  # (d, k)
    count: int

    @classmethod
    def of(cls, stream: Stream, Y: Tensor) -> "Moments":
        """`Y` has a row for every row number."""
        origin, count = torch.empty(0), 0
        sums: list[Tensor] = []
        for rows, block in stream():
            # Sums about one of the rows do not cancel, and leave a constant column exactly zero.
            origin = origin if count else block[0].double()
            x, y = block - origin, Y[rows].double()
            parts = [x.sum(0), x.square().sum(0), y.sum(0), x.T @ y]
            sums = [total + part for total, part in zip(sums, parts, strict=True)] if count else parts
            count += len(rows)
        shift, squares, target_mean, products = (total / count for total in sums)
        variance = (squares - shift.square()).clamp_min(0)
        return cls(origin + shift, variance, target_mean, products - shift.outer(target_mean), count)

    @property
    def varies(self) -> Tensor:
        """(d,) mask."""
        return self.variance > _ROUNDING**2 * (self.variance + self.mean.square()).mean()


def fit_streamed_ridge(
    train: Stream, validation: Stream, targets: Mapping[K, Tensor], shares: Sequence[float] = PENALTY_SHARES
) -> dict[K, RidgeProbe]:
    """A probe for each of the `targets` (n, k), with the penalty that suits it best on the `validation` rows."""
    Y, columns = _side_by_side(targets)
    moments = Moments.of(train, Y)
    alphas = torch.tensor(shares, dtype=torch.float64) * moments.count * moments.variance.mean()
    path = _path(train, moments, alphas)

    errors = path.new_zeros(len(alphas), Y.shape[1])
    for rows, block in validation():
        errors += (apply(block - moments.mean, path) + moments.target_mean - Y[rows]).square().sum(1)
    best = {name: int(errors[:, own].sum(1).argmin()) for name, own in columns.items()}
    return {name: _probe(moments, path[at], columns[name], alphas[at]) for name, at in best.items()}


def refit_ridge(rows: Stream, targets: Mapping[K, Tensor], tuned: Mapping[K, RidgeProbe]) -> dict[K, RidgeProbe]:
    """The `tuned` probes again, with their penalties, on other rows."""
    Y, columns = _side_by_side(targets)
    moments = Moments.of(rows, Y)
    alphas = torch.tensor([tuned[name].alpha for name in targets], dtype=torch.float64)
    path = _path(rows, moments, alphas)
    return {name: _probe(moments, path[at], columns[name], alphas[at]) for at, name in enumerate(targets)}


def _side_by_side(targets: Mapping[K, Tensor]) -> tuple[Tensor, dict[K, Tensor]]:
    """All targets as one (n, k), and the columns of each."""
    Y, widths = torch.cat(list(targets.values()), 1), [target.shape[1] for target in targets.values()]
    return Y, dict(zip(targets, torch.arange(Y.shape[1]).split(widths), strict=True))


def _probe(moments: Moments, weights: Tensor, columns: Tensor, alpha: Tensor) -> RidgeProbe:
    own = weights[:, columns].float()
    return RidgeProbe(own, (moments.target_mean[columns] - moments.mean @ own.double()).float(), float(alpha))


def _path(train: Stream, moments: Moments, alphas: Tensor) -> Tensor:
    """Weights (a, d, k), from one decomposition."""
    if not moments.varies.any():
        return alphas.new_zeros(len(alphas), *moments.covariance.shape)
    product = alphas.new_zeros(len(moments.mean), len(moments.mean))
    for _, block in train():
        gram(block - moments.mean, onto=product)
    values, vectors = torch.linalg.eigh(product)
    coordinates = vectors.T @ moments.covariance * moments.count
    return apply(vectors, coordinates / (values.clamp_min(0) + alphas[:, None])[:, :, None])
