"""The sequences of steps in a network's inputs. An encoder's tokens and a decoder's are two, however long they are."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from worldprobe.subjects.module.graph import Source
from worldprobe.subjects.module.inputs import Inputs, example_count
from worldprobe.subjects.module.padding import Padding, possible_paddings
from worldprobe.subjects.module.trials import Recording, StepTrials, along, if_it_runs, with_other_values

_MOST_AXES_TRIED = 6

Axes = tuple[tuple[Any, int], ...]
"""Some inputs' names, each with one of its axes."""


@dataclass(frozen=True)
class Stream:
    """The inputs that have these steps, each with the axis along which it has them. There may be none."""

    axes: Mapping[Any, int]
    length: int
    padding: Padding | None = None

    def steps_in(self, inputs: Inputs) -> int:
        return next((inputs[name].shape[axis] for name, axis in self.axes.items()), self.length)

    def real(self, inputs: Inputs) -> Tensor:
        """Returns a mask (n, steps) that is False at padding."""
        steps = self.steps_in(inputs)
        if self.padding is None:
            return torch.ones(example_count(inputs), steps, dtype=torch.bool)
        return self.padding.real(inputs, steps)

    def with_other_values(self, inputs: Inputs, chosen: Tensor) -> Inputs:
        """Returns the inputs with other values at the real steps among those `chosen` (steps,). Padding stays."""
        real = self.real(inputs)
        changed = dict(inputs)
        for name, axis in self.axes.items():
            if not (self.padding and self.padding.name == name and self.padding.kind == "flags"):
                part = inputs[name]
                changed[name] = with_other_values(
                    part, along(part, (0, axis), real & chosen), along(part, (0, axis), real)
                )
        return changed


def possible_lengths(inputs: Inputs, declared: int | None) -> list[int]:
    """The user's truth or mask may have `declared` how many steps there are. Any input's second axis may be steps."""
    seconds = [part.shape[1] for part in sorted(inputs.values(), key=lambda part: -part.ndim) if part.ndim > 1]
    return list(dict.fromkeys([*([declared] if declared else []), *(size for size in seconds if size > 1)]))


def find_streams(
    inputs: Inputs, length: int, is_declared: bool, base: Recording, record: Callable[[Inputs], Recording]
) -> list[tuple[Stream, Recording | None]]:
    """Returns the streams of this `length`, each with a pass that lacks its last step if the network takes that.

    Inputs belong together if the network runs only when all of them are cut, or if cutting either shortens one tensor.
    """
    every = [
        (name, axis)
        for name, part in inputs.items()
        for axis in range(1, part.ndim)
        if part.shape[axis] == length and (is_declared or axis == 1)
    ]
    firsts = dict(reversed(every))
    found: list[tuple[Axes, set[tuple[Source, int]], Recording]] = []

    def record_shorter(axes: Axes) -> Recording:
        return record(_without_last_step(inputs, axes, length))

    for axes in _subsets(every if len(every) <= _MOST_AXES_TRIED else list(firsts.items())):
        if length == 1 or any(set(axes) & set(others) for others, *_ in found):
            continue
        if (shorter := if_it_runs(partial(record_shorter, axes))) is None:
            continue
        shrunk = _shrunk(base, shorter)
        joined = next((one for one in found if not shrunk or not one[1] or shrunk & one[1]), None)
        if joined:
            found.remove(joined)
            axes = joined[0] + axes
            shrunk = joined[1] | shrunk
            shorter = joined[2] if joined[1] else shorter
        found.append((axes, shrunk, shorter))
    if not found:
        return [(Stream(dict(reversed(firsts.items())), length), None)]
    return [(Stream(dict(sorted(axes, key=every.index)), length), shorter) for axes, _, shorter in found]


def _subsets(axes: list[tuple[Any, int]]) -> Iterator[Axes]:
    sizes = range(1, len(axes) + 1) if len(axes) <= _MOST_AXES_TRIED else [len(axes)]
    return (subset for size in sizes for subset in combinations(axes, size))


def _without_last_step(inputs: Inputs, axes: Axes, length: int) -> Inputs:
    shorter = dict(inputs)
    for name, axis in axes:
        shorter[name] = shorter[name].narrow(axis, 0, length - 1)
    for name, part in inputs.items():
        is_lengths = part.numel() == len(part) and not part.is_floating_point() and part.max() == length
        shorter[name] = part.clamp(max=length - 1) if is_lengths else shorter[name]
    return shorter


def _shrunk(base: Recording, shorter: Recording) -> set[tuple[Source, int]]:
    """The sources, each with an axis that became shorter, or with -1 for fewer calls."""
    found = set()
    for source in base.keys() & shorter.keys():
        sizes = zip(
            (len(base[source]), *base[source][0].shape), (len(shorter[source]), *shorter[source][0].shape), strict=False
        )
        found |= {(source, axis) for axis, (before, after) in enumerate(sizes, start=-1) if after < before}
    return found


def paddings_of(stream: Stream, inputs: Inputs) -> list[Padding]:
    """Returns the paddings that the inputs suggest for the `stream`."""
    suggested = possible_paddings(inputs, stream.length) if stream.axes else ()
    return [one for one in suggested if one.kind == "lengths" or stream.axes.get(one.name) == 1]


def step_trials(
    name: str,
    stream: Stream,
    inputs: Inputs,
    record: Callable[[Inputs], Recording],
    shorter: Recording | None,
    is_declared: bool,
) -> StepTrials:
    real = stream.real(inputs)
    is_later = torch.arange(real.shape[1]) >= StepTrials(name, real).middle

    def record_changed(chosen: Tensor) -> Recording:
        return record(stream.with_other_values(inputs, chosen))

    later, earlier = (if_it_runs(partial(record_changed, chosen)) for chosen in (is_later, ~is_later))
    may_be_rows = not is_declared and any(inputs[name].ndim == 4 for name in stream.axes)
    return StepTrials(name, real, later, earlier, shorter, is_declared, may_be_rows)
