"""What is true of each row, and how well a probe's output matches it."""

import copy
import math
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from worldprobe.analysis.circles import MOST_HARMONIC, decode_angles, encode_angles
from worldprobe.analysis.jackknife import Estimate, Jackknife
from worldprobe.analysis.ties import best_class
from worldprobe.errors import InputError, as_list, checked_amount, checked_count, checked_name, require_known
from worldprobe.machine.default_device import cpu_by_default

Scores = dict[tuple[str | None, str], Estimate]
"""By column, where None is the whole target, and by metric."""

MOST_CLASSES = 1_000
_MOST_ENCODED_NUMBERS = 2**29


@cpu_by_default
class Target:
    """`values` has a number, a vector, a class or a grid of classes for each row. NaN or None marks a missing one.

    With `per_step` it has one for each step of each example: (n, steps, ...), or lists of unequal length.
    `kind` is "number", "class" or "angle". By default text is a class, and a number with a `period` an angle.
    `classes` fixes the classes and their order. `columns` names a vector's parts, each of which is then scored too.
    An angle is read as its cosine and sine at each of its `harmonics`. A study searches for those if none are given.

    A probe is fitted to `encoded` (n, k), on the rows that are `known` (n,). To score it another way, override
    `metric` and `scores`, and to choose its site another way, `merit`.

    Examples:
        >>> wp.Target([0, 90, 180], period=360).encoded.shape
        torch.Size([3, 2])
        >>> boards = wp.Target(torch.randint(3, (50, 20, 6, 6)), per_step=True, kind="class")
    """

    scale = 1.0  # What one unit of `encoded` is in the target's own units.
    per_step = False
    grid: tuple[int, ...] = ()  # The shape of a row's classes, such as a board's.
    harmonics: tuple[int, ...] = (1,)
    _has_own_harmonics = False
    _lengths: Tensor | None = None  # Of lists of steps that had to be padded.

    def __init__(
        self,
        values: Any,
        *,
        per_step: bool = False,
        kind: str | None = None,
        period: float | None = None,
        classes: Sequence[Any] | None = None,
        columns: Sequence[str] = (),
        harmonics: Sequence[int] | None = None,
    ) -> None:
        if per_step and isinstance(values, list | tuple | pd.Series):
            values, self._lengths = _padded(values)
        array = _as_array(values)
        is_numeric = array.dtype.kind in "iuf"
        has_classes = classes is not None or isinstance(getattr(values, "dtype", None), pd.CategoricalDtype)
        without_period = "number" if is_numeric and not has_classes else "class"
        self.kind = kind or ("angle" if period else without_period)
        require_known("kind of target", self.kind, ("number", "class", "angle"))
        self.per_step = bool(per_step)
        self._require_shape(array.shape)
        if self.kind != "class" and not is_numeric:
            raise InputError(f'The target holds {array.dtype}. Give numbers, with NaN where missing, or kind="class".')
        self._period = checked_amount("The period of an angle", period) if self.kind == "angle" else 1.0
        if harmonics is not None:
            self.harmonics = _checked_harmonics(harmonics, self.kind)
            self._has_own_harmonics = True
        self.columns = list(columns)
        self.classes = [] if classes is None else list(classes)
        for column in self.columns:
            checked_name("column", column)

        self._is_coded = array.dtype.kind not in "biuf"
        if self._is_coded:
            self.classes = self.classes or _distinct(array)
            self.values = _codes(array, self.classes)
        elif isinstance(values, Tensor):
            self.values = values.detach().cpu()
        else:
            self.values = torch.from_numpy(array.astype(np.int64 if array.dtype.kind == "u" else array.dtype.type))
        if not per_step:
            self._encode()

    def _require_shape(self, shape: tuple[int, ...]) -> None:
        leading = 2 if self.per_step else 1
        if 0 in shape or len(shape) < leading or (self.kind != "class" and len(shape) > leading + 1):
            wanted = "(examples, steps) or (examples, steps, k)" if self.per_step else "(rows,) or (rows, k)"
            others = "" if self.per_step else " If it changes from step to step, give Target(values, per_step=True)."
            raise InputError(f'The target has shape {shape}. Give {wanted}, or for a grid kind="class".{others}')

    def _encode(self) -> None:
        if self.kind == "class":
            self._encode_classes()
            return
        numbers = self.values.reshape(len(self), -1)
        numbers = numbers if numbers.dtype == torch.float32 else numbers.double()
        if self.columns and len(self.columns) != numbers.shape[1]:
            raise InputError(
                f"The target has {numbers.shape[1]} columns and {len(self.columns)} names. Name each once."
            )
        if self.kind == "angle":
            numbers = encode_angles(turns_of(self), self.harmonics).to(numbers.dtype)
        self.known = numbers.isfinite().all(dim=1)
        self.encoded = numbers.where(self.known[:, None], 0)

    def _encode_classes(self) -> None:
        codes = self.values
        self.grid = tuple(self.values.shape[1:])
        if not self._is_coded:
            self.classes = self.classes or _distinct(_as_array(codes))
            codes = _codes(_as_array(codes), self.classes)
        if len(self.classes) > MOST_CLASSES:
            raise InputError(
                f"The target has {len(self.classes):,} classes. Give at most {MOST_CLASSES:,}. If they are amounts, "
                'give numbers with kind="number". If they name the examples, give them as `groups`.'
            )
        codes = codes.reshape(len(codes), -1, 1)
        if codes.numel() * len(self.classes) > _MOST_ENCODED_NUMBERS:
            raise InputError(
                f"The target has {len(self.classes):,} classes in {codes.numel():,} places, which is too many to "
                'hold. If they are amounts, give kind="number". Otherwise give fewer rows.'
            )
        self.known = (codes >= 0).flatten(1).all(dim=1)
        # Only float64 keeps the ties of states that say nothing. A grid is too large for it, and averages them out.
        one_hot = codes.clamp_min(0) == torch.arange(len(self.classes))
        self.encoded = one_hot.flatten(1).to(torch.float32 if self.grid else torch.float64)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def codes(self) -> Tensor:
        """Each row's place in `classes`: (n,), or (n, *grid)."""
        return self.encoded.unflatten(1, (*self.grid, -1)).argmax(dim=-1)

    @property
    def metric(self) -> str:
        """The score that claims rest on."""
        return "balanced_accuracy" if self.kind == "class" else "r2"

    @cached_property
    def _class_shares(self) -> np.ndarray:
        """The share (classes,) of each class among all rows and cells.

        A part that is taken keeps those of the whole.
        """
        return self.encoded[self.known].view(-1, len(self.classes)).double().mean(dim=0).numpy()

    def take(self, rows: Tensor) -> Self:
        """Returns a copy in which every tensor is cut to the `rows` (m,) with these numbers."""
        part = copy.copy(self)
        if self.classes and not self.per_step:
            part._class_shares = self._class_shares
        for name, held in vars(self).items():  # A subclass may hold tensors of its own.
            if isinstance(held, Tensor):
                setattr(part, name, held[rows])
        return part

    def merit(self, output: Tensor, validation: Tensor) -> Any:
        """Rates a probe's `output` (n, k), which is given only on the `validation` (n,) rows.

        The greatest is chosen.
        """
        return -float((output[validation] - self.encoded[validation]).square().mean())

    def _class_scores(self, output: Tensor, one_hot: Tensor, jackknife: Jackknife) -> Scores:
        """`accuracy` takes the likeliest class. `balanced_accuracy` is the mean of the classes' own accuracies, so it
        takes the class that is likeliest for its size, and a rare one counts as much as any."""
        present = one_hot.view(len(one_hot), -1, len(self.classes))
        codes = present.argmax(dim=2)
        shares = torch.from_numpy(self._class_shares)
        right = predicted_codes(self, output).view_as(codes) == codes
        evenly = (output.view_as(present) / shares).where(shares > 0, -torch.inf)
        found = present * (predicted_codes(self, evenly).view_as(codes) == codes)[:, :, None]
        accuracy = jackknife.mean(right.double().mean(dim=1)) if self.grid else jackknife.rate(right[:, 0])
        balanced = jackknife.mean_recall(found.sum(dim=1), present.sum(dim=1))
        return {(None, "accuracy"): accuracy, (None, "balanced_accuracy"): balanced}

    def scores(self, output: Tensor, test: Tensor, jackknife: Jackknife) -> Scores:
        """Scores a probe's `output` (n, k) on the `test` (n,) rows, which are those of the `jackknife`."""
        if self.classes:
            return self._class_scores(output[test], self.encoded[test], jackknife)
        output = output[test]
        truth = self.encoded[test]
        if self.kind == "angle":
            turns = decode_angles(output, self.harmonics) - turns_of(self)[test]
            errors = 360 * (turns - turns.round()).abs()
            return {(None, "r2"): _mean_r2(output, truth, jackknife), (None, "angle"): jackknife.mean(errors.mean(1))}
        parts = {None: slice(None)} | {name: slice(at, at + 1) for at, name in enumerate(self.columns)}
        scores: Scores = {}
        for name, columns in parts.items():
            errors = (output - truth)[:, columns]
            scores[name, "r2"] = _mean_r2(output[:, columns], truth[:, columns], jackknife)
            scores[name, "mae"] = jackknife.mean(errors.abs().mean(dim=1))
            scores[name, "rmse"] = jackknife.estimate(jackknife.mean(errors.square().mean(dim=1)).replicates.sqrt())
        return scores


