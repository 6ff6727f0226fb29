"""Between a stored probe's outputs and its target's own terms."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldprobe.analysis.circles import decode_angles
from worldprobe.analysis.inputs import as_queries
from worldprobe.analysis.ties import best_class
from worldprobe.core.standard.saving import plain_label
from worldprobe.core.targets import Target
from worldprobe.errors import InputError, require_known
from worldprobe.store.probes import StoredProbe


def outputs_of(probe: StoredProbe, states: Tensor) -> Tensor:
    """Returns the outputs (m, k) for the `states` (m, d), in float64. A logistic probe gives probabilities."""
    rows = as_queries(states, probe.weights, f"The site {probe.site}").cpu()
    linear = rows.double() @ probe.weights.double() + probe.bias
    return linear.unflatten(1, (-1, len(probe.classes))).softmax(dim=2).flatten(1) if probe.is_logistic else linear


def offset_of(probe: StoredProbe) -> Tensor:
    return torch.tensor(probe.mean or 0.0, dtype=torch.float64)


def class_shares(probe: StoredProbe) -> Tensor:
    """Returns each class's share of the run's rows, (classes,). In a file of format 1 they count as equal."""
    return torch.ones(len(probe.classes), dtype=torch.float64) if probe.class_shares is None else probe.class_shares


def decoded(probe: StoredProbe, outputs: Tensor, balanced: bool = False) -> Tensor:
    """Turns outputs (m, k) into float64 values (m, *shape): numbers, angles, or the indices of classes."""
    if probe.classes:
        chances = outputs.reshape(-1, len(probe.classes))
        shares = class_shares(probe)
        values = best_class((chances / shares).where(shares > 0, -math.inf) if balanced else chances).double()
    elif probe.period:
        first = torch.tensor(probe.middle, dtype=torch.float64) - probe.period / 2
        values = first + (probe.period * decode_angles(outputs, probe.harmonics) - first) % probe.period
    else:
        values = outputs * probe.scale + offset_of(probe)
    return values.reshape(len(outputs), *probe.shape)


def labels_of(probe: StoredProbe, codes: Tensor) -> Tensor | np.ndarray:
    """Returns the classes with these indices, and NaN or None for an index of NaN. Strings come as an array."""
    places = codes.nan_to_num(-1).long().numpy()
    if any(isinstance(label, str) for label in probe.classes):
        return np.array([*probe.classes, None], dtype=object)[places]
    return torch.tensor(np.array([*probe.classes, math.nan] if (places < 0).any() else probe.classes)[places])


def given_target(probe: StoredProbe, values: Any) -> Target:
    """Returns a user's true values as a target of the probe's kind. Its padding is not yet masked."""
    if isinstance(values, Target):
        target = values
    else:
        target = Target(values, per_step=probe.per_step, kind="class" if probe.classes else "number")
    if target.per_step != probe.per_step:
        raise InputError(f"{probe.name} had a value for each {'step' if probe.per_step else 'example'}. Give it so.")
    if (target.kind == "class") != bool(probe.classes):
        raise InputError(
            f'The run took {probe.name} for kind="{probe.kind}". Give a Target of that kind, or its values.'
        )
    return target


def coded_as_in_the_run(probe: StoredProbe, given: Target) -> Target:
    """Returns the `given` target with the run's classes, period and harmonics."""
    if given.values[0].numel() != math.prod(probe.shape):
        raise InputError(
            f"Each value of {probe.name} has shape {tuple(given.values.shape[1:])}. Give {tuple(probe.shape)}, as in "
            "the run."
        )
    values = given.values.reshape(len(given), *probe.shape)
    if probe.period:
        return Target(values, period=probe.period, harmonics=tuple(probe.harmonics))
    if not probe.classes:
        return Target(values, kind="number", columns=probe.columns)
    labels = list(map(plain_label, given.classes))
    present = given.encoded[given.known].view(-1, len(labels)).any(dim=0).tolist()
    for label in (label for label, is_present in zip(labels, present, strict=True) if is_present):
        require_known("class", label, probe.classes, f" of {probe.name} in the run")
    places = torch.tensor([probe.classes.index(label) if label in probe.classes else 0 for label in labels])
    codes = places[given.codes].reshape(len(given), -1).double().where(given.known[:, None], math.nan)
    return Target(codes.view_as(values), classes=[float(place) for place in range(len(probe.classes))])
