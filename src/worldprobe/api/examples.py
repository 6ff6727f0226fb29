"""From what a user gives `examine` to a dataset, with every fault found before the network runs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor, nn
from torch.utils.data import DataLoader

from worldprobe.core.dataset import Dataset, named_target
from worldprobe.core.splits import SPLITS, warn_of_leaks
from worldprobe.core.targets import Target
from worldprobe.errors import InputError, as_list
from worldprobe.subjects.module.inputs import ONLY, Slot, as_tensor, loaded_inputs, split_inputs

_FEWEST_EXAMPLES = 10


def are_texts(inputs: Any) -> bool:
    """Whether the inputs are texts, or conversations as lists of messages."""
    is_list = isinstance(inputs, list | tuple | pd.Series) or (isinstance(inputs, np.ndarray) and inputs.ndim == 1)
    first = next(iter(inputs), None) if is_list else inputs
    return isinstance(first, str) or (isinstance(first, list) and isinstance(next(iter(first), None), Mapping))


def tokenized_by(network: nn.Module, inputs: Any) -> Any:
    """A model from sentence-transformers tokenizes texts for itself. Any other inputs are returned as they are."""
    tokenize = getattr(network, "preprocess", None) or getattr(network, "tokenize", None)
    return tokenize(list(inputs)) if tokenize and are_texts(inputs) else inputs


def module_inputs(given: Any, network: nn.Module, truth: Any) -> tuple[Tensor | dict[Any, Tensor], Any]:
    """Returns the tensors that have a row for each example, and the form in which the network takes them."""
    targets = list(_named_targets(truth).values())
    if isinstance(given, DataLoader):
        given = loaded_inputs(given, network, [target.values for target in targets])
    tensors, form = split_inputs(given, len(targets[0]))
    return tensors[ONLY] if form == Slot(ONLY) else tensors, form


def _named_targets(truth: Any) -> dict[str, Target]:
    if not isinstance(truth, Mapping | pd.DataFrame) or not len(truth.keys()):
        raise InputError('Give the truth by name, as in truth={"position": positions}.')
    return {str(name): named_target(name, values) for name, values in truth.items()}


def _shape(part: Any) -> tuple[int, ...]:
    return tuple(part.values.shape) if isinstance(part, Target) else getattr(part, "shape", None) or (len(part),)


def checked_examples(inputs: Any, truth: Any, mask: Any, groups: Any, split: Any, time: Any) -> Dataset:
    targets = _named_targets(truth)
    parts = (
        {f"inputs[{name!r}]": part for name, part in inputs.items()} if isinstance(inputs, dict) else {"inputs": inputs}
    )
    first = next(iter(parts))
    count = len(parts[first])
    given = parts | targets | {"mask": mask, "groups": groups, "split": split, "time": time}
    for name, part in given.items():
        if isinstance(part, str) or not (part is None or hasattr(part, "__len__")):
            raise InputError(f"{name} is {part!r}. Give a value for each of the {count:,} examples.")
        if part is not None and len(part) != count:
            shape = tuple(_shape(part))
            theirs = tuple(_shape(parts[first]))
            is_turned = len(part) in theirs[1:2] or count in shape[1:2]
            turn = " Put the examples first, even for a network that takes its steps first." if is_turned else ""
            raise InputError(
                f"{name} has shape {shape}, and {first} has {theirs}. Give it the shape {(count, *shape[1:])}, with a "
                f"row for each of the {count:,} examples.{turn}"
            )
    if count < _FEWEST_EXAMPLES:
        raise InputError(f"There are {count} examples. Give at least {_FEWEST_EXAMPLES}, and better several hundred.")
    return Dataset(inputs, targets, groups=groups, split=split, time=time, mask=mask)


def require_sound_truth(examples: Dataset) -> None:
    """Requires that each scored step has a value of every target, and that no target is constant in any split."""
    warn_of_leaks(examples._split, examples.clusters)
    for name, given in examples.truth.items():
        rows = examples.by_step(targets=[name]) if given.per_step else examples
        target = rows.truth[name]
        if len(missing := (~target.known).nonzero()):
            place = ", ".join(f"{axis} {at}" for axis, at in rows.rows.iloc[int(missing[0])].items())
            fix = "leave out those steps with `mask`" if given.per_step else "leave out those examples"
            raise InputError(
                f"The target {name} is NaN, infinite or missing at {place.replace('row', 'example')}, and in "
                f"{len(missing):,} places in all. Fill them in, or {fix}."
            )
        for split in ("all", *SPLITS):
            encoded = target.encoded if split == "all" else target.encoded[getattr(rows, split)]
            if not len(encoded):
                raise InputError(f"No example is in the split {split}. Give `split` all three, or leave it out.")
            if (encoded == encoded[0]).all():
                where = "every example" if split == "all" else f"all of the {split} examples"
                raise InputError(
                    f"The target {name}, of shape {_shape(given)}, is constant: it is the same in {where}, so there is "
                    "nothing to read. Give examples in which it varies."
                )


def checked_baseline(name: str, given: Any, examples: Dataset) -> tuple[Tensor, bool]:
    """Returns the baseline's features, and whether their second axis holds steps."""
    values = as_tensor(f"The baseline {name}", given)
    steps = None if examples.mask is None else examples.mask.shape[1]
    if len(values) != len(examples):
        wanted = f"({len(examples)}, k)" + ("" if steps is None else f" or ({len(examples)}, {steps}, k)")
        raise InputError(f"The baseline {name} has shape {tuple(values.shape)}. Give {wanted}.")
    has_steps = values.shape[1:2] == (steps,) and (
        values.ndim > 2 or any(one.per_step for one in examples.truth.values())
    )
    return values, has_steps


def conditions_of(across: Any, inputs: Any, examples: Dataset) -> Any:
    """In place of the labels, `across` may name targets, also those of a `Dataset` that are not being examined."""
    if across is None or not all(isinstance(name, str) for name in as_list(across)) or isinstance(across, Mapping):
        return across
    truth = (inputs.truth if isinstance(inputs, Dataset) else {}) | examples.truth
    if unknown := [name for name in as_list(across) if name not in truth]:
        raise InputError(f'`across` names {unknown[0]!r}, which is no target. Give labels by name: {{"room": rooms}}.')
    return {name: truth[name] for name in as_list(across)}
