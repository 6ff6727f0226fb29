"""The change of the states after which a probe reads a chosen value."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldprobe.analysis.changes import ByRow, Change
from worldprobe.analysis.circles import encode_angles
from worldprobe.api.probe.terms import offset_of
from worldprobe.core.standard.saving import plain_label
from worldprobe.errors import InputError, require_known
from worldprobe.store.probes import StoredProbe

# A change may miss the wanted outputs by this share of the distance that they have to move.
_MISSED = 1e-3


@dataclass(frozen=True, eq=False)
class SetOutputs:
    """Changes states x to x + (wanted - x @ weights - bias) @ patterns, at which the probe's outputs are `wanted`.

    `wanted` has shape (k,) or (m, k). An output whose wanted value is NaN keeps its reading.
    """

    weights: Tensor  # (d, k)
    bias: Tensor  # (k,)
    patterns: Tensor  # (k, d)
    wanted: Tensor

    def __call__(self, states: Tensor) -> Tensor:
        if states.shape[-1] != len(self.weights):
            raise InputError(
                f"The probe reads {len(self.weights)} units, and this site has {states.shape[-1]}. Give probe.site."
            )
        rows = states.to(torch.promote_types(states.dtype, torch.float32))
        gaps = (self.wanted - self.bias).to(rows) - rows @ self.weights.to(rows)
        return (rows + gaps.where(~self.wanted.isnan().to(rows.device), 0) @ self.patterns.to(rows)).to(states.dtype)


def change_to(probe: StoredProbe, value: Any) -> Change | Sequence[Change]:
    """`value` is one value of the target, or one for each example."""
    values = np.array(value.tolist() if isinstance(value, Tensor) else value, dtype=object)
    shapes = [tuple(probe.shape), *([(), (1,)] if math.prod(probe.shape) == 1 else [])]
    if not values.size or (values.shape not in shapes and values.shape[1:] not in shapes):
        raise InputError(
            f"The value has shape {values.shape}. Give {probe.name} the shape {tuple(probe.shape)}, or one such value "
            "for each example."
        )
    rows = values.reshape(-1, math.prod(probe.shape))
    wanted = _class_outputs(probe, rows) if probe.classes else _number_outputs(probe, rows)
    weights = probe.weights.double()
    patterns = torch.linalg.pinv(weights, rtol=1e-5) if probe.patterns is None else probe.patterns.double()
    kind = partial(SetOutputs, weights, probe.bias.double(), patterns)
    _require_reached(probe, wanted, kind(wanted))
    return kind(wanted[0]) if len(wanted) == 1 else ByRow(kind, wanted)


def _number_outputs(probe: StoredProbe, rows: np.ndarray) -> Tensor:
    """Returns the probe's outputs (n, k) that stand for the values in `rows` (n, columns)."""
    try:
        numbers = torch.from_numpy(rows.astype(float))
    except (TypeError, ValueError) as error:
        raise InputError(f"{probe.name} is a number, and the value is {rows[0, 0]!r}. Give numbers.") from error
    if numbers.isinf().any():
        raise InputError(f"The value of {probe.name} is infinite. Give a number, or NaN to keep what is read.")
    if probe.period:
        return encode_angles(numbers / probe.period, probe.harmonics)
    return (numbers - offset_of(probe)) / probe.scale


def _class_outputs(probe: StoredProbe, rows: np.ndarray) -> Tensor:
    """Returns outputs (n, cells * classes) for labels (n, cells): the mean over each class's training examples."""
    classes = len(probe.classes)
    typical = torch.eye(classes)[None] if probe.class_outputs is None else probe.class_outputs
    wanted = torch.full((*rows.shape, classes), math.nan, dtype=torch.float64)
    for (row, cell), label in np.ndenumerate(rows):
        if label is not None:
            require_known("class", plain_label(label), probe.classes, f" of {probe.name}")
            code = probe.classes.index(plain_label(label))
            wanted[row, cell] = typical[cell, code]
            if typical[cell, code].isnan().any() or typical[cell, code].argmax() != code:
                raise InputError(
                    f"The probe does not read {label!r} in the run's own examples of that class, so they show no way "
                    f"to set {probe.name} to it. Choose another class."
                )
    return wanted.flatten(1)


def _require_reached(probe: StoredProbe, wanted: Tensor, change: SetOutputs) -> None:
    """Where the site has fewer directions than the target has parts, only some values can be reached."""
    start = torch.zeros(len(wanted), len(change.weights), dtype=torch.float64)
    reached = change(start) @ change.weights + change.bias
    if probe.classes:
        read, meant = (outputs.view(-1, len(probe.classes)) for outputs in (reached, wanted))
        is_missed = (read.argmax(dim=1) != meant.argmax(dim=1)) & ~meant[:, 0].isnan()
    else:
        move = (wanted - change.bias).nan_to_num().norm(dim=1)
        is_missed = (reached - wanted).nan_to_num().norm(dim=1) > _MISSED * move
    if is_missed.any():
        raise InputError(
            f"No change of {probe.site} makes the probe read that value, since the parts of {probe.name} do not vary "
            "independently there. Choose a value like those of the run."
        )
