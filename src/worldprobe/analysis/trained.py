"""Classifying probes that are trained with Adam: a softmax, and an MLP with one hidden layer."""

import logging
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldprobe.analysis.inputs import as_labels, as_matrix, as_queries, like
from worldprobe.analysis.training import DenseLayers, Examples, Schedule, train
from worldprobe.errors import InputError, checked_count
from worldprobe.machine.fitting import fitted_on_device, in_float32

_MOST_HIDDEN = 65_536


class _Classifier:
    classes: tuple[Any, ...]

    def _logits(self, X: Any) -> Tensor:
        raise NotImplementedError

    def probabilities(self, X: Any) -> Any:
        """Returns the `classes`' probabilities (m, k) for `X` (m, d): a tensor for a tensor, else a NumPy array."""
        return like(self._logits(X).softmax(-1), X)

    def predict(self, X: Any) -> Any:
        """Returns the labels (m,) for `X` (m, d): a tensor if `X` is one and they are numbers, else a NumPy array."""
        best = self._logits(X).argmax(-1)
        classes = np.array(self.classes)
        if isinstance(X, Tensor) and classes.dtype.kind in "bif":
            return torch.as_tensor(classes, device=best.device)[best]
        return classes[best.cpu().numpy()]


@dataclass(frozen=True, eq=False)
class SoftmaxProbe(_Classifier):
    """Its logits are `X @ weights + bias`, with `weights` (d, k) for k `classes`. `epochs` is the epoch that was kept.

    Examples:
        >>> wp.fit_softmax(X, side, learning_rate=0.1).probabilities(X).shape
        torch.Size([400, 2])
    """

    weights: Tensor  # (d, k)
    bias: Tensor  # (k,)
    classes: tuple[Any, ...]  # the k distinct labels, sorted
    epochs: int  # that these weights were trained for

    def _logits(self, X: Any) -> Tensor:
        rows = as_queries(X, self.weights)
        return rows @ self.weights.to(rows) + self.bias.to(rows)


@dataclass(frozen=True, eq=False)
class MLPProbe(_Classifier):
    """Its logits are `relu(X @ hidden_weights + hidden_bias) @ output_weights + output_bias`.

    For d units and k `classes`, the weights are (d, hidden) and (hidden, k). `epochs` is the epoch that was kept.

    Examples:
        >>> wp.fit_mlp(X, side, hidden=32).hidden_weights.shape
        torch.Size([16, 32])
    """

    hidden_weights: Tensor  # (d, h)
    hidden_bias: Tensor  # (h,)
    output_weights: Tensor  # (h, k)
    output_bias: Tensor  # (k,)
    classes: tuple[Any, ...]  # the k distinct labels, sorted
    epochs: int  # that these weights were trained for

    def _logits(self, X: Any) -> Tensor:
        rows = as_queries(X, self.hidden_weights)
        hidden = (rows @ self.hidden_weights.to(rows) + self.hidden_bias.to(rows)).relu()
        return hidden @ self.output_weights.to(rows) + self.output_bias.to(rows)


@fitted_on_device
def fit_softmax(
    X: Any,
    labels: Any,
    *,
    validation: tuple[Any, Any] | None = None,
    bias: bool = True,
    batch_size: int = 64,
    learning_rate: float = 1e-3,
    max_epochs: int = 100,
    patience: int = 5,
    seed: int = 0,
    warn: bool = True,
) -> SoftmaxProbe:
    """Train a linear classifier of `labels` (n,) on raw `X` (n, d), from zero weights.

    Training stops after `patience` epochs without a lower loss on `validation`, a pair (X, labels), and the best
    epoch is kept. Without `validation`, a tenth of the rows is set aside for it. With `warn`, it says so if the
    epochs ran out while it was still learning.

    Examples:
        >>> wp.fit_softmax(X, side, learning_rate=0.1).classes
        ('left', 'right')
    """
    schedule = Schedule(batch_size, learning_rate, max_epochs, patience)
    generator = _generator(seed)
    classes, training, held_out = _examples(X, labels, validation, generator)
    network = DenseLayers([training.X.shape[1], len(classes)], training.X.device, bias)
    epochs = train(network, training, held_out, schedule, generator)
    probe = SoftmaxProbe(*network.export(0), classes, epochs)
    # Where classes are separable the loss falls for ever, so only a probe that still errs is unfinished.
    right = float((probe._logits(training.X).argmax(dim=1) == training.codes).float().mean())
    if warn and epochs > max_epochs - min(patience, max_epochs) and right < 1:
        logging.getLogger("worldprobe").warning(
            "The softmax probe has not converged: it was still learning after %d epochs, with %.0f%% of its training "
            "rows right. Raise max_epochs or learning_rate, or use `scan`, which solves logistic regression.",
            *(max_epochs, 100 * right),
        )
    return probe


