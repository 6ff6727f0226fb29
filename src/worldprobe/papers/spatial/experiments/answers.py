"""Putting questions to the model, with or without interventions, and judging its answers by lexical match."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import pandas as pd
from torch import Tensor

from worldprobe.analysis import Jackknife
from worldprobe.core.dataset import Dataset
from worldprobe.core.sites import Intervention
from worldprobe.errors import InputError
from worldprobe.papers.spatial.experiments.conditions import (
    SpatialContext,
    flags,
    language_model,
    over_objects,
    world_of,
)
from worldprobe.papers.spatial.inputs.questions import is_answered, named_relation
from worldprobe.papers.spatial.inputs.relations import Relation
from worldprobe.subjects.abilities import GeneratesText

K = TypeVar("K", bound=Hashable)

_FEWEST_ANSWER_TOKENS = 5
# The parts of a question that can be changed, by the columns of their ends. "never" runs on through the answer.
_SPANS = {
    "word": ["word_start", "word_end"],
    "after": ["word_end", "question_start"],
    "question": ["question_start", "never"],
    "statement": ["word_start", "question_start"],
    "every": ["opening", "never"],
    "last": ["start", "end"],
    "onward": ["start", "never"],
}


@dataclass(frozen=True)
class Answers:
    """For each question, the model's words and the relation that they name, if any."""

    texts: list[str]
    named: list[str | None]
    jackknife: Jackknife

    def give(self, wanted: Iterable[str]) -> Tensor:
        return flags([named == one for named, one in zip(self.named, wanted, strict=True)])


def answer_tokens(subject: GeneratesText, relations: Sequence[Relation]) -> int:
    """Returns how many tokens to generate: enough for the longest phrase up to its word, and one more."""
    stems = [f" {relation.stem}" for relation in relations]
    return max(_FEWEST_ANSWER_TOKENS, 1 + subject.longest_phrase(stems))


def fits(context: SpatialContext, table: str) -> bool:
    """Whether the table's texts, with an answer, fit into the model's context."""
    subject = language_model(context)
    longest = max(context.dataset(table).inputs, key=len)
    try:
        next(subject.count_tokens([longest], answer_tokens(subject, world_of(context).relations)))
    except InputError:
        return False
    return True


def can_answer(context: SpatialContext) -> bool:
    try:
        language_model(context).require_head("")
    except InputError:
        return False
    return True


def _with_spans(rows: pd.DataFrame) -> Dataset:
    ends = rows.assign(opening=0, never=-1)
    spans = {name: ends[columns] for name, columns in _SPANS.items() if {*columns} <= {*ends}}
    return Dataset(rows["text"], spans=spans, rows=rows)


def continue_freely(
    context: SpatialContext, rows: pd.DataFrame, trials: Sequence[Sequence[Intervention]], tokens: int
) -> list[list[str]]:
    """For each trial, each row's next `tokens`, also past an answer."""
    return language_model(context).generate(_with_spans(rows), trials, tokens, None)


def ask(
    context: SpatialContext,
    rows: pd.DataFrame,
    trials: Mapping[K, Sequence[Intervention]],
    relations: Sequence[Relation] = (),
) -> dict[K, Answers]:
    """Ask `rows` under each trial's interventions, whose positions are the names of parts of a question."""
    relations = relations or world_of(context).relations
    subject = language_model(context)
    is_complete = partial(is_answered, relations=relations)
    jackknife = over_objects(rows)
    answers = subject.generate(_with_spans(rows), list(trials.values()), answer_tokens(subject, relations), is_complete)
    names = {text: named_relation(text, relations) for text in {text for texts in answers for text in texts}}
    return {
        key: Answers(texts, [names[text] for text in texts], jackknife)
        for key, texts in zip(trials, answers, strict=True)
    }
