"""Adding a vector to the residual stream, for as long as a `with` block lasts."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldprobe.analysis.changes import Add
from worldprobe.errors import InputError, quoted
from worldprobe.subjects.language.model import LanguageModel, check_layer
from worldprobe.subjects.language.requests import ONWARD, Edit
from worldprobe.subjects.language.tokens import Encoded, Span, checked_spans
from worldprobe.subjects.passes import own_pass

log = logging.getLogger("worldprobe")


@dataclass(eq=False)
class _Steering:
    layer: int
    change: Add
    at: str | tuple[int, ...]
    spans: list[Span] | None
    has_warned: bool = False

    def positions(self, text: Encoded, length: int, number: int, count: int) -> list[range]:
        """In prompt `number` of `count`, which is the first `length` tokens of `text`."""
        if self.spans is not None:
            if len(self.spans) not in (1, count):
                raise InputError(f"There are {len(self.spans)} spans to steer and {count} prompts. Give one each.")
            return [text.positions(self.spans[number % len(self.spans)])]
        if isinstance(self.at, str):
            return [range(0 if self.at == "all" else length - 1, ONWARD)]
        if outside := [position for position in self.at if not -length <= position < length]:
            raise InputError(
                f"Cannot steer position {outside[0]} of a prompt of {length} tokens. Choose an earlier one."
            )
        return [range(at, at + 1) for at in sorted({at % length for at in self.at})]

    def warn_if_unseen(self, text: Encoded, steered: list[range], layer: int, read: range) -> None:
        """A change reaches later tokens only through a block's attention, and never reaches earlier ones."""
        before_the_end = [positions for positions in steered if positions.start < read.stop]
        if self.layer > layer:
            reason = f"nothing past layer {layer} is read. Steer an earlier layer"
        elif not before_the_end:
            reason = "only earlier tokens are read. Steer an earlier token"
        elif self.layer == layer and all(positions.stop <= read.start for positions in before_the_end):
            reason = "no block follows to pass it on to the tokens that are read. Steer an earlier layer"
        else:
            return
        if not self.has_warned:
            self.has_warned = True
            log.warning("Steering layer %d has no effect on %s: %s.", self.layer, quoted(text.text), reason)


@contextmanager
def steer(
    lm: LanguageModel,
    layer: int,
    vector: Any,
    strength: float = 1.0,
    at: str | int | Sequence[int] = "all",
    *,
    spans: Sequence[Span] | None = None,
) -> Iterator[None]:
    """Add `strength * vector` (d,) to `layer` in every `capture`, `generate` and `score` inside the block.

    `at` is "all", "last" (the prompt's last token and every one after it), or token positions in the prompt, which
    count from its end if negative. In its place, `spans` gives characters as (start, end): one span for each prompt,
    or one for all. Blocks may be nested. With "all", direct calls of `lm.model` are steered too.
    """
    layer = check_layer(layer, lm.depth)
    vector = torch.as_tensor(vector).detach().float()
    if vector.shape != (lm.width,):
        raise InputError(f"The steering vector has shape {tuple(vector.shape)}. {lm.name} needs ({lm.width},).")
    if not (vector.isfinite().all() and math.isfinite(strength)):
        raise InputError("The steering vector or strength holds inf or NaN. Give finite numbers.")
    steering = _Steering(layer, Add(strength * vector), _positions(at), None if spans is None else checked_spans(spans))
    if spans is not None and steering.at != "all":
        raise InputError("Give token positions as `at`, or characters as `spans`, and not both.")

    def steer_direct_calls(_: int, states: Tensor) -> Tensor:
        if own_pass.get():
            return states
        if steering.at != "all" or spans is not None:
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
    given = np.array(at.tolist() if isinstance(at, Tensor) else at, dtype=object)
    if given.ndim > 1 and given.shape[-1] == 2:
        raise InputError(
            f"`at` takes token positions, and {at!r} holds pairs. To steer characters from start to end, give "
            "spans=[(start, end)] in its place."
        )
    if not given.size or not all(hasattr(one, "__index__") and not isinstance(one, bool) for one in given.flat):
        raise InputError(f'Cannot steer at {at!r}. Give "all", "last", or a list of token positions.')
    return tuple(map(int, given.flat))


def active_edits(
    lm: LanguageModel, text: Encoded, length: int, number: int, count: int, layer: int, read: range
) -> tuple[Edit, ...]:
    """For prompt `number` of `count`, the first `length` tokens of `text`. Positions `read` are read, up to `layer`."""
    edits = []
    for steering in lm._steering:
        steered = steering.positions(text, length, number, count)
        steering.warn_if_unseen(text, steered, layer, read)
        edits += [Edit(steering.layer, positions, steering.change) for positions in steered]
    return tuple(edits)


def steering_key(lm: LanguageModel) -> list[Any]:
    return [(steering.layer, steering.at, steering.change.vector.tolist()) for steering in lm._steering]
