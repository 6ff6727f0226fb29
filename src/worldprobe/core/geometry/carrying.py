"""A probe that is fitted in some rows and read in others: other conditions, or other steps."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Estimate, Jackknife
from worldprobe.analysis.searches import RidgeSearch
from worldprobe.analysis.streaming import Moments, Stream, in_order, only
from worldprobe.core.scan import Task

KEPT_SHARE = 0.5
"""A probe carries over if it keeps this share of its lead over chance."""
LEAST_SIZE = 0.3
"""A number that is read at this share of its size keeps half of its R². Classes must keep as much of their distance."""

# Weights in directions that hardly vary cost nothing where they are fitted, and decide the score anywhere else.
_SEARCH = RidgeSearch(slack=0.005)
_FEWEST_ROWS = {"train": 8, "validation": 3, "test": 3}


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

    def fitted(self, rows: Tensor) -> Any:
        """Its `probe`, and the `tuned` one that has not seen the validation rows."""
        train, validation = (self._masks[split] & rows for split in ("train", "validation"))
        classes = len(self.task.target.classes)
        search = _SEARCH._for_classes(classes) if classes else _SEARCH
        return search.fit(only(self.states, train | validation), train, validation, {0: self.task.target.encoded})[0]

    def read(self, probe: Any, rows: Tensor, split: str = "test", shift: Tensor | None = None) -> Tensor:
        """(n, k), with zeros outside the `rows` of that `split`. A `shift` (d,) is first taken from the states."""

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
        """On the test ones of the `rows`. All scores have the same replicates, so that their differences pair."""
        tested = self._masks["test"] & rows
        return self.task.target.scores(output, tested, self._jackknife(tested))[None, self.metric]

    def _jackknife(self, tested: Tensor) -> Jackknife:
        return Jackknife(self.task.jackknife.kept[:, tested[self.task.masks["test"]]])

    def size(self, probe: Any, source: Tensor, rows: Tensor) -> Estimate:
        """How far apart the classes lie along the `probe` in the `rows`, as a share of how far in its `source`.

        An accuracy ignores that. So with little noise, a probe's stray weights could sort another axis by luck.
        """
        home, away = (self._masks["test"] & one for one in (source, rows))
        (logits,) = in_order(only(self.states, home | away), len(rows), [lambda block: block @ probe.weights.to(block)])
        logits, encoded = logits.double(), self.task.target.encoded.double()
        centred = encoded[home] - encoded[home].mean(dim=0)
        expected = encoded[away] @ (torch.linalg.pinv(centred, rtol=1e-6) @ logits[home])
        expected, found = (one - one.mean(dim=0) for one in (expected, logits[away]))
        jackknife = self._jackknife(away)
        products, squares = jackknife.average(torch.stack([expected * found, expected.square()]).sum(dim=2).T).T
        return jackknife.estimate(products / squares)

    def chance(self, rows: Tensor) -> float:
        """The score of a constant on the test ones of the `rows`."""
        target = self.task.target
        return 1 / len(target.codes[self._masks["test"] & rows].unique()) if target.classes else 0

    def shift(self, source: Tensor, rows: Tensor) -> Tensor:
        """(d,): how far the states in the `rows` lie from those in the `source` that have the same truth."""
        encoded, fitted = self.task.target.encoded.double(), self._masks["train"]
        home, away = (Moments.of(only(self.states, fitted & one), encoded) for one in (source, rows))
        spread = torch.atleast_2d(encoded[fitted & source].T.cov(correction=0))
        slopes = home.covariance.double() @ torch.linalg.pinv(spread, rtol=1e-6, hermitian=True)
        return (away.mean - home.mean).double() - slopes @ (away.target_mean - home.target_mean).double()
