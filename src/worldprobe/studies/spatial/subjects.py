"""What the study asks of the thing that it studies, and how a language model and its embeddings answer."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, Protocol

import pandas as pd
import torch
from torch import Tensor

from worldprobe.language.capture import Capture
from worldprobe.language.generation import Prompt, continue_prompts, log_probabilities
from worldprobe.language.model import LanguageModel, fingerprint
from worldprobe.language.requests import ONWARD, Change, Edit
from worldprobe.language.tokens import Encoded, encode
from worldprobe.worlds.questions import is_answered
from worldprobe.worlds.relations import Relation

States = Callable[[int], Tensor]
"""A layer's states (rows, d)."""

# "to the left" is the longest that an answer takes to name its relation, in three words.
ANSWER_TOKENS = 5


class TextEdit(NamedTuple):
    """Changes the tokens of the characters from `start` to `end`. With no end, generated tokens are changed too."""

    layer: int
    start: int
    end: int | None
    change: Change


Edits = tuple[TextEdit, ...]


class Reader(Protocol):
    layered: bool  # False where every layer gives the same states.

    def read(self, name: str, rows: pd.DataFrame, layers: Sequence[int]) -> States:
        """The states at each row's characters `start` to `end`."""


class Subject(Reader, Protocol):
    depth: int

    def answer(self, rows: pd.DataFrame, edits: Sequence[Edits], relations: Sequence[Relation]) -> list[str]:
        """Each row's text continued, under its edits, until it names one of the relations."""

    def loss(self, texts: Sequence[str], edits: Sequence[Edits]) -> Tensor:
        """Nats for each token, averaged over each text: (len(texts),)."""

    def output_directions(self, words: Sequence[str]) -> Tensor:
        """The direction that raises each word's logit: (len(words), d)."""


class LanguageSubject:
    """A language model, made when it is first needed. Its captures are kept under `store`."""

    layered = True

    def __init__(self, make: Callable[[], LanguageModel], depth: int, store: Path, weights: str | None = None) -> None:
        self._make, self.depth, self._store, self._weights = make, depth, store, weights

    @cached_property
    def lm(self) -> LanguageModel:
        return self._make()

    def read(self, name: str, rows: pd.DataFrame, layers: Sequence[int]) -> States:
        self._weights = self._weights or fingerprint(self.lm)
        job = Capture(self.lm, rows, layers, "span")
        key = job.key(self._weights)
        return job.stored(self._store / f"{name}-{key[:8]}", key, f"Reading {name}").__getitem__

    def _prompts(self, texts: Sequence[str], edits: Sequence[Edits], room: int) -> list[Prompt]:
        distinct = list(dict.fromkeys(texts))
        encoded = dict(zip(distinct, encode(self.lm, distinct, room=room), strict=True))
        return [
            Prompt(encoded[text].tokens, tuple(_on_tokens(encoded[text], edit) for edit in its_edits))
            for text, its_edits in zip(texts, edits, strict=True)
        ]

    def answer(self, rows: pd.DataFrame, edits: Sequence[Edits], relations: Sequence[Relation]) -> list[str]:
        prompts = self._prompts(rows["text"].tolist(), edits, ANSWER_TOKENS)
        return continue_prompts(self.lm, prompts, ANSWER_TOKENS, partial(is_answered, relations=relations), "Asking")

    def loss(self, texts: Sequence[str], edits: Sequence[Edits]) -> Tensor:
        prompts = self._prompts(texts, edits, 0)
        scored = torch.tensor([len(prompt.tokens) - 1 for prompt in prompts])
        return -log_probabilities(self.lm, prompts, [1] * len(prompts)) / scored

    def output_directions(self, words: Sequence[str]) -> Tensor:
        texts = encode(self.lm, [f"is {word}" for word in words])
        tokens = [text.tokens[text.positions((len("is "), len(text.text))).start] for text in texts]
        head = self.lm.model.get_output_embeddings().weight.detach()
        return (head[tokens].float() - head.mean(dim=0, dtype=torch.float32)).cpu()


def _on_tokens(text: Encoded, edit: TextEdit) -> Edit:
    positions = text.positions((edit.start, edit.end or len(text.text)))
    return Edit(edit.layer, positions if edit.end else range(positions.start, ONWARD), edit.change)


class BagOfEmbeddings:
    """The mean input embedding of all tokens up to the one that is read: the words, without their order."""

    layered = False

    def __init__(self, lm: LanguageModel) -> None:
        self._lm = lm

    def read(self, name: str, rows: pd.DataFrame, layers: Sequence[int]) -> States:
        table = self._lm.model.get_input_embeddings().weight.detach()
        texts = zip(encode(self._lm, rows["text"].tolist()), rows["start"], rows["end"], strict=True)
        # Sorted, so that the same words in another order give the very same sum.
        bags = [sorted(text.tokens[: text.positions((start, end)).stop]) for text, start, end in texts]
        states = torch.stack([table[bag].float().mean(dim=0) for bag in bags]).cpu()
        return lambda layer: states