def period_of(angle: Target) -> float:
    return angle._period


def turns_of(angle: Target) -> Tensor:
    """The values (n, k) of an `angle`, as shares of its period."""
    return angle.values.reshape(len(angle), -1).double() / angle._period


def has_open_harmonics(target: Target) -> bool:
    """Whether the `target` is an angle that was given without harmonics, so that a study searches for them."""
    return target.kind == "angle" and not target._has_own_harmonics


def on_harmonics(angle: Target, harmonics: Sequence[int]) -> Target:
    """A copy of the `angle` that is encoded on other `harmonics`."""
    recoded = copy.copy(angle)
    recoded.harmonics = tuple(harmonics)
    if not angle.per_step:
        recoded._encode()
    return recoded


def with_values(target: Target, values: Tensor) -> Target:
    """A target with the same kind and classes, and a row for each of the `values` (m, ...)."""
    other = copy.copy(target)
    other.values = values
    other.per_step = False
    other._lengths = None
    other._encode()
    return other


def at_steps(target: Target, example: Tensor, step: Tensor) -> Target:
    """The `target` with a row for each `example` (m,), at its own `step` (m,)."""
    return with_values(target, target.values[example, step]) if target.per_step else target.take(example)


def predicted_codes(target: Target, output: Tensor) -> Tensor:
    """The likeliest classes under a probe's `output` (n, k), in the shape of the target's `codes`."""
    return best_class(output.reshape(-1, len(target.classes))).view(len(output), *target.grid)


