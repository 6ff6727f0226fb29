"""What a user gives as a module's inputs, split into tensors with a row for each example and the form around them."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

from worldprobe.analysis.inputs import as_floats
from worldprobe.core.layouts import tensors_in
from worldprobe.errors import InputError

Inputs = Mapping[Any, Tensor]
"""Tensors with a row for each example, by the name or the place of the argument that each is."""

ONLY = 0
"""The name of a network's one input."""

_ARRAYS = (Tensor, np.ndarray, pd.DataFrame, pd.Series, list)


@dataclass(frozen=True)
class Slot:
    """Where the input of this `name` goes. With `lengths`, which names another, it is packed or nested by those."""

    name: Any
    lengths: Any = None
    nested: torch.layout | None = None


def as_tensor(name: str, given: Any) -> Tensor:
    if isinstance(given, list) and given and isinstance(given[0], Tensor):
        if len(shapes := {tuple(part.shape) for part in given}) > 1:
            raise InputError(
                f"The examples in {name} have the shapes {min(shapes)} to {max(shapes)}. Pad them to one shape, and "
                "mark the real steps with `mask`."
            )
        given = torch.stack(given)
    try:
        tensor = given.detach().cpu() if isinstance(given, Tensor) else torch.from_numpy(np.array(given, order="C"))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"Cannot read {name}, a {type(given).__name__}, as numbers. Give a tensor with a row for each example, "
            "padded to one shape, or a dict of such tensors."
        ) from error
    if not tensor.ndim:
        raise InputError(f"{name} is a single value. Give a row for each example.")
    return as_floats(tensor, name).to(tensor.dtype) if tensor.is_floating_point() else tensor


def example_count(inputs: Inputs) -> int:
    return len(next(iter(inputs.values())))


def input_words(name: Any) -> str:
    return name if isinstance(name, str) else f"inputs[{name}]"


def named_tensors(inputs: Any) -> Inputs:
    """Returns a dataset's inputs by name. A dataset holds a network's one input bare."""
    parts = inputs if isinstance(inputs, Mapping) else {ONLY: inputs}
    return {name: part if isinstance(part, Tensor) else as_tensor("inputs", part) for name, part in parts.items()}


def constants_in(form: Any) -> list[Any]:
    """What every call is given, whatever its examples."""
    if isinstance(form, dict | tuple):
        return [one for part in (form.values() if isinstance(form, dict) else form) for one in constants_in(part)]
    return [] if isinstance(form, Slot) else [form]


def split_inputs(given: Any, count: int | None = None) -> tuple[dict[Any, Tensor], Any]:
    """The tensors that have a row for each of the `count` examples, and the form that holds a `Slot` for each.

    Whatever else the inputs hold, such as a flag or a graph's edges, stays in the form, and is the same in every call.
    """
    tensors: dict[Any, Tensor] = {}
    has_rows = any(_length(part) == count for part in _leaves(given))

    def split(value: Any, place: tuple[Any, ...]) -> Any:
        name = ONLY if not place else place[0] if len(place) == 1 else ".".join(map(str, place))
        if isinstance(value, PackedSequence) or (isinstance(value, Tensor) and value.is_nested):
            padded, tensors[f"{name} lengths"] = _padded(value)
            tensors[name] = as_tensor("inputs", padded)
            return Slot(name, f"{name} lengths", getattr(value, "layout", None))
        if _is_container(value):
            members = value.items() if isinstance(value, Mapping) else enumerate(value)
            parts = {key: split(part, (*place, key)) for key, part in members}
            if isinstance(value, Mapping) and not all(isinstance(key, int) for key in parts):
                return parts
            return getattr(type(value), "_make", tuple)(parts.values())
        if place and (_length(value) is None or (has_rows and _length(value) != count)):
            if not (isinstance(value, Tensor) and value.shape[1:2] == (count,) and value.layout == torch.strided):
                return value
            value = value.transpose(0, 1)  # It has the steps or the layers first, and is turned back for the network.
        tensors[name] = as_tensor(f"inputs[{name!r}]" if place else "inputs", value)
        return Slot(name)

    form = split(given, ())
    if not tensors:
        raise InputError("The inputs hold no tensor with a row for each example. Give one, or a dict or tuple of them.")
    return tensors, form


