"""Controls, and the roles by which claims find them. A control's name decides nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

import torch

from worldprobe.analysis.seeds import derive_seed
from worldprobe.core.dataset import Dataset
from worldprobe.core.steps import Steps
from worldprobe.core.subject import Subject
from worldprobe.errors import InputError, checked_count, require_known

Controlled = tuple[Subject, Dataset] | None
ControlFunction = Callable[[Subject, Any], Controlled]  # A study may have its own kind of dataset.
Role = Literal["twin", "inputs", "outputs", "null"]

_MOST_TWINS = 100


@dataclass(frozen=True)
class Control:
    """A `function` from a subject and a dataset to another such pair, or to None where it cannot apply.

    Its `role` says which claim must lead it: `learned` for "twin", `beyond_inputs` for "inputs", `beyond_output` for
    "outputs", and `decodable` for "null". With None it is only measured. `description` stands for it in sentences.

    Examples:
        >>> def reversed_rows(subject, dataset):
        ...     return subject, dataset.replace(truth={"position": Y.flip(0)})
        >>> controls = wp.standard_controls() | {"reversed": wp.Control(reversed_rows, "null", "reversed labels")}
    """

    function: ControlFunction
    role: Role | None
    description: str | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError(f"The control is a {type(self.function).__name__}. Give a function of (subject, dataset).")
        require_known("role", self.role, [*get_args(Role), None])

    def __call__(self, subject: Subject, dataset: Dataset) -> Controlled:
        return self.function(subject, dataset)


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
        order = torch.arange(len(dataset))
        generator = torch.Generator().manual_seed(dataset.seed)
        for split in (dataset.train & target.known, dataset.validation & target.known):
            order[split] = order[split][torch.randperm(int(split.sum()), generator=generator)]
        truth[name] = target.take(order)
    return subject, dataset.replace(truth=truth)


def standard_controls(twins: int = 1) -> dict[str, Control]:
    """So many untrained `twins`, the input embeddings, the inputs so far, the outputs, and shuffled labels.

    Examples:
        >>> study = wp.Study("room", data, controls=wp.standard_controls(twins=3))
    """
    numbers = range(2, checked_count("twins", twins, most=_MOST_TWINS) + 1)
    return {
        "untrained": Control(untrained, "twin"),
        **{f"untrained {number}": Control(partial(untrained, number=number), "twin") for number in numbers},
        "embeddings": Control(embeddings, "inputs", "the input embeddings alone"),
        "inputs": Control(inputs, "inputs", "the inputs so far"),
        "outputs": Control(outputs, "outputs", "the outputs"),
        "shuffled": Control(shuffled, "null", "shuffled labels"),
    }
