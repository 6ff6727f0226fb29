"""What every experiment works from: the corpus as datasets, its controls, and the fits that experiments share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from worldprobe.analysis import Jackknife, RidgeSearch, best_class
from worldprobe.analysis.jackknife import Estimate
from worldprobe.core.context import Condition, Context
from worldprobe.core.controls import Control, standard_controls
from worldprobe.core.dataset import Dataset
from worldprobe.core.subject import Subject
from worldprobe.core.targets import Target
from worldprobe.papers.spatial.inputs.corpus import Corpus
from worldprobe.papers.spatial.inputs.relations import World
from worldprobe.subjects.abilities import GeneratesText

P = ParamSpec("P")
T = TypeVar("T")

# The claims are about the geometry of least-squares weights, which rescaling the units would change.
RIDGE = RidgeSearch(least_power=-4, refit=False, rescale=False, logistic=False)
# Tables that are read at every layer. The others are read at the study's layers.
_EVERY_LAYER = ("statements", "questions", "retold", "scenes", "primed")
# No verdict and none of the paper's tables needs these controls on these tables, so they are read on request.
_FURTHER = {
    "untrained": ("reworded", "retold", "scenes"),
    "antonyms": ("composed", "mentions", "reworded", "questions", "retold", "scenes"),
}


@dataclass(frozen=True)
class Setup:
    corpus: Corpus
    layers: Sequence[int]
    folds: Callable[[Subject], list["SpatialContext"]]  # For a subject, a context on each of the corpus's halves.

    @property
    def key(self) -> Any:
        return [self.corpus.world.key, asdict(self.corpus.preset), self.layers]


SpatialContext = Context[Setup]


def language_model(context: SpatialContext) -> GeneratesText:
    """The subject that the verdicts are about."""
    return context.model.subject


class Relations(Target):
    """A relation for each row. Its accuracy is also given on each of the `parts` (n,) of the rows."""

    def __init__(self, values: pd.Series, names: Sequence[str], parts: Mapping[str, pd.Series]) -> None:
        super().__init__(values, classes=names, columns=list(parts))
        self.parts = torch.stack([flags(part) for part in parts.values()], dim=1)

    @property
    def metric(self) -> str:
        """The relations are equally common."""
        return "accuracy"

    def merit(self, output: Tensor, validation: Tensor) -> Any:
        """Ranks probes by their accuracy, and equally accurate ones by their error."""
        return int((best_class(output) == self.codes)[validation].sum()), super().merit(output, validation)

    def scores(self, output: Tensor, test: Tensor, jackknife: Jackknife) -> dict[tuple[str | None, str], Estimate]:
        right = (best_class(output) == self.codes)[test]
        parts = zip(self.columns, self.parts[test].T, strict=True)
        jackknives = [(None, jackknife), *((name, jackknife.only(part)) for name, part in parts)]
        return {(name, "accuracy"): own.rate(right) for name, own in jackknives}


class Sentences(Dataset):
    """One of the corpus's tables, read over each row's characters `start` to `end`."""

    def __init__(self, corpus: Corpus, table: str, layers: Sequence[int] | None) -> None:
        rows = getattr(corpus, table)
        names = corpus.world.names
        truth = {}
        if table in ("statements", "last_words"):
            truth["all"] = Relations(rows["relation"], names, {name: rows["relation"] == name for name in names})
        elif table == "questions":
            truth["all"] = Relations(rows["side"], names, {role: rows["asked"] == role for role in ("first", "second")})
        super().__init__(
            rows["text"],
            truth,
            groups=rows[["scene"] if table in ("scenes", "primed") else ["first", "second"]],
            split=rows["split"],
            spans={"read": rows[["start", "end"]]},
            at="mean",
            sites=None if table in _EVERY_LAYER else layers,
            rows=rows,
            blocks=None,
        )
        self.table = table
        self.seed = corpus.seed


def controls(corpus: Corpus, layers: Sequence[int]) -> dict[str, Any]:
    def shallow(subject: Subject, dataset: Sentences) -> Sentences:
        """A control is read no deeper than the study's layers, and in scenes only where objects are named again."""
        if dataset.table == "scenes":
            return dataset.where(read=["still", "moved"]).replace(sites=layers)
        return dataset.replace(sites=[layer for layer in subject.sites_of(dataset) if int(layer) <= max(layers)])

    def untrained(subject: Subject, dataset: Sentences) -> Any:
        return None if dataset.table == "primed" else twin(subject, shallow(subject, dataset))

    def embeddings(subject: Subject, dataset: Sentences) -> Any:
        """It is shown at every layer."""
        dataset = shallow(subject, dataset) if dataset.table == "scenes" else dataset
        return subject.embeddings(), dataset.replace(sites=subject.sites_of(dataset))

    def antonyms(subject: Subject, dataset: Sentences) -> Any:
        if corpus.antonyms is None or dataset.table == "primed":
            return None
        if dataset.table == "reworded" and not corpus.antonyms.world.wordings:
            return None
        return subject, shallow(subject, Sentences(corpus.antonyms, dataset.table, layers))

    twin = standard_controls()["untrained"]
    return {
        "untrained": Control(untrained, "twin"),
        "embeddings": Control(embeddings, "inputs", "the input words alone"),
        "antonyms": Control(antonyms, None),
        "shuffled": Control(_shuffled, "null", "shuffled labels"),
    }


