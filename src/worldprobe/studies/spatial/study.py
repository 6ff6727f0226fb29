"""What every experiment works from: the model and its controls, and the states that they give."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Jackknife
from worldprobe.studies.spatial.corpus import Corpus
from worldprobe.studies.spatial.subjects import Reader, States, Subject
from worldprobe.worlds.relations import World

P = ParamSpec("P")
T = TypeVar("T")

# Tables that are read at every layer. The others are read at the study's layers.
EVERY_LAYER = ("statements", "questions", "retold")


@dataclass(frozen=True, eq=False)
class Condition:
    """The model, or a control: the same experiment on another reader or world, or with its labels shuffled."""

    name: str
    reader: Reader
    corpus: Corpus
    shuffled: bool = False

    @property
    def world(self) -> World:
        return self.corpus.world


def controls(model: Subject, untrained: Reader, embeddings: Reader, corpus: Corpus) -> list[Condition]:
    return [
        Condition("untrained", untrained, corpus),
        Condition("embeddings", embeddings, corpus),
        *([Condition("antonyms", model, corpus.antonyms)] if corpus.antonyms else []),
        Condition("shuffled", model, corpus, shuffled=True),
    ]


def flags(values: Any) -> Tensor:
    """A column of booleans as a tensor."""
    return torch.from_numpy(np.array(values, dtype=bool))


def codes(values: Iterable[str], names: Sequence[str]) -> Tensor:
    numbers = {name: number for number, name in enumerate(names)}
    return torch.tensor([numbers[value] for value in values])


def over_objects(rows: pd.DataFrame) -> Jackknife:
    return Jackknife.over(rows["first"].tolist(), rows["second"].tolist())


@dataclass(frozen=True, eq=False)
class Reading:
    """A table, and its `states` (len(rows), d) at a layer."""

    rows: pd.DataFrame
    states: States

    def where(self, **values: str | Sequence[str]) -> "Reading":
        chosen = torch.ones(len(self.rows), dtype=torch.bool)
        for column, wanted in values.items():
            chosen &= flags(self.rows[column].isin([wanted] if isinstance(wanted, str) else wanted))
        return Reading(self.rows[chosen.numpy()].reset_index(drop=True), lambda layer: self.states(layer)[chosen])

    @cached_property
    def train(self) -> Tensor:
        return flags(self.rows["split"] == "train")

    @cached_property
    def validation(self) -> Tensor:
        return flags(self.rows["split"] == "validation")

    @cached_property
    def test(self) -> Tensor:
        return flags(self.rows["split"] == "test")

    @cached_property
    def jackknife(self) -> Jackknife:
        """Over the test rows."""
        return over_objects(self.rows[self.test.numpy()])


@dataclass(eq=False)
class Study:
    subject: Subject
    corpus: Corpus
    controls: Sequence[Condition]
    layers: Sequence[int]
    memory: dict[Hashable, Any] = field(default_factory=dict)

    @cached_property
    def model(self) -> Condition:
        return Condition("model", self.subject, self.corpus)

    @property
    def conditions(self) -> list[Condition]:
        return [self.model, *self.controls]

    @property
    def every_layer(self) -> range:
        return range(self.subject.depth + 1)

    @property
    def seed(self) -> int:
        return self.corpus.seed

    def control(self, name: str) -> Condition:
        return next(condition for condition in self.controls if condition.name == name)


def remembered(
    work: Callable[Concatenate[Study, Condition, P], T],
) -> Callable[Concatenate[Study, Condition, P], T]:
    """Experiments share their fits. Pass arguments by position."""

    @wraps(work)
    def recall(study: Study, condition: Condition, /, *args: P.args, **kwargs: P.kwargs) -> T:
        key = (work, condition, args, tuple(kwargs.items()))
        if key not in study.memory:
            study.memory[key] = work(study, condition, *args, **kwargs)
        return study.memory[key]

    return recall


def per_layer(work: Callable[[Study, Condition, int], T]) -> Callable[[Study, Condition, int], T]:
    """Remembered, and done only once where all layers are alike."""
    recall = remembered(work)
    return lambda study, condition, layer: recall(
        study, condition, layer if condition.reader.layered else study.layers[0]
    )


@remembered
def read(study: Study, condition: Condition, table: str) -> Reading:
    """One of the corpus's tables, by name."""
    if condition.shuffled:
        true = read(study, study.model, table)
        order = _shuffled_order(true.rows, study.seed)
        return Reading(true.rows, lambda layer: true.states(layer)[order])
    rows = getattr(condition.corpus, table)
    layers = study.every_layer if table in EVERY_LAYER else study.layers
    return Reading(rows, condition.reader.read(f"{condition.name}-{table}", rows, layers))


def _shuffled_order(rows: pd.DataFrame, seed: int) -> Tensor:
    """Rows trade places only with their like, so that splits stay apart and only the truth is lost."""
    draw, order = np.random.default_rng(seed), np.arange(len(rows))
    alike = [column for column in ("split", "read", "vocabulary", "wording", "telling") if column in rows]
    for members in rows.groupby(alike).indices.values():
        order[members] = draw.permutation(members)
    return torch.from_numpy(order)
