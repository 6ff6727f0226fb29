"""Templates with named slots, which tell where each value ends up."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from string import Formatter
from typing import Any

from worldprobe.errors import InputError, require_known


@dataclass(frozen=True)
class Template:
    """`words` has one more entry than `slots`, which stand between them."""

    words: tuple[str, ...]
    slots: tuple[str, ...]

    @classmethod
    def of(cls, text: str) -> "Template":
        words = [""]
        slots = []
        try:
            for literal, name, after_colon, after_bang in Formatter().parse(text):
                words[-1] += literal
                if name is not None:
                    # A column's name may hold a colon, so nothing here is a format specification.
                    rest = [mark + part for mark, part in [("!", after_bang), (":", after_colon)] if part]
                    slots.append("".join([name, *rest]))
                    words.append("")
        except ValueError:
            raise InputError(
                f"The braces in the template {text!r} do not pair up. Write a slot as {{name}}, and a brace as two."
            ) from None
        return cls(tuple(words), tuple(slots))

    def fill(self, values: Mapping[str, str]) -> str:
        return self.before(len(self.slots), values)

    def before(self, place: int, values: Mapping[str, str]) -> str:
        """The text up to the slot at that place."""
        filled = zip(self.slots[:place], self.words[1:], strict=False)
        return self.words[0] + "".join(values[slot] + words for slot, words in filled)

    def spans(self, values: Mapping[str, str]) -> list[tuple[int, int]]:
        """The characters (start, end) of each slot in the filled text."""
        starts = (len(self.before(place, values)) for place in range(len(self.slots)))
        return [(start, start + len(values[slot])) for start, slot in zip(starts, self.slots, strict=True)]


def column_of(slot: str, names: Collection[Any], kind: str) -> str:
    """The one of the `names` that a slot stands for. A format may follow it, as in {year:02}."""
    name = slot if slot in names else slot.rpartition(":")[0] or slot
    require_known(kind, name, names, " for the template")
    return name


def slot_text(slot: str, values: Mapping[str, Any], kind: str) -> str:
    """A whole number is written without its point, since a missing value turns a column of them into floats."""
    name = column_of(slot, list(values), kind)
    value = values[name]
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    try:
        return format(value, slot[len(name) + 1 :])
    except (TypeError, ValueError) as error:
        raise InputError(f"The slot {{{slot}}} cannot hold {value!r} ({error}). Give it another format.") from None


def answers_after(prompts: Sequence[Any], answers: Sequence[str]) -> tuple[str, ...]:
    """Each answer as its prompt's next word: after a space, unless there is one or the prompt is a conversation."""
    return tuple(
        f" {answer}" if isinstance(prompt, str) and not (prompt[-1:].isspace() or answer[:1].isspace()) else answer
        for prompt, answer in zip(prompts, answers, strict=True)
    )
