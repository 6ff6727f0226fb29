"""What the study asks of the thing that it studies, and how a language model and its embeddings answer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import pandas as pd
import torch
from torch import Tensor

from worldprobe.language.generation import Prompt, continue_prompts, log_probabilities
from worldprobe.language.model import LanguageModel
from worldprobe.language.requests import ONWARD, Change, Edit
from worldprobe.language.tokens import Encoded, encode
from worldprobe.language.weights import logit_directions
from worldprobe.studies.readers import LanguageReader, bag_of_embeddings
from worldprobe.worlds.phrasing import is_unspaced
from worldprobe.worlds.questions import is_answered
from worldprobe.worlds.relations import Relation

States = Callable[[int], Tensor]
"""A layer's states (rows, d)."""

_FEWEST_ANSWER_TOKENS = 5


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


class LanguageSubject(LanguageReader):
    layered = True

    def read(self, name: str, rows: pd.DataFrame, layers: Sequence[int]) -> States:
        return self.capture(name, rows, layers).__getitem__

    def answer_tokens(self, relations: Sequence[Relation]) -> int:
        """What the longest phrase takes to reach the end of its word, and a little more."""
        stems = [f" {relation.phrase[: relation.word_start + len(relation.word)]}" for relation in relations]
        longest = max(map(len, self.lm.tokenizer(stems, add_special_tokens=False)["input_ids"]))
        return max(_FEWEST_ANSWER_TOKENS, longest + 1)

    def _prompts(self, texts: Sequence[str], edits: Sequence[Edits], room: int) -> list[Prompt]:
        distinct = list(dict.fromkeys(texts))
        encoded = dict(zip(distinct, encode(self.lm, distinct, room=room), strict=True))
        return [
            Prompt(encoded[text].tokens, tuple(_on_tokens(encoded[text], edit) for edit in its_edits))
            for text, its_edits in zip(texts, edits, strict=True)
        ]

    def answer(self, rows: pd.DataFrame, edits: Sequence[Edits], relations: Sequence[Relation]) -> list[str]:
        room = self.answer_tokens(relations)
        prompts = self._prompts(rows["text"].tolist(), edits, room)
        return continue_prompts(self.lm, prompts, room, partial(is_answered, relations=relations), "Asking")

    def loss(self, texts: Sequence[str], edits: Sequence[Edits]) -> Tensor:
        prompts = self._prompts(texts, edits, 0)
        scored = torch.tensor([len(prompt.tokens) - 1 for prompt in prompts])
        return -log_probabilities(self.lm, prompts, [1] * len(prompts)) / scored

    def output_directions(self, words: Sequence[str]) -> Tensor:
        # A word's first token is another after a space than at the start of a text.
        texts = zip(
            encode(self.lm, [word if is_unspaced(word) else f"is {word}" for word in words]), words, strict=True
        )
        tokens = [one.tokens[one.positions((len(one.text) - len(word), len(one.text))).start] for one, word in texts]
        return logit_directions(self.lm, tokens)


def _on_tokens(text: Encoded, edit: TextEdit) -> Edit:
    positions = text.positions((edit.start, edit.end or len(text.text)))
    return Edit(edit.layer, positions if edit.end else range(positions.start, ONWARD), edit.change)


class BagOfEmbeddings:
    layered = False

    def __init__(self, lm: LanguageModel) -> None:
        self._lm = lm

    def read(self, name: str, rows: pd.DataFrame, layers: Sequence[int]) -> States:
        states = bag_of_embeddings(self._lm, rows)
        return lambda layer: states
