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
    """Classes are coded one-hot. Other values are standardised, so that float32 holds even a timestamp."""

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
        mean = [] if target.classes else values.mean(axis=0).tolist()
        scale = 1 if target.classes else values.var(axis=0).mean() ** 0.5
        columns = list(target.columns)
        classes = list(target.classes)
        return cls(target.name, target.kind, columns, classes, mean, float(scale), target.crosses_180)

    def encode(self, values: Tensor) -> Tensor:
        """Turns values (n, len(columns)) into the float32 (n, k) that a probe is fitted to. A missing one gives 0."""
        if self.classes:
            return (values == torch.arange(len(self.classes))).float()
        return ((values - values.new_tensor(self.mean)) / self.scale).nan_to_num().float()

    def decode(self, output: Tensor) -> Tensor:
        """Turns a probe's output (n, k) into float64 values (n, len(columns))."""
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
