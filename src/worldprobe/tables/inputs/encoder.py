"""A target as the numbers that a probe is fitted to, and the way back."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldprobe.tables.inputs.dates import date_text
from worldprobe.tables.inputs.longitudes import wrapped
from worldprobe.tables.inputs.targets import TargetColumns


@dataclass(frozen=True)
class TargetEncoder:
    """A class is one-hot. Other targets lose their `mean` and `scale`, so that float32 holds even a timestamp."""

    name: str
    kind: str
    columns: list[str]
    classes: list[str]
    mean: list[float]
    scale: float
    crosses_180: bool = False

    @classmethod
    def of(cls, target: TargetColumns, train: np.ndarray) -> "TargetEncoder":
        values = target.values[train]
        mean, scale = (
            (values.mean(axis=0).tolist(), values.var(axis=0).mean() ** 0.5) if not target.classes else ([], 1)
        )
        columns = list(target.columns)
        classes = list(target.classes)
        return cls(target.name, target.kind, columns, classes, mean, float(scale), target.crosses_180)

    def encode(self, values: Tensor) -> Tensor:
        """(n, len(columns)) to float32 (n, k). A missing value becomes 0."""
        if self.classes:
            return (values == torch.arange(len(self.classes))).float()
        return ((values - values.new_tensor(self.mean)) / self.scale).nan_to_num().float()

    def decode(self, output: Tensor) -> Tensor:
        """(n, k) to float64 (n, len(columns))."""
        if self.classes:
            return output.argmax(dim=1, keepdim=True).double()
        return output.double() * self.scale + torch.tensor(self.mean, dtype=torch.float64)

    def cells(self, values: Tensor, prefix: str = "") -> dict[str, list[Any]]:
        """Each column as a user writes it, with None where it is missing."""
        if self.crosses_180:
            values = values.clone()
            values[:, -1] = torch.from_numpy(wrapped(values[:, -1].numpy()))
        write: Any = {"class": lambda code: self.classes[int(code)], "date": date_text}.get(self.kind, float)
        columns = zip(self.columns, values.T.tolist(), strict=True)
        return {prefix + name: [write(value) if value == value else None for value in cells] for name, cells in columns}
