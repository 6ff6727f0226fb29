"""Rows that come in blocks, so that memory grows with their width and not with their number."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from worldprobe.machine.fitting import fitted_on_device, in_float32, in_float64

Stream = Callable[[], Iterable[tuple[Tensor, Tensor]]]
"""Each call goes through the same blocks again: row numbers (m,), and those rows (m, d)."""

# A spread this small, as a share of the rows' size, is float32 rounding.
_ROUNDING = 1e-5
_SAMPLED_ROWS = 1_024
_FURTHEST = 8
_UNLIKE_SIZES = 100


def only(stream: Stream, chosen: Tensor) -> Stream:
    """A stream of the rows that the mask `chosen` (n,) marks.

    Examples:
        >>> analysis.collect(analysis.only(lambda: [(torch.arange(400), X)], data.test)).shape
        torch.Size([100, 16])
    """

    def blocks() -> Iterator[tuple[Tensor, Tensor]]:
        for rows, block in stream():
            kept = chosen[rows].nonzero()[:, 0]
            if len(kept):
                yield rows[kept], block.index_select(0, kept.to(block.device))

    return blocks


def thinned(chosen: Tensor, most: int) -> Tensor:
    """A mask (n,) of at most so many of the `chosen` (n,) rows. A fixed draw, since a stride could meet a period."""
    rows = chosen.nonzero()[:, 0]
    if len(rows) <= most:
        return chosen
    kept = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:most]]
    return torch.zeros_like(chosen).index_fill_(0, kept, True)


def gathered(stream: Stream, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """The numbers (m,) of the `chosen` (n,) rows, in the order that they come, and those rows (m, d)."""
    numbers, blocks = zip(*only(stream, chosen)(), strict=True)
    return torch.cat(numbers), torch.cat(blocks)


def collect(stream: Stream, transform: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """The rows (n, d) of a stream's blocks in the order that they come, each block after any `transform`.

    Examples:
        >>> analysis.collect(wp.capture(lm, texts, layers=2).stream(2)).shape == (2, lm.width)
        True
    """
    return torch.cat([transform(block) if transform else block for _, block in stream()])


def in_order(stream: Stream, count: int, transforms: Sequence[Callable[[Tensor], Tensor]]) -> list[Tensor]:
    """Returns each transform's results (count, k), each at its row's number. Rows that do not come have zeros."""
    wholes: list[Tensor] = []
    for rows, block in stream():
        parts = [transform(block) for transform in transforms]
        wholes = wholes or [part.new_zeros(count, part.shape[1]) for part in parts]
        for whole, part in zip(wholes, parts, strict=True):
            whole[rows] = part
    return wholes


@dataclass(frozen=True, eq=False)
class RobustScaler:
    """Call it on a block (m, d), which stays on its device."""

    middle: Tensor  # (d,)
    gain: Tensor  # (d,)

    def __call__(self, block: Tensor) -> Tensor:
        return (block - self.middle.to(block.device)).mul_(self.gain.to(block.device)).clamp_(-_FURTHEST, _FURTHEST)


@fitted_on_device
def robust_scaler(stream: Stream, chosen: Tensor) -> RobustScaler:
    """Scales by the bulk of the `chosen` (n,) rows, and clips, so that a few huge rows do not drown the rest."""
    sample = in_float32(collect(only(stream, thinned(chosen, _SAMPLED_ROWS))))
    low, middle, high = sample.sort(dim=0).values[[round(share * (len(sample) - 1)) for share in (0.16, 0.5, 0.84)]]
    # A unit that is mostly silent has no bulk to go by.
    spread = ((high - low) / 2).where(high > low, sample.std(dim=0))
    return RobustScaler(middle, spread.reciprocal().where(spread > _ROUNDING * middle.abs(), 0))


@dataclass(frozen=True, eq=False)
class Moments:
    """The means, variances and covariances of rows X (n, d) and targets Y (n, k), in float64.

    Examples:
        >>> analysis.Moments.of(lambda: [(torch.arange(400), X)], Y).covariance.shape
        torch.Size([16, 2])
    """

    mean: Tensor  # (d,)
    variance: Tensor  # (d,)
    target_mean: Tensor  # (k,)
    covariance: Tensor  # (d, k)
    count: int

    @classmethod
    @fitted_on_device
    def of(cls, stream: Stream, Y: Tensor) -> "Moments":
        """Takes them in one pass over the `stream`. `Y` has a row for every row number."""
        sums = RunningSums(Y)
        for rows, block in stream():
            sums.add(rows, block)
        return sums.moments()

    @property
    def varies(self) -> Tensor:
        """A mask (d,) of the units that vary by more than rounding."""
        return self.variance > _ROUNDING**2 * (self.variance + self.mean.square()).mean()

    @property
    def standardising_gain(self) -> Tensor | None:
        """The factors (d,) that give each unit a variance of 1, or None if the units' sizes are too alike to matter."""
        varies = self.variance > _ROUNDING**2 * self.mean.square()
        variances = self.variance[varies]
        if len(variances) < 2 or variances.max() < _UNLIKE_SIZES**2 * variances.min():
            return None
        return self.variance.rsqrt().where(varies, 0)


class RunningSums:
    """The sums from which `Moments` follow.

    They are about the first block's mean, so they do not cancel, and a constant column gives 0.
    """

    def __init__(self, Y: Tensor) -> None:
        self._Y = Y
        self._sums = list[Tensor]()
        self.origin = torch.empty(0)
        self.count = 0

    def add(self, rows: Tensor, block: Tensor) -> Tensor:
        """Returns the `block` (m, d) less the origin, in float64 on the device that fits."""
        x = in_float64(block, copy=True)
        y = in_float64(self._Y[rows])
        if not self.count:
            self.origin = x[0] + (x - x[0]).mean(dim=0)
        x -= self.origin
        parts = [x.sum(0), torch.linalg.vecdot(x, x, dim=0), y.sum(0), (y.T @ x).T]
        self._sums = [total + part for total, part in zip(self._sums, parts, strict=True)] if self.count else parts
        self.count += len(rows)
        return x

    def moments(self) -> Moments:
        shift, squares, target_mean, products = (total / self.count for total in self._sums)
        variance = (squares - shift.square()).clamp_min(0)
        return Moments(self.origin + shift, variance, target_mean, products - shift.outer(target_mean), self.count)
