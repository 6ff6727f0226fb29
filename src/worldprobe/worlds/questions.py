"""Questions about a statement, asked after worked examples: "The cup is above the book. So the book is"."""

import re
from collections.abc import Mapping, Sequence

import pandas as pd

from worldprobe.worlds.objects import Pair
from worldprobe.worlds.relations import Relation, World
from worldprobe.worlds.sentences import STATEMENT, state, truth

SHAPES = {
    "inverted": "{phrase} the {second} is the {first}.",
    "placed": "Someone put the {first} {phrase} the {second}.",
}
_QUESTION = " So the {name} is"
# Objects that are in no split. Each relation is stated once, and each axis is asked once directly and once in reverse:
# a small model takes two reversals on one axis as a rule for that axis.
_EXAMPLES = (
    (("apple", "bowl"), 0, False),
    (("cat", "dog"), 2, True),
    (("car", "tree"), 5, False),
    (("bird", "horse"), 1, True),
    (("boat", "truck"), 4, True),
    (("towel", "kettle"), 3, False),
)


def worked_examples(world: World) -> str:
    lines = []
    for pair, number, reverse in _EXAMPLES:
        relation = world.relations[number]
        (name, other), answer = (pair[::-1], world.opposite(relation)) if reverse else (pair, relation)
        lines.append(f"{state(pair, relation.phrase)}{_QUESTION.format(name=name)} {answer.phrase} the {other}.\n")
    return "".join(lines)


def questions(
    world: World,
    pairs: Mapping[str, Sequence[Pair]],
    relations: Sequence[Relation] | None = None,
    template: str = STATEMENT,
) -> pd.DataFrame:
    """Two rows for each pair and relation, one asking about each object, read at the last token.

    Beside a sentence's columns: `asked` ("first" or "second"); `side`, the right answer; and where the relation's
    word (`word_start`, `word_end`) and the question (`question_start`) lie in the text.
    """
    examples, rows = worked_examples(world), []
    for split, members in pairs.items():
        for pair in members:
            for relation in relations or world.relations:
                told = examples + state(pair, relation.phrase, template)
                word = told.lower().index(relation.phrase, len(examples)) + relation.phrase.index(relation.word)
                places = {"word_start": word, "word_end": word + len(relation.word), "question_start": len(told)}
                for asked, name, side in [("first", pair[0], relation), ("second", pair[1], world.opposite(relation))]:
                    text = told + _QUESTION.format(name=name)
                    read = {"text": text, "start": len(text) - 1, "end": len(text), "read": "answer"}
                    rows.append(read | truth(split, pair, relation) | {"asked": asked, "side": side.name} | places)
    return pd.DataFrame(rows)


def named_relation(answer: str, relations: Sequence[Relation]) -> str | None:
    """The lexical match: the first relation whose word stands, whole, in the answer's first sentence."""
    names = {relation.word: relation.name for relation in relations}
    words = re.findall(r"\w+", re.split(r"[.\n]", answer.lower())[0])
    return next((names[word] for word in words if word in names), None)


def is_answered(answer: str, relations: Sequence[Relation]) -> bool:
    """Whether further tokens are of no use."""
    return "." in answer or "\n" in answer or named_relation(answer, relations) is not None


# To measure what steering does to text that is about something else.
UNRELATED_TEXTS = (
    "The committee will meet again on Thursday to discuss next year's budget.",
    "She added two eggs and stirred the batter until it was smooth.",
    "Water boils at a lower temperature when the air pressure drops.",
    "He had never been fond of long speeches, so he simply said thank you.",
    "The function returns an empty list if no match is found.",
    "Most of the passengers slept through the second half of the journey.",
    "Her first novel sold poorly, but the second made her famous.",
    "A healthy adult needs about eight hours of sleep each night.",
)
