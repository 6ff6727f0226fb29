"""Adding a vector to the residual stream, for as long as a `with` block lasts."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from worldprobe.errors import InputError
from worldprobe.language.blocks import own_pass
from worldprobe.language.model import LanguageModel, check_layer
from worldprobe.language.requests import ONWARD, Add, Edit


@dataclass(frozen=True)
class _Steering:
    layer: int
    change: Add
    at: str | tuple[int, ...]

    def edits(self, length: int) -> list[Edit]:
        """For a prompt of `length` tokens."""
        if isinstance(self.at, str):
            return [Edit(self.layer, range(0 if self.at == "all" else length - 1, ONWARD), self.change)]
        if outside := [position for position in self.at if not -length <= position < length]:
            raise InputError(
                f"Cannot steer position {outside[0]} of a prompt of {length} tokens. Choose an earlier one."
            )
        return [Edit(self.layer, range(at, at + 1), self.change) for at in sorted({at % length for at in self.at})]


@contextmanager
def steer(
    lm: LanguageModel, layer: int, vector: Any, strength: float = 1.0, at: str | int | Sequence[int] = "all"
) -> Iterator[None]:
    """Add `strength * vector` (d,) to `layer` in every `capture`, `generate` and `score` inside the block.

    `at` is "all", "last" (the prompt's last token and every one after it), or token positions in the prompt, which
    count from its end if negative. Blocks may be nested. With "all", direct calls of `lm.model` are steered too.
    """
    layer = check_layer(layer, lm.depth)
    vector = torch.as_tensor(vector).detach().float()
    if vector.shape != (lm.width,):
        raise InputError(f"The steering vector has shape {tuple(vector.shape)}. {lm.name} needs ({lm.width},).")
    if not (vector.isfinite().all() and math.isfinite(strength)):
        raise InputError("The steering vector or strength holds inf or NaN. Give finite numbers.")
    steering = _Steering(layer, Add(strength * vector), _positions(at))

    def steer_direct_calls(_: int, states: Tensor) -> Tensor:
        if own_pass.get():
            return states
        if steering.at != "all":
            raise InputError('Only at="all" steers a direct call of the model. Use worldprobe\'s generate or capture.')
        return steering.change(states)

    lm._steering.append(steering)
    try:
        with lm._blocks.visiting(steer_direct_calls, range(layer, layer + 1)):
            yield
    finally:
        lm._steering.remove(steering)


def _positions(at: Any) -> str | tuple[int, ...]:
    if isinstance(at, str) and at in ("all", "last"):
        return at
    positions = None if at is None or isinstance(at, str) else torch.as_tensor(at).reshape(-1)
    if positions is None or not len(positions) or positions.is_floating_point() or positions.dtype == torch.bool:
        raise InputError(f'Cannot steer at {at!r}. Give "all", "last", or a list of token positions.')
    return tuple(positions.tolist())


def active_edits(lm: LanguageModel, length: int) -> tuple[Edit, ...]:
    return tuple(edit for steering in lm._steering for edit in steering.edits(length))


def steering_key(lm: LanguageModel) -> list[Any]:
    return [(steering.layer, steering.at, steering.change.vector.tolist()) for steering in lm._steering]
