"""Controls for a word that gives its own target away: the input embeddings of just the tokens in a span.

The history of all inputs holds those too, but among so many other numbers that a probe on it may fall behind layer 0.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from worldprobe.core.controls import Control
from worldprobe.core.dataset import Dataset
from worldprobe.core.subject import Subject
from worldprobe.store.activations import SiteName
from worldprobe.subjects.baselines import inputs_control
from worldprobe.subjects.contract import Batch
from worldprobe.subjects.features import Features, places_in
from worldprobe.subjects.language.subject import LanguageSubject
from worldprobe.subjects.language.weights import input_embeddings
from worldprobe.subjects.positions import READ, token_ranges


@runtime_checkable
class TextSubject(Protocol):
    """A Hugging Face model that reads texts."""

    sites: Sequence[SiteName]

    @property
    def module(self) -> Any: ...

    def encode(self, dataset: Dataset) -> Batch: ...

    def looks_ahead(self, site: SiteName) -> bool: ...


def span_controls(subject: Subject, datasets: Iterable[Dataset]) -> dict[str, Control]:
    """There are none unless the subject has a table of embeddings, and one of the `datasets` has named spans."""
    if not isinstance(subject, TextSubject):
        return {}
    spans = [
        subject.steps_at(data, name) for data in datasets if len(data.positions) > 1 for name in data.scanned_spans
    ]
    controls = {}
    if spans:
        controls["own token"] = _control("token", subject, _tokens_read, "a word's own embedding")
    if any(span is not None and span.sum(dim=1).max() > 1 for span in spans):
        controls["own span"] = _control("span", subject, _whole_span, "the embeddings of a span's tokens")
    return controls


def _control(name: str, subject: Subject, compute: Callable[..., Tensor], description: str) -> Control:
    features = Features(name, [name, subject.key], partial(compute, subject), subject)
    return inputs_control(features, description)


def _embedded(subject: TextSubject, dataset: Dataset) -> list[Tensor]:
    """Returns, for each row, the embeddings (tokens, d) of the tokens at which it is read."""
    texts = subject.encode(dataset).texts
    places = places_in(dataset)[1].tolist()
    table = (
        input_embeddings(subject.lm)
        if isinstance(subject, LanguageSubject)
        else subject.module.get_input_embeddings().weight
    )
    read = zip(places, token_ranges(texts, READ, dataset, subject.looks_ahead(subject.sites[0])), strict=True)
    return [table[list(texts[at].tokens[own.start : own.stop])].detach().float().cpu() for at, own in read]


def _tokens_read(subject: TextSubject, dataset: Dataset) -> Tensor:
    return torch.stack([own.mean(dim=0) for own in _embedded(subject, dataset)])


def _whole_span(subject: TextSubject, dataset: Dataset) -> Tensor:
    """Returns the embedding of the span's first token beside the mean of all, with shape (len(dataset), 2 d)."""
    return torch.stack([torch.cat([own[0], own.mean(dim=0)]) for own in _embedded(subject, dataset.replace(at="mean"))])
