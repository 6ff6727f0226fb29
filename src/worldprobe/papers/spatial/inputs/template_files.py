"""The templates of a relations file."""

import re
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from worldprobe.core.templates import Template
from worldprobe.errors import require_known
from worldprobe.papers.spatial.inputs.phrasing import ENGLISH, Phrasing, is_unspaced
from worldprobe.tomlfiles import Entry

_SENTENCE = ("first", "phrase", "second")
# The report and the tables use these words for things of their own.
TAKEN_NAMES = ("all", "space", "antonyms", "converse", "first", "second")


def _template(entry: Entry, slots: Sequence[str], order: Sequence[str] = ()) -> str:
    """It has each of the `slots` once, and those of `order` in that order."""
    parts = Template.of(entry.text())
    wanted = ", ".join(f"{{{slot}}}" for slot in slots)
    found = [slot.strip().lower() for slot in parts.slots]
    for slot in found:
        require_known("slot", slot, slots, f" for {entry.where}")
    if sorted(found) != sorted(slots):
        raise entry.fault(f"is {entry.text()!r}. It must hold each of {wanted} once.")
    if [slot for slot in found if slot in order] != list(order):
        raise entry.fault(f"must have {{{order[0]}}} before {{{order[1]}}}. Other orders can go under shapes.")
    if "phrase" in slots and not re.search(r"[^\w\s]$", parts.words[-1]):
        raise entry.fault("must end with a full stop, or another such mark. Add one.")
    words = [word.replace("{", "{{").replace("}", "}}") for word in parts.words]
    return words[0] + "".join(f"{{{slot}}}{word}" for slot, word in zip(found, words[1:], strict=True))


def read_phrasing(entry: Entry | None) -> Phrasing:
    given = entry.table([one.name for one in fields(Phrasing)]) if entry else {}
    templates: dict[str, Any] = {}
    for key, one in given.items():
        if key == "shapes":
            templates[key] = {
                f"shape {name}" if name in TAKEN_NAMES else name: _template(shape, _SENTENCE)
                for name, shape in one.table().items()
            }
        elif key == "distractors":
            templates[key] = tuple(_template(item, ["name"]) for item in one.items())
        elif key == "unrelated":
            templates[key] = one.texts()
            if not templates[key] or any(" " not in text and not is_unspaced(text) for text in templates[key]):
                raise one.fault("must be sentences of several words. Give some, or remove it.")
        elif key.endswith("composition"):
            templates[key] = _template(one, ("one", "other"))
        elif key == "comparison":
            templates[key] = _template(one, _SENTENCE)
            if Template.of(templates[key]).slots[-1] != "phrase":
                raise one.fault(
                    "must name both objects before {phrase}, which is its answer. Move {phrase} to the end."
                )
        else:
            templates[key] = _template(one, _SENTENCE, () if key == "move" else ("first", "phrase"))
    statement = templates.get("statement", ENGLISH.statement)
    # A statement of the user's own may be in another language, so it is never mixed with English sentences.
    usual = ENGLISH if statement == ENGLISH.statement else Phrasing(statement, statement, unrelated=ENGLISH.unrelated)
    return replace(usual, **templates)
