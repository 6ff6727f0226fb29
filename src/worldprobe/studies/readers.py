"""A language model and its controls, as every study reads them."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd
import torch
from torch import Tensor

from worldprobe.language.capture import Capture
from worldprobe.language.model import LanguageModel
from worldprobe.language.tokens import encode
from worldprobe.language.untrained import untrained_twin
from worldprobe.language.weights import fingerprint, input_embeddings
from worldprobe.runs.activations import Activations
from worldprobe.runs.files import digest


class LanguageReader:
    """A language model, made when it is first needed. Its captures are kept under `store`."""

    def __init__(
        self, make: Callable[[], LanguageModel], depth: int, store: Path, scheduler: str | None = None
    ) -> None:
        self._make, self.depth, self._store, self._scheduler = make, depth, store, scheduler

    @cached_property
    def lm(self) -> LanguageModel:
        return self._make()

    @cached_property
    def weights(self) -> str:
        return fingerprint(self.lm)

    @cached_property
    def identity(self) -> dict[str, str]:
        return {"weights": self.weights, "vocabulary": digest(sorted(self.lm.tokenizer.get_vocab().items()))}

    @property
    def record(self) -> dict[str, Any]:
        lm = self.lm
        sizes = {"depth": lm.depth, "width": lm.width, "parameters": lm._blocks.base.num_parameters()}
        return {"name": lm.name, "revision": lm.revision} | sizes | self.identity

    def untrained(self, seed: int) -> Self:
        # Derived, since a user's own untrained model is likely to have been drawn from a small seed.
        own_seed = int(digest("untrained", seed)[:8], 16)
        return type(self)(
            lambda: untrained_twin(self.lm, own_seed, self._store), self.depth, self._store, self._scheduler
        )

    def capture(self, name: str, rows: pd.DataFrame, layers: Sequence[int], at: str = "span") -> Activations:
        job = Capture(self.lm, rows, layers, at)
        return job.stored(self._store / f"{name}-{job.key(self.weights)[:8]}", self.weights, name, self._scheduler)


def bag_of_embeddings(lm: LanguageModel, rows: pd.DataFrame) -> Tensor:
    """(rows, d): the mean input embedding of all tokens up to each row's `end`. The words, without their order."""
    table = input_embeddings(lm)
    texts = zip(encode(lm, rows["text"].tolist()), rows["start"], rows["end"], strict=True)
    # Sorted, so that the same words in another order give the very same sum.
    bags = (sorted(text.tokens[: text.positions((start, end)).stop]) for text, start, end in texts)
    states = torch.empty(len(rows), table.shape[1])
    for number, bag in enumerate(bags):
        states[number] = table[bag].float().mean(dim=0)
    return states
