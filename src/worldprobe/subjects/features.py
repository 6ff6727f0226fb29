"""Controls that have no layers: the inputs so far, the outputs, and a user's baselines."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from worldprobe.analysis.seeds import generator_for
from worldprobe.core.dataset import Dataset
from worldprobe.core.steps import Steps, last_steps
from worldprobe.core.subject import Subject
from worldprobe.store.activations import SiteName

WIDEST_OUTPUTS = 1_024
STEPS_TOLD_APART = 16  # In texts, whose length has no bound.
WIDEST_STEP = 512
_WIDEST_HISTORY = 1_536
_MOST_STEP_CODES = 256
_MOST_STEPS_A_BATCH = 8_192


class Features(Subject):
    """`compute` gives (len(dataset), d). Its one site is its name, or 0 beside a `model` of numbered layers."""

    reads_any_step = True

    def __init__(self, name: str, key: Any, compute: Callable[[Dataset], Tensor], model: Subject) -> None:
        self.name = name
        self.key = key
        self._compute = compute
        self._model = model
        self.sites = [0 if isinstance(model.sites[0], int) else name.split()[0]]

    @property
    def tolerance(self) -> float:  # type: ignore[override]
        return 10 * self._model.tolerance

    def read(self, dataset: Dataset) -> dict[SiteName, Tensor]:
        return {self.sites[0]: self._compute(dataset)}

    def batches(self, dataset: Dataset) -> Sequence[Tensor]:
        """The model's, or smaller ones where its rows are steps. A history is far wider than a small model's states."""
        batches = self._model.batches(dataset)
        if not isinstance(dataset.inputs, Steps) or max(map(len, batches)) <= _MOST_STEPS_A_BATCH:
            return batches
        return dataset.inputs.batches(max(1, _MOST_STEPS_A_BATCH // int(dataset.inputs.example.bincount().max())))

    def _widths(self, dataset: Dataset) -> list[int]:
        """Beside a model of numbered layers it is about as wide as it may be. To measure that would load the model."""
        return [_WIDEST_HISTORY] if self.sites == [0] else super()._widths(dataset)


def places_in(dataset: Dataset) -> tuple[Dataset, Tensor, Tensor | None]:
    """Returns the examples that the rows belong to, each row's place (m,) among them, and its step (m,) or None.

    A whole example stands at its last real step.
    """
    if isinstance(dataset.inputs, Steps):
        numbers, place = dataset.inputs.example.unique(return_inverse=True)
        return dataset.inputs.examples.take(numbers), place, dataset.inputs.step
    return dataset, torch.arange(len(dataset)), None if dataset.mask is None else last_steps(dataset.mask)


@cache
def _sketch(columns: int, width: int) -> tuple[Tensor, Tensor]:
    generator = generator_for(0, "sketch")
    buckets = torch.randperm(columns, generator=generator) % width
    signs = torch.randint(2, (columns,), generator=generator) * 2.0 - 1
    return buckets, signs


def narrowed(rows: Tensor, width: int) -> Tensor:
    """Rows (m, k) that are wider are projected at random, by a count sketch, which nearly keeps their distances."""
    if rows.shape[1] <= width:
        return rows
    buckets, signs = (part.to(rows.device) for part in _sketch(rows.shape[1], width))
    return rows.new_zeros(len(rows), width).index_add_(1, buckets, rows * signs)


def with_softmax(outputs: Tensor) -> Tensor:
    """Returns `outputs` (m, ...) beside their softmax over the last axis, as rows (m, d) of bounded width."""
    logits = outputs.float().reshape(len(outputs), -1, outputs.shape[-1] if outputs.ndim > 1 else 1)
    finite = logits.isfinite()
    # A forbidden choice may have the logit -inf, and then gets the least finite one.
    amounts = logits if finite.all() else logits.where(finite, logits.where(finite, math.inf).amin(-1, keepdim=True))
    parts = [narrowed(part.flatten(1), WIDEST_OUTPUTS) for part in (amounts, logits.softmax(dim=-1))]
    return torch.cat(parts, dim=1).nan_to_num(0, 0, 0)


def history(
    features: Tensor, mask: Tensor, place: Tensor, step: Tensor, steps: int, looks_ahead: bool = False
) -> Tensor:
    """Returns the inputs so far (m, d), for the examples `place` (m,) at their `step` (m,).

    `features` is (examples, steps, k), and `mask` (examples, steps) is False at padding. A row holds the latest steps
    side by side, the sum and the mean of all so far, and which of so many `steps` it is. For a network that
    `looks_ahead` it also holds the next steps, and the sum of all.
    """
    features = features.where(mask[..., None], 0)
    reach = min(steps, max(2, _WIDEST_HISTORY // features.shape[2] // (2 if looks_ahead else 1)))
    padded = torch.nn.functional.pad(features, (0, 0, reach, reach))
    window = reach + step[:, None] + torch.arange(1 - reach, reach if looks_ahead else 1)
    sums = features.cumsum(dim=1)[place, step]
    counts = mask.cumsum(dim=1)[place, step]
    codes = min(steps, _MOST_STEP_CODES)
    which_step = torch.nn.functional.one_hot(step.clamp(max=steps - 1) * codes // steps, codes).float()
    parts = [padded[place[:, None], window].flatten(1), sums, sums / counts[:, None], which_step]
    if looks_ahead:
        parts.append(features.sum(dim=1)[place])
    return torch.cat(parts, dim=1)


def baseline_rows(values: Tensor, has_steps: bool, dataset: Dataset) -> Tensor:
    """`values` is (n, ...), or with `has_steps` (n, steps, ...)."""
    examples, place, step = places_in(dataset)
    numbers = examples.numbers[place]
    return (values[numbers, step] if has_steps else values[numbers]).reshape(len(dataset), -1).float()
