"""A network's inputs, as sequences that can be cut at a step and joined to others."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from worldprobe.core.layouts import Place

Tensors = dict[Any, Tensor]
"""Inputs with a row for each example, by the name or the place of the argument that each is."""


@dataclass(frozen=True)
class StepInputs:
    """The `tensors` of all examples. Some have the steps of the truth, along their `axes`.

    The others, such as a starting state, belong to an example's beginning. Only the one that gives its `length` belongs
    to its end. `outputs` are the places of those outputs that are no hidden states. A subject that knows what those
    mean gives their `probabilities`.
    """

    tensors: Mapping[Any, Tensor]
    axes: Mapping[Any, int]
    length: Any
    outputs: Sequence[Place]
    looks_ahead: bool
    probabilities: Callable[[Tensor], Tensor] | None = None

    def of(self, examples: Tensor) -> Tensors:
        """Returns copies of the inputs of the `examples` (m,) with these numbers."""
        return {name: tensor[examples] for name, tensor in self.tensors.items()}

    def at(self, examples: Tensor, steps: Tensor) -> Tensors:
        """Returns the inputs that have steps, for each of the `examples` (m,) at its own of the `steps` (m,)."""
        return {name: self.tensors[name].movedim(axis, 1)[examples, steps] for name, axis in self.axes.items()}

    def put(self, inputs: Tensors, examples: Tensor, steps: Tensor | int, values: Tensors) -> None:
        """Writes `values`, which are as `at` gives them, into some `examples` (m,) of the `inputs`."""
        for name, axis in self.axes.items():
            inputs[name].movedim(axis, 1)[examples, steps] = values[name]

    def spliced(self, earlier: Tensor, later: Tensor, steps: Tensor) -> Tensors:
        """The inputs of the `earlier` examples (m,) up to their `steps` (m,), and after that those of the `later`."""
        inputs = self.of(earlier)
        for name, axis in self.axes.items():
            is_later = torch.arange(inputs[name].shape[axis]) > steps[:, None]
            inputs[name].movedim(axis, 1)[is_later] = self.tensors[name][later].movedim(axis, 1)[is_later]
        if self.length is not None:
            inputs[self.length] = self.tensors[self.length][later]
        return inputs
