"""Whether a probe's reading holds in sets of rows that it has not seen: things, regions, or stretches of a list.

A true code carries over to them, and labels that were learned by heart do not.
"""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Jackknife
from worldprobe.analysis.neighbours import Neighbours, set_means
from worldprobe.analysis.searches import RidgeSearch
from worldprobe.analysis.seeds import generator_for
from worldprobe.core.claims import Contrast
from worldprobe.core.scan import Scan, fit_and_read, states_at, task_of

FOLDS = 6
# Unrelated labels of m sets seldom reach an R² of this over m.
_BY_CHANCE = 6
_ALWAYS_ENOUGH = 0.8
# A true code may be read with so many times the error where the probe has to reach further, and this share more.
_ERROR_FACTOR, _ERROR_SHARE = 2, 0.01
_LEAST_SLOPE = 0.4
_UNEXPLAINED_WITHIN = 0.3
# Where a probe has learned things by heart, unseen ones keep under this share of its R².
_NEXT_TO_NOTHING = 1 / 3
_FEW_SETS, _IN_FEW_SETS = 3, 0.6
_SHARED_ERROR = 0.2
_SHORT_OF_ONE = 0.8
_MOST_COLUMNS = 8


def few_columns(values: Tensor) -> Tensor:
    """The `values` (m, k), or some random mixtures of their columns if they have many."""
    values = values.float()
    if values.shape[1] <= _MOST_COLUMNS:
        return values
    return values @ torch.randn(values.shape[1], _MOST_COLUMNS, generator=generator_for(0, "columns"))


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Ridge at the scan's chosen site, on the `rows` (m,)."""

    scan: Scan
    rows: Tensor
    _read: dict[bytes, Tensor] = field(default_factory=dict)

    @cached_property
    def target(self) -> Tensor:
        """The target in the `rows`, in a few columns: (m, k)."""
        return few_columns(self.scan.target.encoded[self.rows])

    def _readings(self, sets: Tensor) -> Tensor:
        """The reading (m, k) of each row, by a probe that was fitted without the row's own of the `sets` (m,)."""
        if (key := sets.numpy().tobytes()) not in self._read:
            self._read[key] = self._read_in_folds(sets)
        return self._read[key]

    def _read_in_folds(self, sets: Tensor) -> Tensor:
        masks = task_of(self.scan).masks
        states = states_at(self.scan)
        names, member = sets.unique(return_inverse=True)
        generator = generator_for(task_of(self.scan).dataset.seed, "folds")
        fold = torch.randperm(len(names), generator=generator)[member] % FOLDS
        blank = torch.zeros_like(masks["train"])
        target = torch.zeros(len(blank), self.target.shape[1]).index_copy(0, self.rows, self.target)
        readings = self.target.mean(dim=0).repeat(len(self.rows), 1)
        for number in fold.unique():
            held, rest = (blank.index_fill(0, self.rows[part], True) for part in (fold == number, fold != number))
            train = rest & ~masks["validation"]
            validation = rest & masks["validation"]
            if train.any() and validation.any():
                (read,) = fit_and_read(RidgeSearch(), states, [target], train, validation, held)
                readings[fold == number] = read[self.rows[fold == number]]
        # A wild reading of one set would hide how well the others are read.
        return readings.clamp(*self.target.aminmax(dim=0))

    def _unexplained(self, readings: Tensor) -> float:
        """The share of the target's variance that the `readings` (m, k) leave."""
        return float((readings - self.target).square().sum() / (self.target - self.target.mean(dim=0)).square().sum())

    @cached_property
    def _unexplained_at_random(self) -> float:
        return self._unexplained(self._readings(torch.arange(len(self.rows))))

    def carries_over(self, sets: Tensor) -> bool:
        """Whether unseen `sets` (m,) keep half of the R² of unseen rows, and more than so few sets give by chance."""
        by_chance = min(_BY_CHANCE / len(sets.unique()), _ALWAYS_ENOUGH)
        return 1 - self._unexplained(self._readings(sets)) > max((1 - self._unexplained_at_random) / 2, by_chance)

    def loses_little(self, sets: Tensor) -> bool:
        """Whether unseen `sets` (m,) are read about as well as unseen rows. A drift keeps much of its R² there too."""
        usual = self._unexplained_at_random
        return self._unexplained(self._readings(sets)) < min(_ERROR_FACTOR * usual + _ERROR_SHARE, (1 + usual) / 2)

    def loses_all(self, sets: Tensor) -> bool:
        """Whether next to nothing is read of unseen `sets` (m,), although unseen rows are read."""
        read = self.scan.predict()[self.rows]
        squares = sets.bincount((read - read.mean(dim=0)).square().sum(dim=1))
        # A rare class or a sparse code fills a few sets, and no probe could read it without having seen one of them.
        if squares.topk(min(_FEW_SETS, len(squares))).values.sum() > _IN_FEW_SETS * squares.sum():
            return False
        kept = 1 - self._unexplained(self._readings(sets))
        return kept < _NEXT_TO_NOTHING and max(kept, 0) < _NEXT_TO_NOTHING * (1 - self._unexplained_at_random)

    def follows_within(self, sets: Tensor) -> bool:
        """Whether the target changes as the reading does within unseen `sets` (m,), which are numbered with no gap.

        The slope of the one on the other is near 1 for a true code, however noisy the target. A wide probe can get
        that slope from a drift too, by joining a set's two ends. But it then misses much more than the noise.
        """
        read, true = (values - set_means(values, sets)[sets] for values in (self._readings(sets), self.target))
        noise = self._unexplained_at_random * (self.target - self.target.mean(dim=0)).square().sum()
        if (true - read).square().sum() > max(_ERROR_FACTOR * noise, _UNEXPLAINED_WITHIN * true.square().sum()):
            return False
        jackknife = Jackknife.over(sets.tolist())
        product, square = jackknife.average(torch.stack([(read * true).sum(dim=1), read.square().sum(dim=1)], dim=1)).T
        return jackknife.estimate(product / square).bounds(Contrast.tail)[0] > _LEAST_SLOPE

    def shares_errors(self, near: Neighbours) -> bool:
        """Whether the probe errs alike in a row and in its nearest neighbour, which independent noise would not do."""
        errors = self.target - few_columns(self.scan.predict()[self.rows])
        errors = errors - errors.mean(dim=0)
        differences = errors - errors[near.numbers[:, 0]]
        return bool(differences.square().sum() < 2 * (1 - _SHARED_ERROR) * errors.square().sum())

    def follows_between(self, near: Neighbours, sets: Tensor) -> bool:
        """Whether the target and the reading may change together between neighbours, within unseen `sets` (m,).

        Noise in the one lowers the slope of the other on it, so both slopes must be shown to be low.
        """
        is_within = (sets[near.numbers] == sets[:, None])[:, :, None]
        read, true = ((one[near.numbers] - one[:, None]) * is_within for one in (self._readings(sets), self.target))
        jackknife = Jackknife.over(sets.tolist())
        terms = torch.stack([(read * true).sum(dim=(1, 2)), *(one.square().sum(dim=(1, 2)) for one in (read, true))])
        product, *squares = jackknife.average(terms.T).T
        slopes = [jackknife.estimate(product / square) for square in squares]
        return any(one.value >= _LEAST_SLOPE or not one.bounds(Contrast.tail)[1] < _SHORT_OF_ONE for one in slopes)
