"""A language model on datasets whose steps are its tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from worldprobe.core.dataset import Dataset
from worldprobe.core.steps import Steps
from worldprobe.subjects.features import STEPS_TOLD_APART, history, places_in
from worldprobe.subjects.language.checking import make_runner, tree_fault
from worldprobe.subjects.language.generation import Prompt
from worldprobe.subjects.language.model import LanguageModel
from worldprobe.subjects.language.requests import Request
from worldprobe.subjects.language.tokens import encode
from worldprobe.subjects.language.weights import input_embeddings

Tokens = tuple[int, ...]


def tokens_read(lm: LanguageModel, dataset: Dataset) -> tuple[list[Tokens], Tensor, Tensor]:
    """Each example's tokens, each row's example (m,), and the last token (m,) that the row reads."""
    examples, place, step = places_in(dataset)
    texts = list(encode(lm, examples.inputs))
    if not isinstance(dataset.inputs, Steps):
        spans = dataset.spans.get("read", [None] * len(texts))
        stops = [
            len(text.tokens) if span is None else text.positions(tuple(span)).stop
            for text, span in zip(texts, spans, strict=True)
        ]
        step = torch.tensor(stops) - 1
    assert step is not None
    return [text.tokens for text in texts], place, step


def read_steps(lm: LanguageModel, dataset: Dataset, layers: Sequence[int]) -> dict[int, Tensor]:
    """(len(dataset), d) for each layer."""
    tokens, place, step = tokens_read(lm, dataset)
    order = sorted(range(len(dataset)), key=[(tokens[at], at) for at in place.tolist()].__getitem__)
    reads: dict[int, list[range]] = {}
    for at, position in zip(place[order].tolist(), step[order].tolist(), strict=True):
        reads.setdefault(at, []).append(range(position, position + 1))
    requests = [Request(tokens[at], tuple(own)) for at, own in reads.items()]
    runner = make_runner(lm, layers, (), tree_fault(lm, max(map(len, tokens))) is None)
    back = torch.tensor(order).argsort()
    return {int(layer): states[back] for layer, states in runner.read(requests).items()}


def embeddings_so_far(lm: LanguageModel, dataset: Dataset) -> Tensor:
    """The history of the input embeddings, up to the token that each row reads."""
    tokens, place, step = tokens_read(lm, dataset)
    padded = torch.nn.utils.rnn.pad_sequence([torch.tensor(own) for own in tokens], batch_first=True, padding_value=-1)
    table = input_embeddings(lm)
    return history(
        table[padded.clamp_min(0).to(table.device)].float().cpu(), padded >= 0, place, step, STEPS_TOLD_APART
    )


def every_logit(lm: LanguageModel, prompts: Sequence[Prompt], steps: int) -> Tensor:
    """After each token of each prompt: (len(prompts), steps, vocabulary), with zeros at padding."""
    layers = {edit.layer for prompt in prompts for edit in prompt.edits}
    tree = tree_fault(lm, max(len(prompt.tokens) for prompt in prompts)) is None
    runner = make_runner(lm, [lm.depth], layers, tree)
    requests = [
        Request(tokens, tuple(range(at, at + 1) for at in range(len(tokens))), edits) for tokens, edits in prompts
    ]
    logits = runner.logits(runner.read(requests)[lm.depth]).float().cpu()
    real = torch.arange(steps) < torch.tensor([len(prompt.tokens) for prompt in prompts])[:, None]
    return logits.new_zeros(len(prompts), steps, logits.shape[1]).index_put_((real,), logits)


def own_next_logits(lm: LanguageModel, dataset: Dataset) -> Tensor:
    """(len(dataset), vocabulary), from whole passes, for a model whose head reads more than its last layer."""
    tokens, place, step = tokens_read(lm, dataset)
    passes = [lm._blocks.own_logits(torch.tensor([own]))[0].float().cpu() for own in tokens]
    return torch.stack([passes[at][position] for at, position in zip(place.tolist(), step.tolist(), strict=True)])