def _is_container(value: Any) -> bool:
    """Whether the `value` holds arguments. A tuple of numbers is data."""
    if isinstance(value, PackedSequence):
        return False
    is_arguments = isinstance(value, tuple) and any(isinstance(part, (*_ARRAYS[:-1], tuple, Mapping)) for part in value)
    return is_arguments or isinstance(value, Mapping)


def _leaves(value: Any) -> list[Any]:
    parts = value.values() if isinstance(value, Mapping) else value
    return [leaf for part in parts for leaf in _leaves(part)] if _is_container(value) else [value]


def _length(value: Any) -> int | None:
    if isinstance(value, PackedSequence):
        return int(value.batch_sizes[0])
    if not isinstance(value, _ARRAYS) or not getattr(value, "ndim", 1):
        return None
    return value.size(0) if isinstance(value, Tensor) else len(value)


def _padded(ragged: PackedSequence | Tensor) -> tuple[Tensor, Tensor]:
    if isinstance(ragged, PackedSequence):
        return pad_packed_sequence(ragged, batch_first=True)
    examples = list(ragged.unbind())
    return nn.utils.rnn.pad_sequence(examples, batch_first=True), torch.tensor(list(map(len, examples)))


def filled(form: Any, inputs: Inputs, like: Tensor) -> Any:
    """The `form` with the `inputs` in its slots. Its constant tensors go to the device of `like`."""
    if isinstance(form, Slot):
        if form.lengths is None:
            return inputs[form.name]
        padded = inputs[form.name]
        lengths = inputs[form.lengths].cpu()
        if form.nested is None:
            return pack_padded_sequence(padded, lengths, batch_first=True, enforce_sorted=False)
        examples = [example[:length] for example, length in zip(padded, lengths.tolist(), strict=True)]
        return torch.nested.as_nested_tensor(examples, layout=form.nested)
    if isinstance(form, dict):
        return {name: filled(part, inputs, like) for name, part in form.items()}
    if isinstance(form, tuple):
        return getattr(type(form), "_make", tuple)(filled(part, inputs, like) for part in form)
    return form.to(like.device, copy=True) if isinstance(form, Tensor) else form


def loaded_inputs(loader: DataLoader, network: nn.Module, labels: list[Tensor]) -> Any:
    """All of a loader's examples as one batch, in the order of its dataset and with its own padding.

    What the network does not take is left out of the batch, and so are the members that repeat one of the `labels`.
    """
    dataset: Any = loader.dataset
    if loader.batch_sampler is None:
        raise InputError("The DataLoader makes no batches. Give it a batch_size, or give the inputs as tensors.")
    if isinstance(dataset, IterableDataset):
        examples = list(dataset)
    else:
        order = range(len(dataset)) if isinstance(loader.sampler, RandomSampler) else loader.sampler
        examples = [dataset[number] for number in order]
    batch = loader.collate_fn(examples[:])
    turned = tensors_in(loader.collate_fn(examples[::-1]))
    for place, tensor in tensors_in(batch).items():
        if tensor.shape[:1] == (len(examples),) and not torch.equal(tensor.flip(0), turned[place]):
            raise InputError(
                "The DataLoader's collate_fn reorders or changes its examples, so they would not match the truth. "
                "Give the inputs as tensors, in the order of the truth."
            )
    takes = inspect.signature(network.forward).parameters
    if isinstance(batch, Mapping):
        takes_all = any(one.kind == one.VAR_KEYWORD for one in takes.values()) or not takes.keys() & batch.keys()
        return {name: part for name, part in batch.items() if takes_all or name in takes}
    if not isinstance(batch, list | tuple) or isinstance(batch, PackedSequence):
        return batch
    needed = max(1, sum(one.default is one.empty and one.kind == one.POSITIONAL_OR_KEYWORD for one in takes.values()))
    optional = [part for part in batch[needed : len(takes)] if not any(_repeats(part, one) for one in labels)]
    return (*batch[:needed], *optional)


def _repeats(part: Any, label: Tensor) -> bool:
    return isinstance(part, Tensor) and part.shape == label.shape and torch.equal(part.double(), label.double())
