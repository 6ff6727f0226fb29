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
    """Add a vector to a layer in every `capture`, `generate` and `score` inside the block.

    Blocks may be nested. It is `intervene` with `add`, for one vector at a layer.

    Args:
        lm: A model from `load_model`.
        layer: The number of the layer.
        vector: The direction (d,).
        strength: The vector is multiplied by this.
        at: "all" tokens, "last" for the prompt's last token and every one after it, or positions, which count from the
            prompt's end if negative.
        spans: In place of `at`, characters as (start, end): one span for each prompt, or one for all.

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
