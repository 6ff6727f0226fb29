"""A table's columns as a target, scored in their own units."""

import torch
from scipy.stats import rankdata
from torch import Tensor

from worldprobe.analysis import Jackknife, kilometres
from worldprobe.analysis.jackknife import Estimate
from worldprobe.core.targets import Target
from worldprobe.tables.inputs.encoder import TargetEncoder
from worldprobe.tables.inputs.targets import TargetColumns


class TableTarget(Target):
    """`values` (n, columns) are as the table has them. If it `is_block`, the test rows are one block of them."""

    def __init__(self, columns: TargetColumns, encoder: TargetEncoder, is_block: bool) -> None:
        self.encoder = encoder
        self.is_block = is_block
        self.kind = encoder.kind
        self.classes = encoder.classes
        self.scale = encoder.scale
        self._is_coded = bool(self.classes)
        self.columns = encoder.columns if self.kind == "place" else []
        self.values = torch.from_numpy(columns.values)
        self.known = torch.from_numpy(columns.known)
        self.encoded = encoder.encode(self.values)

    @property
    def metric(self) -> str:
        """A block has little variance of its own, so there R² is taken about the training mean, as `skill`."""
        return "balanced_accuracy" if self.classes else "skill" if self.is_block else "r2"

    def errors(self, predicted: Tensor) -> Tensor:
        """Returns each row's error (n,): kilometres for a place, 1 for a wrong class, and else the difference."""
        if self.kind == "place":
            return kilometres(predicted, self.values)
        distance = (predicted - self.values).abs()[:, 0]
        return distance.clamp(max=1) if self.classes else distance

    def scores(self, output: Tensor, test: Tensor, jackknife: Jackknife) -> dict[tuple[str | None, str], Estimate]:
        if self.classes:
            return super().scores(output, test, jackknife)
        errors = self.errors(self.encoder.decode(output))[test]
        scores: dict[tuple[str | None, str], Estimate] = {}
        outputs = output[test].double().T
        truths = self.encoded[test].double().T
        names: list[str | None] = [*self.columns] or [None]
        for column, one, truth in zip(names, outputs, truths, strict=True):
            unexplained = jackknife.mean((one - truth).square()).replicates / jackknife.mean(truth.square()).replicates
            scores[column, "r2"] = jackknife.r2(one[:, None], truth[:, None])
            scores[column, "mae"] = jackknife.mean((one - truth).abs()) * self.scale
            scores[column, "spearman"] = jackknife.correlation(ranks(one), ranks(truth))
            if self.is_block:
                scores[column, "skill"] = jackknife.estimate(1 - unexplained)
        if self.kind == "place":
            for metric in dict.fromkeys(metric for _, metric in scores):
                both = [scores[column, metric].replicates for column in self.columns]
                scores[None, metric] = jackknife.estimate(torch.stack(both).mean(dim=0))
            scores[None, "km"] = jackknife.mean(errors)
            scores[None, "median_km"] = jackknife.estimate(errors.quantile(0.5)[None])
        return scores


def ranks(values: Tensor) -> Tensor:
    return torch.from_numpy(rankdata(values.numpy())) / len(values)
