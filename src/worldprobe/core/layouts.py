"""Finding the examples and the steps in a network's tensors, wherever it keeps them."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

Place = tuple[int | str, ...]
"""The way to a tensor inside tuples, mappings, dataclasses and other objects."""


def map_tensors(function: Callable[[Place, Tensor], Tensor], value: Any, place: Place = (), padded: bool = True) -> Any:
    """`value` with each tensor in it replaced, or itself if none changes.

    A packed sequence is seen as `padded`, or else as its data. A distribution is seen as its parameters.
    """
    if isinstance(value, Tensor):
        return function(place, value)
    if isinstance(value, PackedSequence):
        seen = pad_packed_sequence(value, batch_first=True)[0] if padded else value.data
        if (changed := function(place, seen)) is seen:
            return value
        return packed_like(value, changed) if padded else value._replace(data=changed)
    parts = _parts_of(value)
    mapped = {key: map_tensors(function, part, (*place, key), padded) for key, part in parts.items()}
    changes = {key: part for key, part in mapped.items() if part is not parts[key]}
    if not changes:
        return value
    if isinstance(value, tuple | list):
        return getattr(type(value), "_make", type(value))(mapped.values())
    if isinstance(value, Distribution) and _is_built_from(value, mapped):
        # Its constructor normalises the parameters, and finds the shape of the batch again.
        return type(value)(**mapped, validate_args=False)
    result: Any = copy.copy(value)
    for key, part in changes.items():
        if isinstance(value, Mapping):
            result[key] = part
        else:
            object.__setattr__(result, key, part)  # The dataclass may be frozen.
    return result


def _parts_of(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Distribution):
        return _parameters_of(value)
    if hasattr(value, "__dict__") and not callable(value) and not isinstance(value, ModuleType):
        # Only what it holds directly, since an object can lead to anything.
        return {name: part for name, part in vars(value).items() if isinstance(part, Tensor | Distribution)}
    return {}


def _parameters_of(distribution: Distribution) -> dict[str, Any]:
    """The parameters that a `distribution` was built from, without those that it derives when it is asked for them."""
    held = vars(distribution)
    takes = inspect.signature(type(distribution)).parameters
    if inner := {name: part for name, part in held.items() if isinstance(part, Distribution)}:
        return inner | {name: held[name] for name in takes if isinstance(held.get(name), int | Tensor)}
    tensors = {name: part for name, part in held.items() if isinstance(part, Tensor) and not name.startswith("_")}
    given = {name: part for name, part in tensors.items() if name in takes} or tensors
    for alternatives in (("logits", "probs"), ("scale_tril", "covariance_matrix", "precision_matrix")):
        for name in [name for name in given if name in alternatives][1:]:
            del given[name]
    return given


def _is_built_from(distribution: Distribution, parts: Mapping[str, Any]) -> bool:
    takes = inspect.signature(type(distribution)).parameters
    needs = {name for name, one in takes.items() if one.default is one.empty}
    return needs <= parts.keys() <= takes.keys() and "validate_args" in takes and "total_count" not in takes


def tensors_in(value: Any, padded: bool = True) -> dict[Place, Tensor]:
    found: dict[Place, Tensor] = {}
    map_tensors(found.setdefault, value, padded=padded)
    return found


def packed_like(packed: PackedSequence, padded: Tensor) -> PackedSequence:
    """`padded` (examples, steps, ...), in the order of `packed`."""
    lengths = (packed.batch_sizes > torch.arange(len(padded))[:, None]).sum(dim=1)
    ordered = padded if packed.sorted_indices is None else padded[packed.sorted_indices]
    return packed._replace(data=pack_padded_sequence(ordered, lengths, batch_first=True).data)


@dataclass(frozen=True)
class Layout:
    """A tensor's axes of `examples` and of `steps`. One example alone may have no such axis.

    If the examples are `merged` with something else into the axis of that number, all axes count after it is split.
    """

    examples: int | None
    steps: int | None = None
    merged: int | None = None

    @property
    def _axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in (self.examples, self.steps) if axis is not None)

    def fits(self, tensor: Tensor, count: int) -> bool:
        axes_once_split = tensor.ndim if self.merged is None else tensor.ndim + 1
        if max(self._axes, default=-1) >= axes_once_split:
            return False
        if self.merged is not None:
            return tensor.ndim > self.merged and tensor.shape[self.merged] % count == 0
        return count == (1 if self.examples is None else tensor.shape[self.examples])

    def view(self, tensor: Tensor, count: int) -> Tensor:
        """Returns a `tensor` of `count` examples as (count, steps, ...). One that has no steps gets a single step."""
        if self.merged is not None:
            tensor = tensor.unflatten(self.merged, (count, -1) if self.examples == self.merged else (-1, count))
        view = tensor.movedim(self._axes, tuple(range(len(self._axes))))
        view = view[None] if self.examples is None else view
        return view[:, None] if self.steps is None else view

    def restore(self, view: Tensor) -> Tensor:
        view = view[:, 0] if self.steps is None else view
        view = view[0] if self.examples is None else view
        tensor = view.movedim(tuple(range(len(self._axes))), self._axes)
        return tensor.contiguous() if self.merged is None else tensor.flatten(self.merged, self.merged + 1)

    def place_of(self, axis: int | None) -> int | None:
        """Where an `axis` of the tensor stands among those of one step's states, if it is one of them."""
        if axis is None or axis == self.merged:
            return None
        if self.merged is not None and axis > self.merged:
            axis += 1
        return None if axis in self._axes else axis - sum(other < axis for other in self._axes)


