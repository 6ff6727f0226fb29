"""A control is a function from a subject and a dataset to another such pair, or to None where it cannot apply."""

from collections.abc import Callable
from functools import partial

import torch

from worldprobe.analysis.seeds import derive_seed
from worldprobe.core.dataset import Dataset
from worldprobe.core.steps import Steps
from worldprobe.core.subject import Subject
from worldprobe.errors import InputError, checked_count

Controlled = tuple[Subject, Dataset] | None
Control = Callable[[Subject, Dataset], Controlled]


class NoTwin(InputError):
    """No network can be drawn that is known to lack the training. The message says why, in whole sentences."""


def untrained(subject: Subject, dataset: Dataset, number: int = 1) -> Controlled:
    twin = subject.untrained(dataset.seed if number == 1 else derive_seed(dataset.seed, "twin", number))
    return None if twin is None else (twin, dataset)


def _without_layers(features: Subject | None, dataset: Dataset) -> Controlled:
    return None if features is None else (features, dataset.replace(sites=None))


def embeddings(subject: Subject, dataset: Dataset) -> Controlled:
    """A bag of words stands for a whole text, and not for each step of it."""
    return None if isinstance(dataset.inputs, Steps) else _without_layers(subject.embeddings(), dataset)


def inputs(subject: Subject, dataset: Dataset) -> Controlled:
    return _without_layers(subject.history(), dataset)


def outputs(subject: Subject, dataset: Dataset) -> Controlled:
    return _without_layers(subject.outputs(), dataset)


def shuffled(subject: Subject, dataset: Dataset) -> Controlled:
    """The labels that a probe is fitted on, permuted within their split. The test rows keep their own."""
    truth = {}
    for name, target in dataset.truth.items():
        order, generator = torch.arange(len(dataset)), torch.Generator().manual_seed(dataset.seed)
        for split in (dataset.train & target.known, dataset.validation & target.known):
            order[split] = order[split][torch.randperm(int(split.sum()), generator=generator)]
        truth[name] = target.take(order)
    return subject, dataset.replace(truth=truth)


def standard_controls(twins: int = 1) -> dict[str, Control]:
    """So many untrained `twins`, the input embeddings, the inputs so far, the outputs, and shuffled labels.

    Examples:
        >>> study = wp.Study("room", data, controls=wp.standard_controls(twins=3))
    """
    numbers = range(2, checked_count("twins", twins) + 1)
    further: dict[str, Control] = {f"untrained {number}": partial(untrained, number=number) for number in numbers}
    others: dict[str, Control] = {"embeddings": embeddings, "inputs": inputs, "outputs": outputs, "shuffled": shuffled}
    return {"untrained": untrained} | further | others
