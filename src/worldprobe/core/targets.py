"""What is true of each row, and how well a probe's output matches it."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from worldprobe.analysis.geometry import cosine, degrees
from worldprobe.analysis.jackknife import Estimate, Jackknife
from worldprobe.analysis.ties import best_class
from worldprobe.errors import InputError, checked_amount, require_known

Scores = dict[tuple[str | None, str], Estimate]
"""By column, where None is the whole target, and by metric."""


class Target:
    """`values` has a number, a vector or a class for each row. NaN or None marks a row that lacks it.

    `kind` is "number", "class" or "angle". By default text is a class, and a number with a `period` an angle.
    `classes` fixes the classes and their order. `columns` names a vector's parts, each of which is then scored too.

    A probe is fitted to `encoded` (n, k), on the rows that are `known` (n,). To score it another way, override
    `metric` and `scores`, and to choose its site another way, `merit`.
    """

    scale = 1.0  # What one unit of `encoded` is in the target's own units.

    def __init__(
        self,
        values: Any,
        *,
        kind: str | None = None,
        period: float | None = None,
        classes: Sequence[Any] | None = None,
        columns: Sequence[str] = (),
    ) -> None:
        array = _as_array(values)
        is_numeric = array.dtype.kind in "iuf"
        has_classes = classes is not None or isinstance(getattr(values, "dtype", None), pd.CategoricalDtype)
        self.kind = kind or ("angle" if period else "number" if is_numeric and not has_classes else "class")
        require_known("kind of target", self.kind, ("number", "class", "angle"))
        if array.ndim not in ((1, 2) if self.kind == "number" else (1,)) or not array.size:
            raise InputError(f"The target has shape {array.shape}. Give one {self.kind} for each row.")
        if self.kind != "class" and not is_numeric:
            raise InputError(f'The target holds {array.dtype}. Give numbers, with NaN where missing, or kind="class".')
        self.columns, self.classes = list(columns), list[Any]()
        if self.kind == "class":
            self.classes = sorted(set(array[pd.notna(array)].tolist()), key=str) if classes is None else list(classes)
            codes = torch.from_numpy(pd.Index(self.classes).get_indexer(array)).long()
            self.known = codes >= 0
            if len(unlisted := array[pd.notna(array) & ~self.known.numpy()]):
                raise InputError(f"The target holds {unlisted[0]!r}, which is not among its classes. Add it to them.")
            # Only float64 keeps the ties of states that say nothing.
            self.encoded = one_hot(codes.clamp_min(0), len(self.classes)).double()
            return
        numbers = torch.tensor(
            array.reshape(len(array), -1), dtype=None if array.dtype == np.float32 else torch.float64
        )
        if self.columns and len(columns) != numbers.shape[1]:
            raise InputError(f"The target has {numbers.shape[1]} columns and {len(columns)} names. Name each once.")
        if self.kind == "angle":
            radians = 2 * math.pi * numbers / checked_amount("The period of an angle", period)
            numbers = torch.cat([radians.cos(), radians.sin()], dim=1)
        self.known = numbers.isfinite().all(dim=1)
        self.encoded = numbers.where(self.known[:, None], 0)

    def __len__(self) -> int:
        return len(self.encoded)

    @property
    def codes(self) -> Tensor:
        """Each row's place in `classes`: (n,)."""
        return self.encoded.argmax(dim=1)

    @property
    def metric(self) -> str:
        """The score that claims rest on."""
        return "accuracy" if self.classes else "r2"

    def take(self, rows: Tensor) -> Self:
        """With every tensor that it holds cut to these row numbers (m,)."""
        part = copy.copy(self)
        vars(part).update({name: held[rows] for name, held in vars(self).items() if isinstance(held, Tensor)})
        return part

    def merit(self, output: Tensor, validation: Tensor) -> Any:
        """Of a probe's `output` (n, k), which is given only on the `validation` (n,) rows. The greatest is chosen."""
        return -float((output[validation] - self.encoded[validation]).square().mean())

    def scores(self, output: Tensor, test: Tensor, jackknife: Jackknife) -> Scores:
        """Of a probe's `output` (n, k) on the `test` (n,) rows, which are those of the `jackknife`."""
        if self.classes:
            return {(None, "accuracy"): jackknife.rate((best_class(output) == self.codes)[test])}
        output, truth = output[test], self.encoded[test]
        if self.kind == "angle":
            error = jackknife.mean(degrees(cosine(output, truth)))
            return {(None, "r2"): _mean_r2(output, truth, jackknife), (None, "angle"): error}
        parts = {None: slice(None)} | {name: slice(at, at + 1) for at, name in enumerate(self.columns)}
        scores: Scores = {}
        for name, columns in parts.items():
            errors = (output - truth)[:, columns]
            scores[name, "r2"] = _mean_r2(output[:, columns], truth[:, columns], jackknife)
            scores[name, "mae"] = jackknife.mean(errors.abs().mean(dim=1))
            scores[name, "rmse"] = jackknife.estimate(jackknife.mean(errors.square().mean(dim=1)).replicates.sqrt())
        return scores


def _as_array(values: Any) -> np.ndarray:
    """Numbers stay numbers beside None, and NaN stays missing beside text."""
    if isinstance(values, Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).detach().cpu().numpy()
    array = np.asarray(values)
    if array.dtype.kind not in "OU" or array.ndim != 1:
        return array
    column = pd.Series(list(values), dtype=object)
    if pd.api.types.infer_dtype(column.dropna()) in ("integer", "floating", "mixed-integer-float"):
        return column.to_numpy(dtype=float, na_value=np.nan)
    return column.to_numpy()


def _mean_r2(output: Tensor, truth: Tensor, jackknife: Jackknife) -> Estimate:
    """The mean of the columns' scores. A column that never changes has none."""
    pairs = zip(output.split(1, dim=1), truth.split(1, dim=1), strict=True)
    scores = torch.stack([jackknife.r2(*pair).replicates for pair in pairs])
    return jackknife.estimate(scores.where(scores.isfinite(), torch.nan).nanmean(dim=0))
