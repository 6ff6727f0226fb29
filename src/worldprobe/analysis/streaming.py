"""Rows that come in blocks, so that memory grows with their width and not with their number."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Stream = Callable[[], Iterable[tuple[Tensor, Tensor]]]
"""Each call goes through the same blocks again: row numbers (m,), and those rows (m, d)."""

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


def collect(stream: Stream, transform: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """In the order that they come."""
    return torch.cat([transform(block) if transform else block for _, block in stream()])


def in_order(stream: Stream, count: int, transforms: Sequence[Callable[[Tensor], Tensor]]) -> list[Tensor]:
    """For each transform (count, k), with each row's result at its number, and zeros for those that do not come."""
    wholes: list[Tensor] = []
    for rows, block in stream():
        parts = [transform(block) for transform in transforms]
        wholes = wholes or [part.new_zeros(count, part.shape[1]) for part in parts]
        for whole, part in zip(wholes, parts, strict=True):
            whole[rows] = part
    return wholes


def robust_scaler(stream: Stream, chosen: Tensor) -> Callable[[Tensor], Tensor]:
    """Scales by the bulk of the `chosen` (n,) rows, and clips, so that a few huge rows do not drown the rest."""
    every = -(-int(chosen.sum()) // _SAMPLED_ROWS)
    sample = collect(only(stream, chosen & (chosen.cumsum(0) % every == 0)))
    low, middle, high = sample.sort(dim=0).values[[round(share * (len(sample) - 1)) for share in (0.16, 0.5, 0.84)]]
    # A unit that is mostly silent has no bulk to go by.
    spread = ((high - low) / 2).where(high > low, sample.std(dim=0))
    gain = spread.reciprocal().where(spread > _ROUNDING * middle.abs(), 0)
    return lambda block: (block - middle).mul_(gain).clamp_(-_FURTHEST, _FURTHEST)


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