@dataclass(frozen=True)
class _TrialBatches:
    """Two small batches, which tell a tensor's axes apart. The `large` is the `small` with one example before it.

    `real` (2, steps) is the mask of the small one, which holds the longest example.
    """

    large: Tensor  # (3,) row numbers
    real: Tensor | None

    @classmethod
    def of(cls, count: int, mask: Tensor | None) -> "_TrialBatches":
        longest = 0 if mask is None else int(mask.sum(dim=1).argmax())
        large = (longest + torch.tensor([count // 3, 0, 2 * count // 3])) % count
        return cls(large, None if mask is None else mask[large[1:]])

    @property
    def small(self) -> Tensor:
        return self.large[1:]

    def is_length(self, steps: int) -> bool:
        """Whether all steps come to that many. A network may cut off the padding that all of a batch have."""
        return self.real is not None and steps in (self.real.shape[1], int(self.real.sum(dim=1).max()))

    def layouts(self, small: Tensor, large: Tensor) -> Iterator[Layout]:
        """Yields the layouts that the shapes of one tensor in the two batches allow, the likeliest first."""
        grown = [
            axis for axis, size in enumerate(large.shape) if small.ndim == large.ndim and size != small.shape[axis]
        ]
        if len(grown) != 1 or 3 * small.shape[grown[0]] != 2 * large.shape[grown[0]]:
            return
        axis = grown[0]
        steps = small.shape[grown[0]] // 2
        if steps == 1:
            others = [other for other, size in enumerate(small.shape) if other != axis and self.is_length(size)]
            yield from (Layout(axis, other) for other in [*others, None])
        elif self.is_length(steps):
            yield from (Layout(axis, axis + 1, merged=axis), Layout(axis + 1, axis, merged=axis))

    def agree(self, small: Tensor, large: Tensor, has_steps: bool) -> bool:
        """Whether the shared examples have the same values in the two views, (2, steps, ...) and (3, steps, ...)."""
        one = small
        other = large[1:]
        if one.shape == other.shape and has_steps and self.real is not None:
            real = self.real[:, : one.shape[1]].to(one.device)
            one = one[real]
            other = other[real]
        return nearly_equal(one, other)


def layouts_by_trial(run: Callable[[Tensor], Any], count: int, mask: Tensor | None) -> dict[Place, Layout]:
    """Finds the layout of each output that `run` gives for row numbers among `count` examples with this `mask`."""
    trial = _TrialBatches.of(count, mask)
    layouts = {}
    larger = tensors_in(run(trial.large))
    for place, tensor in tensors_in(run(trial.small)).items():
        for layout in trial.layouts(tensor, larger.get(place, tensor)):
            if trial.agree(layout.view(tensor, 2), layout.view(larger[place], 3), layout.steps is not None):
                layouts[place] = layout
                break
    return layouts


def nearly_equal(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors are equal but for the rounding that another size of batch brings."""
    tolerance = 5e-2 if one.dtype in (torch.float16, torch.bfloat16) else 1e-3 if one.is_cpu else 1e-2
    one, other = (values.float().nan_to_num(0, 0, 0) for values in (one, other))
    return one.shape == other.shape and bool((one - other).norm() <= tolerance * one.norm())