def plain_values(target: Target, values: Tensor) -> list[Hashable]:
    """Each row of `values` (b, ...) as its class, its number, or a tuple of those. A missing one is None."""

    def plain(value: Any) -> Any:
        if math.isnan(value) or (target._is_coded and value < 0):
            return None
        if target._is_coded:
            return target.classes[int(value)]
        return int(value) if isinstance(value, float) and value.is_integer() else value

    rows = [tuple(map(plain, row)) for row in values.reshape(len(values), -1).tolist()]
    return [row[0] if len(row) == 1 else row for row in rows]


def real_steps(truth: Mapping[str, Target], mask: Tensor | None) -> Tensor | None:
    """The mask (n, steps) of the steps that are no padding, if anything has steps. Unequal lists imply one too."""
    targets = {name: target for name, target in truth.items() if target.per_step}
    shapes = {name: tuple(target.values.shape) for name, target in targets.items()}
    shapes |= {} if mask is None else {"the mask": tuple(mask.shape)}
    if len({shape[1] for shape in shapes.values()}) > 1:
        found = ", ".join(f"{name} has shape {shape}" for name, shape in shapes.items())
        raise InputError(f"Give the same steps in each part of a dataset, as (examples, steps, ...): {found}.")
    for target in targets.values():
        steps = torch.arange(target.values.shape[1])
        own = torch.full((len(target),), len(steps)) if target._lengths is None else target._lengths
        mask = (steps < own[:, None]) if mask is None else mask & (steps < own[:, None])
    if mask is not None and len(empty := (~mask.any(dim=1)).nonzero()):
        raise InputError(f"Example {int(empty[0])} has no real step. The mask is True at real steps, not at padding.")
    return mask


