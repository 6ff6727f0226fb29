"""From a table's rows to prompts, each with the span of its name."""

from dataclasses import dataclass

import pandas as pd

from worldprobe.core.splits import SPLITS
from worldprobe.core.templates import Template, answers_after
from worldprobe.errors import InputError
from worldprobe.tables.inputs.sheet import Sheet

MOST_CHARACTERS = 20_000
_ALIASES = ("", "text")


@dataclass(frozen=True)
class Prompting:
    """The `text` column holds the names. Without one, the whole filled `template` is the name."""

    text: str | None
    template: str | None

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.text, *Template.of(self.template or "").slots) if name]

    def resolved(self, sheet: Sheet) -> Template:
        """With the sheet's own names for its columns in the slots."""
        text = self.text and sheet.find(self.text)
        given = Template.of(self.template or "{}")
        slots = tuple(
            text if text and slot in _ALIASES and not (slot and sheet.has(slot)) else sheet.find(slot)
            for slot in given.slots
        )
        if not slots or (text and text not in slots):
            raise InputError(
                f"The template {self.template!r} does not hold the text. Put {{{text or 'COLUMN'}}} where it belongs."
            )
        return Template(given.words, slots)

    def prompts(self, sheet: Sheet) -> pd.DataFrame:
        """For each row: `name`, `text`, and the name's `start` and `end` in it. An empty slot leaves no text."""
        template, rows = self.resolved(sheet), []
        last_place = {slot: place for place, slot in enumerate(template.slots)}
        named = self.text and sheet.find(self.text)
        closing_space = template.words[-1].removeprefix(template.words[-1].rstrip())
        for position, cells in enumerate(zip(*map(sheet.exact_texts, last_place), strict=True)):
            values = dict(zip(last_place, cells, strict=True))
            text = template.fill(values) if all(cells) else ""
            if len(text) > MOST_CHARACTERS:
                problem = f"which makes a prompt of {len(text):,} characters. The limit is {MOST_CHARACTERS:,}."
                raise sheet.fault(max(values, key=lambda slot: len(values[slot])), position, f"{problem} Shorten it.")
            name = values[named] if named else text.removesuffix(closing_space)
            start = len(template.before(last_place[named], values)) if named else 0
            rows.append((name, text, start, start + len(name)))
        return pd.DataFrame(rows, columns=["name", "text", "start", "end"])


def answer_columns(answer: str | None) -> list[str]:
    """Those that `answer` may name, as a column or as a template."""
    return [answer, *(Template.of(answer).slots if "{" in answer else ())] if answer else []


def read_answers(sheet: Sheet, answer: str, prompts: pd.DataFrame) -> tuple[str, ...]:
    """For each of the `prompts`, which have their `row`, `text` and `split`. A template is taken as it is.

    A row in no split is never scored, and so may have any answer.
    """
    is_column = sheet.has(answer) or "{" not in answer
    template = Template(("", ""), (answer,)) if is_column else Template.of(answer)
    columns = {slot: sheet.exact_texts(slot) for slot in template.slots}
    answers = []
    is_used = prompts["split"].isin(SPLITS)
    for position in prompts["row"].where(is_used, prompts["row"][is_used].iloc[0]) - 1:
        values = {slot: cells[position] for slot, cells in columns.items()}
        if empty := [slot for slot, cell in values.items() if not cell]:
            raise sheet.fault(empty[0], position, "so the row has no answer. Fill it in, or remove the row.")
        answers.append(template.fill(values))
    return answers_after(prompts["text"].tolist(), answers) if is_column else tuple(answers)
