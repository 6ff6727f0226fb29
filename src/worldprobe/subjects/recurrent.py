"""PyTorch's fused RNN, GRU and LSTM operations, one step at a time.

A fused operation runs all its steps in one call. A hook sees neither its lower layers nor its cell states, and what a
hook changes never reaches the next step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import dropout, linear
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from worldprobe.subjects.operations import calling_frames

FUSED = ("gru", "lstm", "rnn_relu", "rnn_tanh")
TOP = "h"
"""The state of the top layer, which is the operation's output."""

VisitState = Callable[[str, Tensor], Tensor]
"""Sees a state's name and its next steps (examples, steps, d), and returns the states to go on with."""


Kernel = Callable[[Tensor, Any], Sequence[Tensor]]
"""A fused operation with its weights. It takes inputs (examples, steps, features) and the states to start from."""


class _CellWeights(NamedTuple):
    """The weights of one layer in one direction."""

    drive: Tensor
    recurrence: Tensor
    drive_bias: Tensor | None
    recurrence_bias: Tensor | None
    projection: Tensor | None


class _Direction(NamedTuple):
    """One direction's `states` (examples, steps, d) by kind, "h" or "c", and the `final` ones (examples, d)."""

    states: dict[str, Tensor]
    final: dict[str, Tensor]


Amend = Callable[[str, int, Tensor], Tensor]
"""From a state's kind, its step and its values (examples, d), to the values to go on with."""