def _checked_harmonics(harmonics: Sequence[int], kind: str) -> tuple[int, ...]:
    if kind != "angle":
        raise InputError("Only an angle has harmonics. Give its `period` too.")
    checked = {checked_count("harmonic", one, most=MOST_HARMONIC) for one in as_list(harmonics)}
    if not checked:
        raise InputError("The list of harmonics is empty. Give at least one, or leave it out.")
    return tuple(sorted(checked))


def _as_array(values: Any) -> np.ndarray:
    """Numbers stay numbers beside None, and NaN stays missing beside text."""
    if isinstance(values, Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).detach().cpu().numpy()
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(
            "The target's rows differ in length. If they are steps, give Target(values, per_step=True)."
        ) from None
    if array.dtype.kind not in "OU":
        return array
    cells = pd.Series(np.asarray(values, dtype=object).ravel(), dtype=object)
    if pd.api.types.infer_dtype(cells.dropna()) in ("integer", "floating", "mixed-integer-float"):
        return cells.to_numpy(dtype=float, na_value=np.nan).reshape(array.shape)
    return cells.to_numpy().reshape(array.shape)


def _padded(examples: Any) -> tuple[Any, Tensor | None]:
    """Lists of steps, each filled up to the longest with its last step. Their lengths (n,) too, if those differ."""
    arrays = [_as_array(steps) for steps in examples]
    if not all(array.ndim and len(array) for array in arrays) or len({array.shape[1:] for array in arrays}) != 1:
        raise InputError("With per_step, give each example a list of one or more steps, all of one shape.")
    lengths = torch.tensor([len(array) for array in arrays])
    steps = np.arange(int(lengths.max()))
    whole = np.stack([array[steps.clip(max=len(array) - 1)] for array in arrays])
    return whole, lengths if lengths.min() < lengths.max() else None


def _distinct(array: np.ndarray) -> list[Any]:
    return sorted(pd.unique(array[pd.notna(array)]).tolist(), key=str)


def _codes(array: np.ndarray, classes: Sequence[Any]) -> Tensor:
    """Each value's place in `classes`, or -1 where it is missing."""
    codes = pd.Index(classes).get_indexer(array.ravel()).reshape(array.shape)
    if len(unlisted := array[pd.notna(array) & (codes < 0)]):
        raise InputError(f"The target holds {unlisted[0]!r}, which is not among its classes. Add it to them.")
    return torch.from_numpy(codes).long()


def _mean_r2(output: Tensor, truth: Tensor, jackknife: Jackknife) -> Estimate:
    """The mean of the columns' scores. A column that never changes has none."""
    truth = truth.double()
    # About one of the rows, a constant column is exactly zero.
    spread = truth - truth[0]
    variance = jackknife.average(spread.square()) - jackknife.average(spread).square()
    scores = 1 - jackknife.average((output - truth).square()) / variance
    return jackknife.estimate(scores.where(scores.isfinite(), torch.nan).nanmean(dim=1))
