"""A language model's input embeddings and its logits, as controls."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from worldprobe.analysis.streaming import only
from worldprobe.core.costs import Costs
from worldprobe.core.dataset import Dataset
from worldprobe.core.subject import Subject
from worldprobe.store.activations import Activations, in_memory
from worldprobe.subjects.features import STEPS_TOLD_APART, Features, history, places_in, with_softmax
from worldprobe.subjects.language.checking import tree_fault
from worldprobe.subjects.language.model import LanguageModel
from worldprobe.subjects.language.tokens import Tokens, encode
from worldprobe.subjects.language.weights import input_embeddings
from worldprobe.subjects.positions import READ, token_ranges

if TYPE_CHECKING:
    from worldprobe.subjects.language.subject import LanguageSubject


def _last_tokens_read(lm: LanguageModel, dataset: Dataset) -> tuple[list[Tokens], Tensor, Tensor]:
    """Returns each example's tokens, each row's example (m,), and the position (m,) of the last token that it reads."""
    examples, place, _ = places_in(dataset)
    texts = list(encode(lm, examples.inputs))
    last = [tokens[-1] for tokens in token_ranges(texts, READ, dataset.replace(at="last"))]
    return [text.tokens for text in texts], place, torch.tensor(last)


def embeddings_so_far(lm: LanguageModel, dataset: Dataset) -> Tensor:
    """Returns the `history` (len(dataset), k) of the input embeddings, up to the token that each row reads."""
    return embedding_history(lm, *_last_tokens_read(lm, dataset))


def embedding_history(lm: LanguageModel, tokens: Sequence[Tokens], place: Tensor, step: Tensor) -> Tensor:
    """Returns the `history` (m, k) of the texts `place` (m,) among the `tokens`, each up to its `step` (m,)."""
    padded = torch.nn.utils.rnn.pad_sequence([torch.tensor(own) for own in tokens], batch_first=True, padding_value=-1)
    table = input_embeddings(lm)
    # A picture's placeholder may have no embedding.
    embedded = table[padded.clamp(0, len(table) - 1).to(table.device)].float().cpu()
    return history(embedded, padded >= 0, place, step, STEPS_TOLD_APART)


class BagOfEmbeddings(Subject):
    """The mean input embedding of all tokens up to the end of what is read: the words, without their order.

    The bag belongs to no layer, and gives the same rows at any layer that is asked for.
    """

    key = "embeddings"
    sites = (0,)

    def __init__(self, model: "LanguageSubject") -> None:
        self._model = model

    def capture(self, dataset: Dataset, prefix: Path) -> Activations:
        table = input_embeddings(self._model.lm)
        states = torch.empty(len(dataset), table.shape[1])
        texts, place, last = _last_tokens_read(self._model.lm, dataset)
        for row, (example, end) in enumerate(zip(place.tolist(), last.tolist(), strict=True)):
            # The tokens are sorted, so that the same words in another order give the very same sum.
            states[row] = table[sorted(texts[example][: end + 1])].float().mean(dim=0)
        return in_memory(dataset.rows, dict.fromkeys(dataset.sites or self.sites, states), "bag", layered=False)

    def costs(self, dataset: Dataset) -> Costs:
        return Costs()


class NextTokens(Features):
    """The logits at the token that is read. They are computed from the last layer as it is stored."""

    def __init__(self, model: "LanguageSubject") -> None:
        super().__init__("outputs", "outputs", self._with_answers, model)
        self._language = model

    def capture(self, dataset: Dataset, prefix: Path) -> Activations:
        model = self._language
        self._dataset = dataset
        self._states = model.last_layer(dataset, prefix.with_name(f"{prefix.name}-last-layer")).stream(model.depth)
        self.key = ["outputs", model.key, *model.long_answers.key]
        return super().capture(dataset, prefix)

    def costs(self, dataset: Dataset) -> Costs:
        """The work is the head's, and half as much again for the softmax and for narrowing the two."""
        shape = self._language.shape
        return Costs(3 * shape.vocabulary * shape.width * len(dataset)) + super().costs(dataset)

    def _with_answers(self, dataset: Dataset) -> Tensor:
        """A loss on answers of several tokens reads more than the next token's logits."""
        answers = [with_softmax(self._language.run(dataset).answers).cpu()] if self._language.long_answers else []
        return torch.cat([self._logits(dataset), *answers], dim=1)

    def _logits(self, dataset: Dataset) -> Tensor:
        lm = self._language.lm
        if lm._head_error:
            return with_softmax(_logits_of_whole_passes(lm, dataset))
        states = self._stored_states(self._dataset._places_of(dataset))
        return with_softmax(lm._blocks.logits(states, skip_blocks=tree_fault(lm, 1) is None)).cpu()

    def _stored_states(self, rows: Tensor) -> Tensor:
        """Returns the last layer (m, d) of these `rows` (m,), in their order. The store has an order of its own."""
        wanted = torch.zeros(len(self._dataset), dtype=torch.bool).index_fill_(0, rows, True)
        numbers, states = (torch.cat(part) for part in zip(*only(self._states, wanted)(), strict=True))
        by_number = states[numbers.argsort()]
        ranks = rows.argsort().argsort()
        return by_number[ranks]


def _logits_of_whole_passes(lm: LanguageModel, dataset: Dataset) -> Tensor:
    """Returns the logits (len(dataset), vocabulary) of a model whose head reads more than its last layer."""
    tokens, place, step = _last_tokens_read(lm, dataset)
    passes = [lm._blocks.own_logits(torch.tensor([own]))[0].float().cpu() for own in tokens]
    return torch.stack([passes[at][position] for at, position in zip(place.tolist(), step.tolist(), strict=True)])
