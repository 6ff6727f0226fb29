"""Putting questions to the model, with or without edits, and judging its answers by lexical match."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import pandas as pd
from torch import Tensor

from worldprobe.analysis.jackknife import Jackknife
from worldprobe.studies.spatial.study import Study, flags, over_objects
from worldprobe.studies.spatial.subjects import Edits
from worldprobe.worlds.questions import named_relation
from worldprobe.worlds.relations import Relation

K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class Answers:
    """For each question, the model's words and the relation that they name, if any."""

    texts: list[str]
    named: list[str | None]
    jackknife: Jackknife

    def give(self, wanted: Iterable[str]) -> Tensor:
        return flags([named == one for named, one in zip(self.named, wanted, strict=True)])


def sweep(
    study: Study, rows: pd.DataFrame, trials: Mapping[K, Sequence[Edits]], relations: Sequence[Relation] = ()
) -> dict[K, Answers]:
    """Ask `rows` under each trial's edits. They go in one call, so that trials share what comes before an edit."""
    relations, count, jackknife = relations or study.model.world.relations, len(rows), over_objects(rows)
    edits = [one for trial in trials.values() for one in trial]
    texts = study.subject.answer(rows.iloc[list(range(count)) * len(trials)], edits, relations)
    names = {text: named_relation(text, relations) for text in set(texts)}
    parts = {key: texts[number * count : (number + 1) * count] for number, key in enumerate(trials)}
    return {key: Answers(part, [names[text] for text in part], jackknife) for key, part in parts.items()}


def unedited(rows: pd.DataFrame) -> list[Edits]:
    return [()] * len(rows)


def ask(study: Study, rows: pd.DataFrame, relations: Sequence[Relation] = ()) -> Answers:
    return sweep(study, rows, {None: unedited(rows)}, relations)[None]
