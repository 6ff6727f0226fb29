"""A DataFrame or a Hugging Face dataset as the examples of `examine`. Its other arguments may then name columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from worldprobe.core.answer_loss import AnswerLoss
from worldprobe.core.dataset import WAYS_TO_READ
from worldprobe.core.targets import Target
from worldprobe.core.templates import Template, answers_after, column_of, slot_text
from worldprobe.errors import InputError, as_list, listed, require_known

_SECONDS_A_YEAR = 365.2425 * 86_400
# The columns that go with the texts, to a vision-language model and to an encoder-decoder.
_BESIDE_TEXTS = ("images", "decoder_text")


@dataclass
class GivenTable:
    """A user's table. It remembers the columns that were `taken`, since by default the others are the inputs."""

    table: Any
    names: list[Any]
    taken: set[Any] = field(default_factory=set)

    @classmethod
    def of(cls, table: Any) -> "GivenTable":
        if not isinstance(table, pd.DataFrame) and not hasattr(table, "column_names"):
            if not isinstance(table, Mapping):
                raise InputError(
                    f"`text`, `template` and `answer` name columns, and the inputs are a {type(table).__name__}. Give "
                    "a DataFrame, a Hugging Face dataset, or a dict of columns."
                )
            if len({len(as_list(column)) for column in table.values()}) != 1:
                raise InputError("The columns differ in length. Give each a value for every example.")
            return cls(table, list(table))
        names = table.columns.tolist() if isinstance(table, pd.DataFrame) else table.column_names
        if isinstance(names, Mapping):
            raise InputError(f"The dataset has the splits {', '.join(names)}. Give one, as in dataset[{min(names)!r}].")
        if not hasattr(table, "__len__"):
            raise InputError("The dataset is streamed. Give some of its rows, as Dataset.from_list(list(it.take(n))).")
        if len(set(names)) < len(names):
            raise InputError("Two columns of the table have one name. Rename one of them.")
        return cls(table, names)

    def has(self, name: Any) -> bool:
        return isinstance(name, str) and name in self.names

    def column(self, name: Any) -> pd.Series:
        require_known("column", name, self.names, " in the table")
        self.taken.add(name)
        if isinstance(self.table, pd.DataFrame):
            return self.table[name].reset_index(drop=True)
        values = self.table[name]
        values = values.tolist() if hasattr(values, "tolist") else list(values)
        # A ClassLabel holds the numbers of its classes, and -1 for a missing one.
        if labels := getattr(getattr(self.table, "features", {}).get(name), "names", None):
            return pd.Series([labels[code] if code is not None and code >= 0 else None for code in values])
        return pd.Series(values)

    def as_frame(self) -> pd.DataFrame:
        return pd.DataFrame({name: self.column(name) for name in self.names})

    def given(self, argument: Any) -> Any:
        """Returns the column that the `argument` names, or else the `argument` itself."""
        return self.column(argument).to_numpy() if isinstance(argument, str) else argument

    def truth(self, truth: Any) -> Any:
        """Returns the true values by target. A target may be given as a column's name, or as a list of such names."""
        if isinstance(truth, pd.DataFrame):
            return truth
        named = truth if isinstance(truth, Mapping) else {name: name for name in as_list(truth)}
        return {name: self._target(given) for name, given in named.items()}

    def _target(self, given: Any) -> Any:
        if isinstance(given, list | tuple) and given and all(map(self.has, given)):
            return Target(np.stack([self.column(name) for name in given], axis=1), columns=given)
        if not isinstance(given, str):
            return given
        column = self.column(given)
        if pd.api.types.is_datetime64_any_dtype(column):
            return 1970 + (column - pd.Timestamp(0, tz=column.dt.tz)).dt.total_seconds() / _SECONDS_A_YEAR
        return column.tolist() if column.dtype == object else column

    def prompts(self, template: str, text: str | None = None) -> tuple[list[str], dict[str, list[tuple[int, int]]]]:
        """Returns the `template` filled from each row, and for each slot its characters in each prompt.

        An empty slot, {}, stands for the column `text`.
        """
        given = Template.of(template)
        parsed = Template(given.words, tuple(slot or text or "" for slot in given.slots))
        if not parsed.slots:
            if not self.has("images"):
                raise InputError(
                    f"The template {template!r} names no column. Put one of {listed(map(str, self.names))} in braces. "
                    "One question for all rows needs their pictures, in a column named images."
                )
            return [parsed.fill({})] * len(self.column("images")), {}
        names = [column_of(slot, self.names, "column") for slot in parsed.slots]
        if "images" in names:
            raise InputError("The pictures go before the text by themselves. Leave {images} out of the template.")
        columns = {name: self.column(name) for name in names}
        for name, column in columns.items():
            if (is_empty := column.isna() | (column.astype(str).str.strip() == "")).any():
                raise InputError(
                    f"Row {is_empty.argmax()} has no {name} for the template. Fill it in, or drop the row."
                )
        texts = []
        spans = []
        for cells in zip(*columns.values(), strict=True):
            row = dict(zip(columns, cells, strict=True))
            values = {slot: slot_text(slot, row, "column") for slot in parsed.slots}
            texts.append(parsed.fill(values))
            spans.append(parsed.spans(values))
        return texts, dict(zip(_span_names(names), map(list, zip(*spans, strict=True)), strict=True))

    def inputs(self, text: str | None) -> Any:
        """Returns the network's inputs: the column `text`, or else all the columns that have not been taken."""
        names = [text] if text else [name for name in self.names if name not in self.taken]
        columns = {name: self.column(name) for name in names}
        if "text" in names and len(names) == 2 and set(names) & set(_BESIDE_TEXTS):
            return self.with_companions(columns["text"].tolist())
        if names and all(map(pd.api.types.is_numeric_dtype, columns.values())):
            return np.stack(list(columns.values()), axis=1).astype(np.float32)
        if len(names) != 1:
            others = f"The other columns are {', '.join(map(str, names))}" if names else "No other column is left"
            raise InputError(f"{others}. Name the one that the network reads as `text`, or give a `template`.")
        return columns[names[0]].tolist()

    def with_companions(self, texts: Any) -> Any:
        """The `texts` with their pictures or the beginnings of their answers, if the table has those."""
        beside = {name: self.column(name).tolist() for name in _BESIDE_TEXTS if self.has(name)}
        return beside | {"text": texts} if beside else texts


