"""A control is a function from a subject and a dataset to another such pair, or to None where it cannot apply."""

from collections.abc import Callable

import torch

from worldprobe.core.dataset import Dataset
from worldprobe.core.subject import Subject

Controlled = tuple[Subject, Dataset] | None
Control = Callable[[Subject, Dataset], Controlled]


def untrained(subject: Subject, dataset: Dataset) -> Controlled:
    twin = subject.untrained(dataset.seed)
    return None if twin is None else (twin, dataset)


def embeddings(subject: Subject, dataset: Dataset) -> Controlled:
    inputs = subject.embeddings()
    return None if inputs is None else (inputs, dataset.replace(sites=None))


def shuffled(subject: Subject, dataset: Dataset) -> Controlled:
    """The labels that a probe is fitted on, permuted within their split. The test rows keep their own."""
    truth = {}
    for name, target in dataset.truth.items():
        order, generator = torch.arange(len(dataset)), torch.Generator().manual_seed(dataset.seed)
        for split in (dataset.train & target.known, dataset.validation & target.known):
            order[split] = order[split][torch.randperm(int(split.sum()), generator=generator)]
        truth[name] = target.take(order)
    return subject, dataset.replace(truth=truth)


def standard_controls() -> dict[str, Control]:
    """The subject's untrained twin, its input embeddings alone, and shuffled labels."""
    return {"untrained": untrained, "embeddings": embeddings, "shuffled": shuffled}
