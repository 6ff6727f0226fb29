"""Rows for training, for choosing and for reporting, and the scores on the last of these."""

from dataclasses import dataclass
from functools import cached_property

import pandas as pd
import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Estimate, Jackknife
from worldprobe.dreamer.distributions import stream
from worldprobe.studies.notes import Notes


@dataclass(frozen=True, eq=False)
class Reading:
    """A probe's `output` (m, k) beside the `truth`, on the test rows. `weights` (d, k) are a ridge probe's."""

    output: Tensor
    truth: Tensor
    validation_error: float
    jackknife: Jackknife
    weights: Tensor | None = None

    def r2(self, columns: slice = slice(None)) -> Estimate:
        """The mean of the columns' scores, as in the paper. A column that never changes has none."""
        pairs = zip(self.output[:, columns].split(1, 1), self.truth[:, columns].split(1, 1), strict=True)
        scores = torch.stack([self.jackknife.r2(*pair).replicates for pair in pairs])
        return self.jackknife.estimate(scores.where(scores.isfinite(), torch.nan).nanmean(0))

    def direction(self) -> Tensor:
        """(k, d)."""
        assert self.weights is not None
        return self.weights.T

    def note(self, notes: Notes, item: str) -> None:
        """R², MAE and RMSE, and for a position those of x and y as well."""
        parts = {item: slice(None)} | ({"x": slice(1), "y": slice(1, 2)} if item == "position" else {})
        for name, columns in parts.items():
            error = (self.output - self.truth)[:, columns]
            squares = self.jackknife.mean(error.square().mean(1))
            notes.add("r2", self.r2(columns), name)
            notes.add("mae", self.jackknife.mean(error.abs().mean(1)), name)
            notes.add("rmse", self.jackknife.estimate(squares.replicates.sqrt()), name)


class Split:
    """By "episodes" or by "rows". Intervals resample whole episodes either way."""

    def __init__(self, rows: pd.DataFrame, by: str, seed: int) -> None:
        self.by, self.episodes = by, torch.tensor(rows["episode"].to_numpy())
        units = self.episodes.unique(return_inverse=True)[1] if by == "episodes" else torch.arange(len(rows))
        count = int(units.max()) + 1
        test, validation = (round(count * share) for share in ((0.25, 0.15) if by == "episodes" else (0.2, 0.16)))
        place = torch.randperm(count, generator=stream(seed, f"split by {by}"))[units]
        self.test, self.train = place < test, place >= test + validation
        self.validation = ~self.test & ~self.train

    @cached_property
    def jackknife(self) -> Jackknife:
        """Over the test rows."""
        return Jackknife.over(self.episodes[self.test].tolist())

    def reading(self, output: Tensor, target: Tensor, weights: Tensor | None = None) -> Reading:
        """From a probe's `output` on all rows but the training ones, for `target` (n, k)."""
        test = self.test[~self.train]
        error = float((output[~test] - target[self.validation]).square().mean())
        return Reading(output[test], target[self.test], error, self.jackknife, weights)