def conditions_on(context: SpatialContext, table: str, further: bool = False) -> list[Condition]:
    """Returns the conditions that are read on this table by default, or with `further`, those read on request."""
    return [one for one in context.conditions if (table in _FURTHER.get(one.name, ())) == further]


def _shuffled(subject: Subject, dataset: Dataset) -> Any:
    """Rows trade states only with their like, so that splits stay apart and only the truth is lost."""
    draw = np.random.default_rng(dataset.seed)
    order = np.arange(len(dataset))
    alike = [column for column in ("split", "read", "vocabulary", "wording", "telling") if column in dataset.rows]
    for members in dataset.rows.groupby(alike).indices.values():
        order[members] = draw.permutation(members)
    return subject, dataset.replace(permutation=torch.from_numpy(order))


def corpus_of(context: SpatialContext, condition: Condition) -> Corpus:
    corpus = context.shared.corpus
    return corpus.antonyms if corpus.antonyms and condition.name == "antonyms" else corpus


def world_of(context: SpatialContext, condition: Condition | None = None) -> World:
    """Returns the world that the condition reads, by default the model's. The antonyms have other words in theirs."""
    return corpus_of(context, condition or context.model).world


def flags(values: Any) -> Tensor:
    """A column of booleans as a tensor."""
    return torch.from_numpy(np.array(values, dtype=bool))


def codes(values: Iterable[str], names: Sequence[str]) -> Tensor:
    numbers = {name: number for number, name in enumerate(names)}
    return torch.tensor([numbers[value] for value in values])


def opposites(world: World) -> Tensor:
    """Returns the index of each relation's opposite, with shape (relations,)."""
    return codes((world.opposite(relation).name for relation in world.relations), world.names)


def over_objects(rows: pd.DataFrame) -> Jackknife:
    return Jackknife.over(rows["first"].tolist(), rows["second"].tolist())


def remembered(work: Callable[Concatenate[SpatialContext, P], T]) -> Callable[Concatenate[SpatialContext, P], T]:
    """Caches `work` in the context, so that experiments share their fits. Pass its arguments by position."""

    @wraps(work)
    def recall(context: SpatialContext, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return context.once(lambda: work(context, *args, **kwargs), (work, args))

    return recall


def per_layer(
    work: Callable[[SpatialContext, Condition, int], T],
) -> Callable[[SpatialContext, Condition, int], T]:
    """Like `remembered`, but for the embeddings, whose layers are all alike, the work is done only once."""
    recall = remembered(work)
    return lambda context, condition, layer: recall(
        context, condition, context.shared.layers[0] if condition.role == "inputs" else layer
    )
