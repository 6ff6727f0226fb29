"""The sentences that a world is told in."""

import re
from dataclasses import dataclass, field
from functools import cache

from worldprobe.core.templates import Template

_template = cache(Template.of)
# Thai, Lao, Burmese, Khmer, and the scripts and punctuation of China and Japan.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")


def is_unspaced(text: str) -> bool:
    return bool(_UNSPACED.search(text))


def _capitalised(text: str) -> str:
    # Some capitals are two letters, which would move every span.
    return text[:1].upper()[:1] + text[1:]


@dataclass(frozen=True)
class Phrasing:
    """Templates. A sentence has the slots {first}, {phrase} and {second}. An empty one is not available."""

    statement: str
    question: str
    composition: str = ""
    antonym_composition: str = ""
    shapes: dict[str, str] = field(default_factory=dict)
    move: str = ""
    distractors: tuple[str, ...] = ()
    unrelated: tuple[str, ...] = ()
    comparison: str = ""  # A question that names both objects before its answer.

    @property
    def gap(self) -> str:
        """What stands between two sentences."""
        return "" if is_unspaced(self.statement) else " "

    def state(self, pair: tuple[str, str], phrase: str, template: str = "") -> str:
        values = {"first": pair[0], "second": pair[1], "phrase": phrase}
        return _capitalised(_template(template or self.statement).fill(values))

    def until(self, slot: str, pair: tuple[str, str], phrase: str = "", template: str = "") -> str:
        """The sentence up to that slot."""
        parts = _template(template or self.statement)
        values = {"first": pair[0], "second": pair[1], "phrase": phrase}
        return _capitalised(parts.before(parts.slots.index(slot), values))

    def compose(self, one: str, other: str) -> str:
        return _template(self.composition).fill({"one": one, "other": other})

    def distract(self, template: str, name: str) -> str:
        return _capitalised(_template(template).fill({"name": name}))

    def mention(self, name: str) -> str:
        """The start of a sentence about it, which ends with its name."""
        return _capitalised(_template(self.statement).words[0] + name)


ENGLISH = Phrasing(
    statement="The {first} is {phrase} the {second}.",
    question="So the {first} is {phrase} the {second}.",
    comparison="Compared with the {second}, the {first} is {phrase} it.",
    composition="diagonally {one} and {other}",
    antonym_composition="both {one} and {other}",
    shapes={
        "inverted": "{phrase} the {second} is the {first}.",
        "placed": "Someone put the {first} {phrase} the {second}.",
    },
    move="Then the {first} is moved, and now it is {phrase} the {second}.",
    distractors=("The {name} is red.", "The {name} is clean.", "The {name} is broken.", "Nobody has used the {name}."),
    # To measure what steering does to text that is about something else.
    unrelated=(
        "The committee will meet again on Thursday to discuss next year's budget.",
        "She added two eggs and stirred the batter until it was smooth.",
        "Water boils at a lower temperature when the air pressure drops.",
        "He had never been fond of long speeches, so he simply said thank you.",
        "The function returns an empty list if no match is found.",
        "Most of the passengers slept through the second half of the journey.",
        "Her first novel sold poorly, but the second made her famous.",
        "A healthy adult needs about eight hours of sleep each night.",
    ),
)
