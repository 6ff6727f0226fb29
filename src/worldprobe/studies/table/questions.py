"""One target with its rows, and the scores of a probe for it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor

from worldprobe.analysis.globe import kilometres
from worldprobe.analysis.jackknife import Estimate, Jackknife
from worldprobe.analysis.ridge import RidgeProbe
from worldprobe.studies.table.coding import Coding
from worldprobe.worlds import SPLITS
from worldprobe.worlds.table.dataset import Dataset
from worldprobe.worlds.table.targets import Target

_MOST_REPLICATES = 100


@dataclass(frozen=True, eq=False)
class Reading:
    """One probe at one site. `ridge` is None for an MLP."""

    site: int | str
    scores: dict[tuple[str, str], Estimate]
    validation_error: float
    ridge: RidgeProbe | None = None

    @property
    def probe(self) -> RidgeProbe:
        assert self.ridge is not None
        return self.ridge


class Question:
    """The masks `train`, `validation` and `test` are (n,), and leave out the rows that lack this target.

    `readings` are by condition and kind of probe, and then by site.
    """

    def __init__(self, dataset: Dataset, target: Target, seed: int, is_block: bool) -> None:
        self.name, self.is_block, self._seed = target.name, is_block, seed
        self.train, self.validation, self.test = (torch.from_numpy(dataset.side(side, target)) for side in SPLITS)
        self.coding = Coding.of(target, self.train.numpy())
        self.values = torch.from_numpy(target.values)
        self.goal = self.coding.encode(self.values)
        self._units = dataset.rows["unit"].to_numpy()
        self.readings: dict[tuple[str, str], dict[int | str, Reading]] = {}

    def add(self, condition: str, kind: str, reading: Reading) -> None:
        self.readings.setdefault((condition, kind), {})[reading.site] = reading

    def has(self, condition: str) -> bool:
        return (condition, "ridge") in self.readings

    def best(self, condition: str = "model", kind: str = "ridge") -> Reading:
        return min(self.readings[condition, kind].values(), key=lambda reading: reading.validation_error)

    def score(self, condition: str = "model", kind: str = "ridge") -> Estimate:
        return self.best(condition, kind).scores[self.name, self.headline]

    @cached_property
    def shuffled_goal(self) -> Tensor:
        """The labels that a probe is fitted on, dealt to other rows of their side."""
        goal, generator = self.goal.clone(), torch.Generator().manual_seed(self._seed)
        for side in (self.train, self.validation):
            goal[side] = goal[side][torch.randperm(int(side.sum()), generator=generator)]
        return goal

    @cached_property
    def jackknife(self) -> Jackknife:
        """Over the test rows' units, which are dealt into lots where there are many."""
        units, member = np.unique(self._units[self.test.numpy()], return_inverse=True)
        lots = np.random.default_rng(self._seed).permutation(len(units)) % _MOST_REPLICATES
        return Jackknife.over(lots[member].tolist())

    @property
    def headline(self) -> str:
        """A block has little variance of its own, so there R² is taken about the training mean, as `skill`."""
        return "accuracy" if self.coding.classes else "skill" if self.is_block else "r2"

    def validation_error(self, output: Tensor, goal: Tensor) -> float:
        return float((output[self.validation] - goal[self.validation]).square().mean())

    def errors(self, predicted: Tensor) -> Tensor:
        """(n,) for `predicted` (n, columns): kilometres, the distance, or 1 for a wrong class."""
        if self.coding.kind == "place":
            return kilometres(predicted, self.values)
        distance = (predicted - self.values).abs()[:, 0]
        return distance.clamp(max=1) if self.coding.classes else distance

    def scores(self, output: Tensor) -> dict[tuple[str, str], Estimate]:
        """By item and metric, for a probe's `output` (n, k)."""
        jackknife, predicted = self.jackknife, self.coding.decode(output)
        errors = self.errors(predicted)[self.test]
        if self.coding.classes:
            return {(self.name, "accuracy"): jackknife.rate(errors == 0)}
        scores, output, goal = {}, output[self.test].double(), self.goal[self.test].double()
        for column, one, truth in zip(self.coding.columns, output.T, goal.T, strict=True):
            unexplained = jackknife.mean((one - truth).square()).replicates / jackknife.mean(truth.square()).replicates
            scores[column, "r2"] = jackknife.r2(one[:, None], truth[:, None])
            scores[column, "mae"] = jackknife.mean((one - truth).abs()) * self.coding.scale
            scores[column, "spearman"] = jackknife.correlation(ranks(one), ranks(truth))
            if self.is_block:
                scores[column, "skill"] = jackknife.estimate(1 - unexplained)
        if self.coding.kind == "place":
            for metric in dict.fromkeys(metric for _, metric in scores):
                both = [scores[column, metric].replicates for column in self.coding.columns]
                scores[self.name, metric] = jackknife.estimate(torch.stack(both).mean(dim=0))
            scores[self.name, "km"] = jackknife.mean(errors)
            scores[self.name, "median_km"] = jackknife.estimate(errors.quantile(0.5)[None])
        return scores

    def constant(self) -> Tensor:
        """(n, k): the training mean, which for classes names the commonest."""
        return self.goal[self.train].mean(dim=0).expand_as(self.goal)


def ranks(values: Tensor) -> Tensor:
    return torch.from_numpy(rankdata(values.numpy())) / len(values)
