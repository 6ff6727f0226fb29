"""Adding a vector to the residual stream, for as long as a `with` block lasts."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from worldprobe.analysis.changes import Add
from worldprobe.errors import InputError
from worldprobe.subjects.language.interventions import intervening
from worldprobe.subjects.language.model import LanguageModel, check_layer, checked_language_model
from worldprobe.subjects.positions import Span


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
    or one for all. Blocks may be nested. It is `intervene` with `add`, for one vector at a layer.

    Examples:
        >>> above, below = wp.capture(lm, texts, layers=2)[2]
        >>> with wp.steer(lm, 2, above - below, strength=2.0, at="last"):
        ...     continuations = wp.generate(lm, texts, max_new_tokens=2)
    """
    lm = checked_language_model(lm)
    layer = check_layer(layer, lm.depth)
    vector = torch.as_tensor(vector).detach().float()
    if vector.shape != (lm.width,):
        raise InputError(f"The steering vector has shape {tuple(vector.shape)}. {lm.name} needs ({lm.width},).")
    if not (vector.isfinite().all() and math.isfinite(strength)):
        raise InputError("The steering vector or strength holds inf or NaN. Give finite numbers.")
    with intervening(lm, layer, Add(strength * vector), at, spans):
        yield