@fitted_on_device
def fit_mlp(
    X: Any,
    labels: Any,
    *,
    validation: tuple[Any, Any] | None = None,
    hidden: int = 256,
    weight_decay: float = 0.0,
    batch_size: int = 64,
    learning_rate: float = 1e-3,
    max_epochs: int = 100,
    patience: int = 5,
    seed: int = 0,
) -> MLPProbe:
    """Train a classifier of `labels` (n,) on `X` (n, d), with one layer of `hidden` ReLUs.

    It stops as `fit_softmax` does. `weight_decay` is AdamW's.

    Examples:
        >>> wp.fit_mlp(X, side, hidden=32).predict(X).shape
        (400,)
    """
    checked_count("hidden", hidden, most=_MOST_HIDDEN)
    schedule = Schedule(batch_size, learning_rate, max_epochs, patience, weight_decay)
    generator = _generator(seed)
    classes, training, held_out = _examples(X, labels, validation, generator)
    network = DenseLayers([training.X.shape[1], hidden, len(classes)], training.X.device)
    network.randomize(generator)
    epochs = train(network, training, held_out, schedule, generator)
    return MLPProbe(*network.export(0), *network.export(1), classes, epochs)


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(checked_count("seed", seed, least=0))


def _examples(
    X: Any, labels: Any, validation: Any, generator: torch.Generator
) -> tuple[tuple[Any, ...], Examples, Examples]:
    """The classes, the rows to train on, and the rows to stop by."""
    X = in_float32(as_matrix(X))
    labels = as_labels(labels, len(X), "labels")
    classes = _classes(labels)
    codes = _codes(labels, classes, X.device)
    if validation is None:
        held = _tenth(codes.cpu(), generator).to(X.device)
        return classes, Examples(X[~held], codes[~held]), Examples(X[held], codes[held])
    if not isinstance(validation, tuple | list) or len(validation) != 2:
        raise InputError("validation is not a pair. Give validation=(X, labels), or None to set rows aside.")
    rows = in_float32(as_matrix(validation[0], "The validation X"))
    if rows.shape[1] != X.shape[1]:
        raise InputError(f"The validation X has {rows.shape[1]} features but X has {X.shape[1]}. Give the same ones.")
    held_codes = _codes(as_labels(validation[1], len(rows), "the validation's list of labels"), classes, X.device)
    return classes, Examples(X, codes), Examples(rows, held_codes)


def _classes(labels: list[Any]) -> tuple[Any, ...]:
    distinct = set(labels)
    if len(distinct) < 2:
        raise InputError(f"Every label is {labels[0]!r}, so there is nothing to tell apart. Give two classes or more.")
    if any(isinstance(label, float) and not label.is_integer() for label in distinct):
        raise InputError("The labels are fractional numbers, not classes. For a continuous target use fit_ridge.")
    if not any(all(isinstance(label, kind) for label in distinct) for kind in (str, int | float)):
        kinds = " and ".join(sorted({type(label).__name__ for label in distinct}))
        raise InputError(f"The labels are of type {kinds}. Give all integers or all strings.")
    return tuple(sorted(distinct))


def _codes(labels: list[Hashable], classes: tuple[Any, ...], device: torch.device) -> Tensor:
    code = {label: index for index, label in enumerate(classes)}
    if unseen := [label for label in labels if label not in code]:
        raise InputError(f"The validation label {unseen[0]!r} is not among the training labels. Drop its rows.")
    return torch.tensor([code[label] for label in labels], device=device)


def _tenth(codes: Tensor, generator: torch.Generator) -> Tensor:
    """A mask (n,) of a random tenth of the rows, which leaves every class a row to train on."""
    order = torch.randperm(len(codes), generator=generator)
    last_of_class = dict(zip(codes[order].tolist(), order.tolist(), strict=True))
    spare = order[~torch.isin(order, torch.tensor(list(last_of_class.values())))]
    if not len(spare):
        raise InputError(
            "Every class has one row, so none can be set aside. Give more rows, or validation=(X, labels)."
        )
    return torch.zeros(len(codes), dtype=torch.bool).index_fill_(0, spare[: max(1, len(codes) // 10)], True)
