"""Reading a language model at the tokens that a dataset's rows stand for."""

from collections.abc import Sequence

import torch
from torch import Tensor

from worldprobe.core.dataset import Dataset
from worldprobe.store.activations import SiteName
from worldprobe.subjects.features import STEPS_TOLD_APART, history, places_in
from worldprobe.subjects.language.checking import make_runner, tree_fault
from worldprobe.subjects.language.model import LanguageModel
from worldprobe.subjects.language.network import by_step
from worldprobe.subjects.language.requests import Prompt, Request, Runner
from worldprobe.subjects.language.tokens import encode
from worldprobe.subjects.language.unedited import UneditedPasses
from worldprobe.subjects.language.weights import input_embeddings
from worldprobe.subjects.positions import READ, token_ranges

Tokens = tuple[int, ...]


def last_tokens_read(lm: LanguageModel, dataset: Dataset) -> tuple[list[Tokens], Tensor, Tensor]:
    """Each example's tokens, each row's example (m,), and the last token (m,) that the row reads."""
    examples, place, _ = places_in(dataset)
    texts = list(encode(lm, examples.inputs))
    last = [tokens[-1] for tokens in token_ranges(texts, READ, dataset.replace(at="last"))]
    return [text.tokens for text in texts], place, torch.tensor(last)


def read_prompts(
    lm: LanguageModel,
    prompts: Sequence[Prompt],
    reads: Sequence[tuple[int, range]],
    sites: Sequence[SiteName],
    may_use_tree: bool = True,
    unedited: UneditedPasses | None = None,
) -> tuple[Runner, dict[SiteName, Tensor]]:
    """For each site (len(reads), d), with the runner that computed it. A read is a prompt's number and its tokens."""
    rows: dict[int, list[int]] = {}
    for row, (number, _) in enumerate(reads):
        rows.setdefault(number, []).append(row)
    order = sorted(rows, key=lambda number: prompts[number].tokens)
    requests = [
        Request(prompts[number].tokens, tuple(reads[row][1] for row in rows[number]), prompts[number].edits)
        for number in order
    ]
    tree = may_use_tree and tree_fault(lm, max(len(prompt.tokens) for prompt in prompts)) is None
    runner = make_runner(lm, sites, {edit.layer for prompt in prompts for edit in prompt.edits}, tree)
    if unedited is not None:
        unedited.lend(runner, (request.tokens for request in requests))
    back = torch.tensor([row for number in order for row in rows[number]]).argsort()
    return runner, {site: states[back] for site, states in runner.read(requests).items()}


def embeddings_so_far(lm: LanguageModel, dataset: Dataset) -> Tensor:
    """The history of the input embeddings, up to the token that each row reads."""
    return embedding_history(lm, *last_tokens_read(lm, dataset))


def embedding_history(lm: LanguageModel, tokens: Sequence[Tokens], place: Tensor, step: Tensor) -> Tensor:
    """(m, k), for the texts `place` (m,) among the `tokens`, each up to its `step` (m,)."""
    padded = torch.nn.utils.rnn.pad_sequence([torch.tensor(own) for own in tokens], batch_first=True, padding_value=-1)
    table = input_embeddings(lm)
    # A picture's placeholder may have no embedding.
    embedded = table[padded.clamp(0, len(table) - 1).to(table.device)].float().cpu()
    return history(embedded, padded >= 0, place, step, STEPS_TOLD_APART)


def every_logit(lm: LanguageModel, prompts: Sequence[Prompt], steps: int, unedited: UneditedPasses | None) -> Tensor:
    """After each token of each prompt: (len(prompts), steps, vocabulary), with zeros at padding."""
    lengths = [len(prompt.tokens) for prompt in prompts]
    reads = [(number, range(at, at + 1)) for number, length in enumerate(lengths) for at in range(length)]
    runner, states = read_prompts(lm, prompts, reads, [lm.depth], unedited=unedited)
    return by_step(runner.logits(states[lm.depth]).float(), lengths, steps)


def own_next_logits(lm: LanguageModel, dataset: Dataset) -> Tensor:
    """(len(dataset), vocabulary), from whole passes, for a model whose head reads more than its last layer."""
    tokens, place, step = last_tokens_read(lm, dataset)
    passes = [lm._blocks.own_logits(torch.tensor([own]))[0].float().cpu() for own in tokens]
    return torch.stack([passes[at][position] for at, position in zip(place.tolist(), step.tolist(), strict=True)])
