"""Templates with named slots, which tell where each value ends up."""

from collections.abc import Mapping
from dataclasses import dataclass
from string import Formatter

from worldprobe.errors import InputError


@dataclass(frozen=True)
class Template:
    """`words` has one more entry than `slots`, which stand between them."""

    words: tuple[str, ...]
    slots: tuple[str, ...]

    @classmethod
    def of(cls, text: str) -> "Template":
        words, slots = [""], []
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
