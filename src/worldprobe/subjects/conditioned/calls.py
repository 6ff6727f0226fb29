"""`capture`, `score` and `generate`, under the interventions that are on."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from worldprobe.core.dataset import Dataset
from worldprobe.machine.progress import progress
from worldprobe.store.activations import Activations
from worldprobe.subjects.capturing import captured, dataset_to_read
from worldprobe.subjects.conditioned.contract import Conditioned, Query
from worldprobe.subjects.conditioned.interventions import active_edits, require_characters
from worldprobe.subjects.conditioned.reader import ConditionedReader
from worldprobe.subjects.contract import Batch
from worldprobe.subjects.language.interventions import interventions_key
from worldprobe.subjects.language.tokens import check_continuations, own_text, pictures_of
from worldprobe.subjects.visits import Edits, Visits


class _UnderInterventions(ConditionedReader):
    """The model under the interventions that are on, for a capture of `count` prompts."""

    def __init__(self, network: Conditioned, count: int) -> None:
        super().__init__(network)
        self._count = count

    @property
    def key(self) -> Any:
        active = self.network.active
        return [self.network.key, interventions_key(active), [one.spans for one in active]]

    def _standing_edits(self, batch: Batch, dataset: Dataset) -> Edits:
        return active_edits(self.network, batch, dataset.numbers.tolist(), self._count)


def capture(network: Conditioned, given: Any, layers: Any, at: Any, out: str | os.PathLike[str] | None) -> Activations:
    inputs = network.as_inputs(given)
    rows = pd.DataFrame({"text": [own_text(text) for text in inputs]})
    if any(pictures := ["; ".join(map(str, pictures_of(text))) for text in inputs]):
        rows["images"] = pictures
    sites = network.checked_sites(network.default_sites if layers is None else layers)
    dataset = dataset_to_read(inputs, rows, sites, "last" if at is None else at)
    for site in sites if dataset.spans and layers is not None else ():
        require_characters(site, network.info(site))
    return captured(_UnderInterventions(network, len(inputs)), dataset, out, network.method)


def _batches(network: Conditioned, questions: Sequence[Query], room: int, label: str) -> Iterator[tuple[Batch, Visits]]:
    with progress(label, len(questions)) as advance:
        for numbers in torch.arange(len(questions)).split(network.batch_size):
            batch = network.batch_of([questions[number] for number in numbers], room)
            visits = Visits(active_edits(network, batch, numbers.tolist(), len(questions)))
            yield visits.announced(batch), visits
            advance(len(numbers))


@torch.no_grad()
def score(network: Conditioned, given: Any, continuations: Sequence[str]) -> Tensor:
    inputs = network.as_inputs(given)
    totals = []
    questions = network.questions(inputs, check_continuations(continuations, len(inputs)))
    for batch, visits in _batches(network, questions, 0, "Scoring"):
        for question, logits in zip(batch.inputs, network.answer_logits(batch, visits.sites, visits), strict=True):
            totals.append(float(logits.log_softmax(dim=1)[range(len(logits)), question.answer].sum()))
        visits.require_complete()
    return torch.tensor(totals)


@torch.no_grad()
def generate(network: Conditioned, given: Any, most: int) -> list[str]:
    questions = network.questions(network.as_inputs(given), room=most)
    batches = _batches(network, questions, most, "Generating")
    return [text for batch, visits in batches for text in network.generate(batch, visits.sites, visits, most)]
