"""Finding the examples and the steps in a network's tensors, wherever it keeps them."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

Place = tuple[int | str, ...]
"""The way to a tensor inside tuples, mappings and dataclasses."""


def map_tensors(function: Callable[[Place, Tensor], Tensor], value: Any, place: Place = ()) -> Any:
    """`value` with each tensor in it replaced, or itself if none changes. A packed sequence is seen as padded."""
    if isinstance(value, Tensor):
        return function(place, value)
    if isinstance(value, PackedSequence):
        padded = pad_packed_sequence(value, batch_first=True)[0]
        return value if (changed := function(place, padded)) is padded else packed_like(value, changed)
    if isinstance(value, Mapping):
        parts = dict(value)
    elif is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: getattr(value, field.name) for field in fields(value)}
    elif isinstance(value, tuple | list):
        parts = dict(enumerate(value))
    else:
        return value
    mapped = {key: map_tensors(function, part, (*place, key)) for key, part in parts.items()}
    changes = {key: part for key, part in mapped.items() if part is not parts[key]}
    if not changes:
        return value
    if isinstance(value, tuple | list):
        return getattr(type(value), "_make", type(value))(mapped.values())
    result: Any = copy.copy(value)
    for key, part in changes.items():
        if isinstance(value, Mapping):
            result[key] = part
        else:
            object.__setattr__(result, key, part)  # The dataclass may be frozen.
    return result


def tensors_in(value: Any) -> dict[Place, Tensor]:
    found: dict[Place, Tensor] = {}
    map_tensors(found.setdefault, value)
    return found


def packed_like(packed: PackedSequence, padded: Tensor) -> PackedSequence:
    """`padded` (examples, steps, ...), in the order of `packed`."""
    lengths = (packed.batch_sizes > torch.arange(len(padded))[:, None]).sum(dim=1)
    ordered = padded if packed.sorted_indices is None else padded[packed.sorted_indices]
    return packed._replace(data=pack_padded_sequence(ordered, lengths, batch_first=True).data)


@dataclass(frozen=True)
class Layout:
    """A tensor's axes of `examples` and of `steps`. If they are `merged` into one, these count after it is split."""

    examples: int
    steps: int | None = None
    merged: bool = False

    def view(self, tensor: Tensor, count: int) -> Tensor:
        """Of `count` examples, as (count, steps, ...). A tensor with no steps has one."""
        if self.steps is None:
            return tensor.movedim(self.examples, 0)[:, None]
        if self.merged:
            sizes = (count, -1) if self.examples < self.steps else (-1, count)
            tensor = tensor.unflatten(min(self.examples, self.steps), sizes)
        return tensor.movedim((self.examples, self.steps), (0, 1))

    def restore(self, view: Tensor) -> Tensor:
        if self.steps is None:
            return view[:, 0].movedim(0, self.examples).contiguous()
        tensor, first = view.movedim((0, 1), (self.examples, self.steps)), min(self.examples, self.steps)
        return tensor.flatten(first, first + 1) if self.merged else tensor.contiguous()


@dataclass(frozen=True)
class TrialBatches:
    """Two small batches, which tell a tensor's axes apart. The `large` is the `small` with one example before it.

    `real` (2, steps) is the mask of the small one, which holds the longest example.
    """

    large: Tensor  # (3,) row numbers
    real: Tensor | None

    @classmethod
    def of(cls, count: int, mask: Tensor | None) -> "TrialBatches":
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
        """Those that the shapes of one tensor in the two batches allow, the likeliest first."""
        grown = [
            axis for axis, size in enumerate(large.shape) if small.ndim == large.ndim and size != small.shape[axis]
        ]
        if len(grown) != 1 or 3 * small.shape[grown[0]] != 2 * large.shape[grown[0]]:
            return
        axis, steps = grown[0], small.shape[grown[0]] // 2
        if steps == 1:
            others = [other for other, size in enumerate(small.shape) if other != axis and self.is_length(size)]
            yield from (Layout(axis, other) for other in [*others, None])
        elif self.is_length(steps):
            yield from (Layout(axis, axis + 1, merged=True), Layout(axis + 1, axis, merged=True))

    def agree(self, small: Tensor, large: Tensor, has_steps: bool) -> bool:
        """Whether the shared examples have the same values in the two views, (2, steps, ...) and (3, steps, ...)."""
        one, other = small, large[1:]
        if one.shape == other.shape and has_steps and self.real is not None:
            real = self.real[:, : one.shape[1]].to(one.device)
            one, other = one[real], other[real]
        return nearly_equal(one, other)


def nearly_equal(one: Tensor, other: Tensor) -> bool:
    """But for the rounding that another size of batch brings."""
    tolerance = 5e-2 if one.dtype in (torch.float16, torch.bfloat16) else 1e-3 if one.is_cpu else 1e-2
    one, other = (values.float().nan_to_num(0, 0, 0) for values in (one, other))
    return one.shape == other.shape and bool((one - other).norm() <= tolerance * one.norm())