@dataclass(frozen=True)
class FusedCall:
    """The arguments of one call, with the examples first and in the caller's order."""

    function: str
    inputs: Tensor  # (examples, steps, features)
    start: dict[str, Tensor]  # By kind, (layers * directions, examples, d).
    weights: list[_CellWeights]
    layers: int
    dropout: float
    directions: int
    batch_first: bool
    lengths: Tensor | None  # (examples,), if the inputs were packed.
    order: Tensor | None  # The examples as they were packed, if that changed their order.

    @classmethod
    def of(cls, function: str, arguments: Sequence[Any]) -> "FusedCall":
        order = lengths = None
        if is_packed := not isinstance(arguments[3], bool):
            data, batch_sizes, start, flat, has_biases, layers, rate, training, two_way = arguments
            order = _packing_order(data)
            batch_first = True
            inputs, lengths = pad_packed_sequence(PackedSequence(data, batch_sizes, order), batch_first=True)
        else:
            inputs, start, flat, has_biases, layers, rate, training, two_way, batch_first = arguments
        start = dict(zip("hc", start, strict=True)) if function == "lstm" else {"h": start}
        if order is not None:
            start = {kind: states[:, order.argsort()] for kind, states in start.items()}
        directions = 2 if two_way else 1
        size = len(flat) // (layers * directions)
        weights = [_weights(flat[first : first + size], has_biases) for first in range(0, len(flat), size)]
        inputs = inputs if batch_first or is_packed else inputs.transpose(0, 1)
        return cls(
            function, inputs, start, weights, layers, rate if training else 0, directions, batch_first, lengths, order
        )

    def state_name(self, kind: str, layer: int) -> str:
        return kind if layer == self.layers - 1 else f"{kind}{layer}"

    @property
    def state_names(self) -> list[str]:
        """The names of its states, in the order that they are computed."""
        return [self.state_name(kind, layer) for layer in range(self.layers) for kind in reversed(self.start)]

    def top_states(self, result: Sequence[Tensor], batch_sizes: Any) -> Tensor:
        """Returns the top layer's states (examples, steps, d), from the fused operation's own `result`."""
        if self.lengths is not None:
            return pad_packed_sequence(PackedSequence(result[0], batch_sizes, self.order), batch_first=True)[0]
        return result[0] if self.batch_first else result[0].transpose(0, 1)

    def unrolled(self, visit: VisitState) -> tuple[Tensor, ...]:
        """What the fused operation gives, with each state visited before anything reads it."""
        states = self.inputs
        runs = list[_Direction]()
        for layer in range(self.layers):
            given = dropout(states, self.dropout) if layer and self.dropout else states
            runs += self._both_ways(layer, given, visit) if self.directions == 2 else self._one_way(layer, given, visit)
            states = torch.cat([run.states["h"] for run in runs[-self.directions :]], dim=2)
        finals = [torch.stack([run.final[kind] for run in runs]) for kind in self.start]
        if self.lengths is None:
            return states if self.batch_first else states.transpose(0, 1).contiguous(), *finals
        order = torch.arange(len(states)) if self.order is None else self.order.cpu()
        packed = pack_padded_sequence(states[order], self.lengths[order], batch_first=True)
        return packed.data, *(final[:, order] for final in finals)

    def can_resume(self) -> bool:
        """Whether its steps may be run in parts, each from the states that the one before has left."""
        return self.directions == 1 and self.lengths is None and not self.dropout

    def unrolled_within(self, steps: range, kernel: Kernel, visit: VisitState) -> tuple[Tensor, ...]:
        """Does what `unrolled` does, for a `visit` that sees only the `TOP` state and changes only these `steps`.

        The operation's own `kernel` runs the steps before and after those, at a fraction of the time.
        """
        start = self.start
        parts = []
        for number, inputs in enumerate(self.inputs.tensor_split([steps.start, steps.stop], dim=1)):
            if not inputs.shape[1]:
                continue
            if number == 1:
                states, *finals = replace(self, inputs=inputs, start=start, batch_first=True).unrolled(visit)
            else:
                states, *finals = kernel(inputs, list(start.values()) if self.function == "lstm" else start["h"])
                visit(TOP, states)
            start = dict(zip(start, finals, strict=True))
            parts.append(states)
        states = torch.cat(parts, dim=1)
        return states if self.batch_first else states.transpose(0, 1).contiguous(), *start.values()

    def _one_way(self, layer: int, inputs: Tensor, visit: VisitState) -> list[_Direction]:
        def amend(kind: str, _: int, states: Tensor) -> Tensor:
            return visit(self.state_name(kind, layer), states[:, None])[:, 0]

        return [self._run(layer, 0, inputs, amend)]

    def _both_ways(self, layer: int, inputs: Tensor, visit: VisitState) -> list[_Direction]:
        """The two directions reach a step at different times, so the visit sees all steps of a first pass.

        A second pass then holds the steps that were changed at their new values, and computes the others from them.
        """
        held: dict[str, tuple[Tensor, Sequence[Tensor]]] = {}

        def run(direction: int) -> _Direction:
            def amend(kind: str, step: int, states: Tensor) -> Tensor:
                if kind not in held:
                    return states
                is_changed, halves = held[kind]
                return halves[direction][:, step].where(is_changed[:, step], states)

            return self._run(layer, direction, inputs, amend)

        runs = [run(0), run(1)]
        for kind in reversed(self.start):
            states = torch.cat([one.states[kind] for one in runs], dim=2)
            if (changed := visit(self.state_name(kind, layer), states)) is not states:
                held[kind] = (changed != states).any(dim=2, keepdim=True), changed.chunk(2, dim=2)
                runs = [run(0), run(1)]
        return runs

    def _run(self, layer: int, direction: int, inputs: Tensor, amend: Amend) -> _Direction:
        number = layer * self.directions + direction
        weights = self.weights[number]
        current = {kind: states[number] for kind, states in self.start.items()}
        driven = linear(inputs, weights.drive, weights.drive_bias).unbind(1)
        history: dict[int, dict[str, Tensor]] = {}
        for step in reversed(range(len(driven))) if direction else range(len(driven)):
            recurrent = linear(current["h"], weights.recurrence, weights.recurrence_bias)
            new = {}
            if self.function == "lstm":
                admit, keep, candidate, show = (driven[step] + recurrent).chunk(4, dim=1)
                new["c"] = amend("c", step, keep.sigmoid() * current["c"] + admit.sigmoid() * candidate.tanh())
                hidden = show.sigmoid() * new["c"].tanh()
                hidden = hidden if weights.projection is None else linear(hidden, weights.projection)
            elif self.function == "gru":
                gates = 2 * current["h"].shape[1]
                reset, update = (driven[step][:, :gates] + recurrent[:, :gates]).sigmoid().chunk(2, dim=1)
                candidate = (driven[step][:, gates:] + reset * recurrent[:, gates:]).tanh()
                hidden = torch.lerp(candidate, current["h"], update)
            else:
                total = driven[step] + recurrent
                hidden = total.tanh() if self.function == "rnn_tanh" else total.relu()
            new["h"] = amend("h", step, hidden)
            history[step] = new
            if self.lengths is not None:
                goes_on = (step < self.lengths)[:, None].to(inputs.device)
                new = {kind: states.where(goes_on, current[kind]) for kind, states in new.items()}
            current = new
        states = {kind: torch.stack([history[step][kind] for step in sorted(history)], dim=1) for kind in current}
        return _Direction(states, current)


def _weights(flat: Sequence[Tensor], has_biases: bool) -> _CellWeights:
    drive, recurrence, *rest = flat
    drive_bias, recurrence_bias = (rest.pop(0), rest.pop(0)) if has_biases else (None, None)
    return _CellWeights(drive, recurrence, drive_bias, recurrence_bias, rest[0] if rest else None)


def _packing_order(data: Tensor) -> Tensor | None:
    """The operation gets only the packed `data`, so the order is found in the sequence that its caller holds."""
    held = (value for frame in calling_frames() for value in frame.f_locals.values())
    return next((one.sorted_indices for one in held if isinstance(one, PackedSequence) and one.data is data), None)
