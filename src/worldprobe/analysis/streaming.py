"""Ridge on rows that come in blocks, so that memory grows with their width and not with their number."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from worldprobe.analysis.readout import PENALTY_SHARES
from worldprobe.analysis.ridge import RidgeProbe
from worldprobe.analysis.spectrum import apply, gram

Stream = Callable[[], Iterable[tuple[Tensor, Tensor]]]
"""Each call goes through the same blocks again: row numbers (m,) in rising order, and those rows (m, d)."""

# A spread this small, as a share of the rows' size, is float32 rounding.
_ROUNDING = 1e-5


def only(stream: Stream, chosen: Tensor) -> Stream:
    """The rows that the mask `chosen` (n,) marks."""

    def blocks() -> Iterator[tuple[Tensor, Tensor]]:
        for rows, block in stream():
            if (kept := chosen[rows]).any():
                yield rows[kept], block[kept]

    return blocks


def collect(stream: Stream, transform: Callable[[Tensor], Tensor] = lambda block: block) -> Tensor:
    return torch.cat([transform(block) for _, block in stream()])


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


def fit_streamed_ridge(train: Stream, validation: Stream, targets: Mapping[str, Tensor]) -> dict[str, RidgeProbe]:
    """A probe for each of the `targets` (n, k), with the penalty that suits it best on the `validation` rows."""
    Y, widths = torch.cat(list(targets.values()), 1), [target.shape[1] for target in targets.values()]
    moments = Moments.of(train, Y)
    alphas = torch.tensor(PENALTY_SHARES, dtype=torch.float64) * moments.count * moments.variance.mean()
    path = _path(train, moments, alphas)

    errors = path.new_zeros(len(alphas), Y.shape[1])
    for rows, block in validation():
        errors += (apply(block - moments.mean, path) + moments.target_mean - Y[rows]).square().sum(1)
    probes = {}
    for name, columns in zip(targets, torch.arange(Y.shape[1]).split(widths), strict=True):
        best = int(errors[:, columns].sum(1).argmin())
        weights = path[best][:, columns].float()
        bias = moments.target_mean[columns] - moments.mean @ weights.double()
        probes[name] = RidgeProbe(weights, bias.float(), float(alphas[best]))
    return probes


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