def _span_names(columns: Sequence[str]) -> list[str]:
    """A column that stands in the template again is numbered. "last" and its like already name other positions."""
    names = [f"{name} column" if name in (*WAYS_TO_READ, "read") else name for name in columns]
    counts = [names[: place + 1].count(name) for place, name in enumerate(names)]
    return [name if count == 1 else f"{name} {count}" for name, count in zip(names, counts, strict=True)]


@dataclass(frozen=True)
class GivenExamples:
    """The arguments of `examine` that may name columns."""

    inputs: Any
    truth: Any
    loss: Any
    spans: Mapping[str, Any] | None
    groups: Any
    split: Any
    time: Any
    across: Any = None

    @property
    def _inputs_are_a_table(self) -> bool:
        if isinstance(self.inputs, pd.DataFrame):
            return (
                not isinstance(self.truth, Mapping | pd.DataFrame)
                or not all(map(pd.api.types.is_numeric_dtype, self.inputs.dtypes))
                or any(isinstance(given, str) for _, given in self.truth.items())
            )
        if hasattr(self.inputs, "column_names"):  # A Hugging Face dataset.
            return True
        are_names = isinstance(self.truth, str | list | tuple) and all(
            isinstance(name, str) for name in as_list(self.truth)
        )
        return isinstance(self.inputs, Mapping) and are_names

    def from_columns(self, text: str | None, template: str | None, answer: str | None) -> "GivenExamples":
        """Returns these arguments with each name of a column replaced by that column's values.

        A DataFrame of numbers whose truth is given beside it is the inputs themselves, and stays as it is.
        """
        if self.spans is not None and not isinstance(self.spans, Mapping):
            raise InputError('Give the spans by name, as in spans={"year": [(20, 24), ...]}.')
        if not (text or template or answer or self._inputs_are_a_table):
            return self
        if answer and self.loss is not None:
            raise InputError("`answer` makes the loss. Give it or `loss`, and not both.")
        frame = GivenTable.of(self.inputs)
        truth = frame.truth(self.truth)
        groups, split, time = map(frame.given, (self.groups, self.split, self.time))
        across = self.across
        if across is not None:
            named = across if isinstance(across, Mapping) else {name: name for name in as_list(across)}
            across = {name: frame.given(labels) for name, labels in named.items()}
        spans = {
            name: frame.column(one).tolist() if frame.has(one) else one for name, one in (self.spans or {}).items()
        }
        if answer and not frame.has(answer) and not Template.of(answer).slots:
            require_known("column", answer, frame.names, " for the answer")
        answers = frame.prompts("{}" if frame.has(answer) else answer, answer)[0] if answer else None
        texts, slots = frame.prompts(template, text) if template else (frame.inputs(text), {})
        loss = self.loss
        if answers is not None:
            asked = texts["text"] if isinstance(texts, dict) else texts
            loss = AnswerLoss(answers_after(asked, answers) if frame.has(answer) else tuple(answers))
        inputs = frame.with_companions(texts) if (text or template) and text not in _BESIDE_TEXTS else texts
        return GivenExamples(inputs, truth, loss, slots | spans or None, groups, split, time, across)
