"""From a table's rows to prompts, each with the span of its name."""

import re
from dataclasses import dataclass

import pandas as pd

from worldprobe.core.splits import SPLITS
from worldprobe.core.templates import Template, answers_after, slot_text
from worldprobe.errors import InputError
from worldprobe.tables.inputs.sheet import Sheet

MOST_CHARACTERS = 20_000
_ALIASES = ("", "text")
_FORMAT = re.compile(r":(.?[<>=^])?[-+ ]?#?\d*[,_]?(\.\d+)?[bdeEfFgGnosxX%]?$")
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?([eE][-+]?\d+)?")


def _possible_columns(slots: tuple[str, ...]) -> list[str]:
    """A format may follow a column's name, as in {year:02}, and the name itself may hold a colon."""
    return [name for slot in slots for name in (_FORMAT.sub("", slot), slot)]


def _column_of(sheet: Sheet, slot: str) -> str:
    """Returns the name of the slot's column as the slot spells it, without any format."""
    return slot if slot and sheet.has(slot) else _FORMAT.sub("", slot)


def _slot_texts(sheet: Sheet, slot: str) -> list[str]:
    """Returns the slot's text in each row. Where the slot has a format, a cell of digits counts as a number."""
    column = _column_of(sheet, slot)
    texts = sheet.exact_texts(column)
    if column == slot:
        return texts
    values = [text if not _NUMBER.fullmatch(text) else int(text) if text.isdigit() else float(text) for text in texts]
    return [text and slot_text(slot, {column: value}, "column") for text, value in zip(texts, values, strict=True)]


@dataclass(frozen=True)
class Prompting:
    """The `text` column holds the names. Without one, the whole filled `template` is the name."""

    text: str | None
    template: str | None

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.text, *_possible_columns(Template.of(self.template or "").slots)) if name]

    def resolved(self, sheet: Sheet) -> Template:
        """Returns the template with the sheet's own spelling of each column in its slots."""
        text = self.text and sheet.find(self.text)
        given = Template.of(self.template or "{}")
        columns = []
        slots = []
        for slot in given.slots:
            name = _column_of(sheet, slot)
            columns.append(text if text and name in _ALIASES and not (name and sheet.has(name)) else sheet.find(name))
            slots.append(columns[-1] + slot.removeprefix(name))
        if not slots or (text and text not in columns):
            raise InputError(
                f"The template {self.template!r} does not hold the text. Put {{{text or 'COLUMN'}}} where it belongs."
            )
        return Template(given.words, tuple(slots))

    def shown(self, sheet: Sheet) -> list[str]:
        """The column of each slot."""
        return [_column_of(sheet, slot) for slot in self.resolved(sheet).slots]

    def prompts(self, sheet: Sheet) -> pd.DataFrame:
        """For each row: `name`, `text`, and the name's `start` and `end` in it. An empty slot leaves no text."""
        template = self.resolved(sheet)
        rows = []
        last_place = {slot: place for place, slot in enumerate(template.slots)}
        last_slot = dict(zip(self.shown(sheet), template.slots, strict=True))
        named = self.text and last_slot[sheet.find(self.text)]
        closing_space = template.words[-1].removeprefix(template.words[-1].rstrip())
        for position, cells in enumerate(zip(*(_slot_texts(sheet, slot) for slot in last_place), strict=True)):
            values = dict(zip(last_place, cells, strict=True))
            text = template.fill(values) if all(cells) else ""
            if len(text) > MOST_CHARACTERS:
                problem = f"which makes a prompt of {len(text):,} characters. The limit is {MOST_CHARACTERS:,}."
                longest = max(values, key=lambda slot: len(values[slot]))
                raise sheet.fault(_column_of(sheet, longest), position, f"{problem} Shorten it.")
            name = values[named] if named else text.removesuffix(closing_space)
            start = len(template.before(last_place[named], values)) if named else 0
            rows.append((name, text, start, start + len(name)))
        return pd.DataFrame(rows, columns=["name", "text", "start", "end"])


def answer_columns(answer: str | None) -> list[str]:
    """Returns the columns that `answer` may name, whether it is a column's name or a template."""
    return [answer, *(_possible_columns(Template.of(answer).slots) if "{" in answer else ())] if answer else []


def read_answers(sheet: Sheet, answer: str, prompts: pd.DataFrame) -> tuple[str, ...]:
    """For each of the `prompts`, which have their `row`, `text` and `split`. A template is taken as it is.

    A row in no split is never scored, and so may have any answer.
    """
    is_column = sheet.has(answer) or "{" not in answer
    template = Template(("", ""), (answer,)) if is_column else Template.of(answer)
    columns = {slot: _slot_texts(sheet, slot) for slot in template.slots}
    answers = []
    is_used = prompts["split"].isin(SPLITS)
    for position in prompts["row"].where(is_used, prompts["row"][is_used].iloc[0]) - 1:
        values = {slot: cells[position] for slot, cells in columns.items()}
        if empty := [_column_of(sheet, slot) for slot, cell in values.items() if not cell]:
            raise sheet.fault(empty[0], position, "so the row has no answer. Fill it in, or remove the row.")
        answers.append(template.fill(values))
    return answers_after(prompts["text"].tolist(), answers) if is_column else tuple(answers)
