"""A probe that is fitted in some rows and read in others: other conditions, or other steps."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Estimate
from worldprobe.analysis.searches import Fitted, RidgeSearch
from worldprobe.analysis.streaming import Moments, Stream, in_order, only
from worldprobe.core.scan import Task, suited_to

KEPT_SHARE = 0.5
"""A probe carries over if it keeps this share of its lead over chance."""
LEAST_SIZE = 0.3
"""A number that is read at this share of its size keeps half of its R². Classes must keep as much of their distance."""

# Weights in directions that hardly vary cost nothing where they are fitted, and decide the score anywhere else.
_SEARCH = RidgeSearch(slack=0.005)
_SAME_DIRECTION = 0.9
_FEWEST_ROWS = {"train": 8, "validation": 3, "test": 3}


class Likeness(NamedTuple):
    """How alike the states move with the truth in two sets of rows.

    `size` is the second's, as a share of the first's.
    """

    cosine: float
    size: float

    @property
    def has_one_direction(self) -> bool:
        return self.cosine > _SAME_DIRECTION


@dataclass(frozen=True, eq=False)
class Carrier:
    """Probes of the `task` on the `states` of one site. Every mask is (n,), and only the rows that are `kept` count."""

    task: Task
    states: Stream
    kept: Tensor

    @property
    def metric(self) -> str:
        return "balanced_accuracy" if self.task.target.classes else "r2"

    @cached_property
    def _masks(self) -> dict[str, Tensor]:
        return {split: mask & self.kept for split, mask in self.task.masks.items()}

    def varies(self, rows: Tensor) -> bool:
        encoded = self.task.target.encoded[rows]
        return bool((encoded != encoded[:1]).any())

    def can_be_probed(self, rows: Tensor) -> bool:
        """Whether each split has a few of the `rows`, and the target varies in them."""
        parts = {split: mask & rows for split, mask in self._masks.items()}
        return all(part.sum() >= _FEWEST_ROWS[split] and self.varies(part) for split, part in parts.items())

    def fitted(self, rows: Tensor) -> Fitted:
        """Fits a probe in the training and validation ones of the `rows`."""
        train, validation = (self._masks[split] & rows for split in ("train", "validation"))
        search = suited_to(_SEARCH, self.task.target)
        return search.fit(only(self.states, train | validation), train, validation, {0: self.task.target.encoded})[0]

    def read(self, probe: Any, rows: Tensor, split: str = "test", shift: Tensor | None = None) -> Tensor:
        """The `probe`'s output (n, k) in the `rows` of that `split`, and 0 elsewhere.

        A `shift` (d,) is first taken from the states.
        """

        def predict(block: Tensor) -> Tensor:
            return probe.predict(block if shift is None else block - shift.to(block))

        return in_order(only(self.states, self._masks[split] & rows), len(rows), [predict])[0]

    def merit(self, probe: Any, rows: Tensor) -> float:
        """The share of the target's variance that the `probe` explains in the validation ones of the `rows`."""
        checked = self._masks["validation"] & rows
        true = self.task.target.encoded[checked].double()
        errors = self.read(probe, rows, "validation")[checked] - true
        return float(1 - errors.square().sum() / (true - true.mean(dim=0)).square().sum())

    def score(self, output: Tensor, rows: Tensor) -> Estimate:
        """Scores an `output` on the test ones of the `rows`. All scores share their replicates, so differences pair."""
        tested = self._masks["test"] & rows
        return self.task.target.scores(output, tested, self.task.jackknife_within(tested))[None, self.metric]

    def column_scores(self, output: Tensor, rows: Tensor) -> list[Estimate]:
        """Scores each column of a vector of numbers, as `score` does the whole."""
        tested = self._masks["test"] & rows
        columns = zip(output[tested].T, self.task.target.encoded[tested].T, strict=True)
        return [self.task.jackknife_within(tested).r2(read[:, None], true[:, None]) for read, true in columns]

    def size(self, probe: Any, source: Tensor, rows: Tensor) -> Estimate:
        """How far apart the classes lie along the `probe` in the `rows`, as a share of how far in its `source`.

        An accuracy ignores that. So with little noise, a probe's stray weights could sort another axis by luck.
        """
        home, away = (self._masks["test"] & one for one in (source, rows))
        (logits,) = in_order(only(self.states, home | away), len(rows), [lambda block: block @ probe.weights.to(block)])
        logits = logits.double()
        encoded = self.task.target.encoded.double()
        centred = encoded[home] - encoded[home].mean(dim=0)
        expected = encoded[away] @ (torch.linalg.pinv(centred, rtol=1e-6) @ logits[home])
        expected, found = (one - one.mean(dim=0) for one in (expected, logits[away]))
        jackknife = self.task.jackknife_within(away)
        products, squares = jackknife.average(torch.stack([expected * found, expected.square()]).sum(dim=2).T).T
        return jackknife.estimate(products / squares)

    def chance(self, rows: Tensor) -> float:
        """The score of a constant on the test ones of the `rows`."""
        target = self.task.target
        return 1 / len(target.codes[self._masks["test"] & rows].unique()) if target.classes else 0

    def _regression(self, rows: Tensor) -> tuple[Moments, Tensor]:
        """The moments of the training ones of the `rows`, and the slopes (d, k) of their states on the truth."""
        encoded = self.task.target.encoded.double()
        fitted = self._masks["train"] & rows
        moments = Moments.of(only(self.states, fitted), encoded)
        spread = torch.atleast_2d(encoded[fitted].T.cov(correction=0))
        return moments, moments.covariance.double() @ torch.linalg.pinv(spread, rtol=1e-6, hermitian=True)

    def likeness(self, source: Tensor, rows: Tensor) -> Likeness:
        home, away = (self._regression(one)[1] for one in (source, rows))
        return Likeness(float((home * away).sum() / home.norm() / away.norm()), float(away.norm() / home.norm()))

    def _bias(self, probe: Any, rows: Tensor) -> Tensor:
        """The `probe`'s mean error (k,) in the training ones of the `rows`."""
        errors = self.read(probe, rows, "train") - self.task.target.encoded
        return errors[self._masks["train"] & rows].mean(dim=0)

    def read_without_shift(self, probe: Any, source: Tensor, rows: Tensor) -> Tensor:
        """Reads the test `rows` less their mean shift from the `source`, which the training ones of them give."""
        if not self.task.target.classes:
            return (self.read(probe, rows) - self._bias(probe, rows)) * rows[:, None]
        home, slopes = self._regression(source)
        away, _ = self._regression(rows)
        shift = (away.mean - home.mean).double() - slopes @ (away.target_mean - home.target_mean).double()
        return self.read(probe, rows, shift=shift)

    def falls_short(self, probe: Any, source: Tensor, rows: Tensor) -> bool:
        """Whether the `probe`'s mean error in the `rows` may be its own shrinkage, and no shift of the code.

        A probe reads only a share of any change. That shows where the truth itself lies far from that in its `source`.
        """
        if self.task.target.classes:
            return False
        home, away = (self.task.target.encoded[self._masks["train"] & one].double() for one in (source, rows))
        scale = home.std(dim=0).where(home.std(dim=0) > 0, torch.inf)
        change = (away.mean(dim=0) - home.mean(dim=0)) / scale
        bias = self._bias(probe, rows) / scale
        return bool(bias.norm() < (1 - KEPT_SHARE * self.merit(probe, source)) * change.norm())

    def misread(self, probe: Any, source: Tensor, rows: Tensor, condition: Tensor) -> Tensor:
        """Returns the values of `condition` (n,) in whose training `rows` the `probe` clearly keeps too little."""
        encoded = self.task.target.encoded
        fitted = self._masks["train"] & rows
        errors = (self.read(probe, rows, "train") - encoded)[fitted].square().sum(dim=1)
        bar = (1 - KEPT_SHARE * self.merit(probe, source)) * encoded[self._masks["train"]].var(dim=0).sum()

        def fails(own: Tensor) -> bool:
            return len(own) >= _FEWEST_ROWS["train"] and bool(own.mean() - 2 * own.std() / len(own) ** 0.5 > bar)

        present = condition[fitted].unique()
        return present[[fails(errors[condition[fitted] == one]) for one in present]]
