"""Questions about a statement, asked after worked examples: "The cup is above the book. So the book is"."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

import pandas as pd

from worldprobe.papers.spatial.inputs.phrasing import is_unspaced
from worldprobe.papers.spatial.inputs.relations import Pair, Relation, World
from worldprobe.papers.spatial.inputs.sentences import truth

_SENTENCE_END = re.compile("[.\n\u3002\u0964\u06d4]")
_HANGUL = re.compile("[\uac00-\ud7a3]")


def worked_examples(world: World) -> str:
    phrasing = world.phrasing
    lines = []
    for pair, number, asks_second in world.examples:
        stated = world.relations[number]
        side = world.opposite(stated) if asks_second else stated
        answer = phrasing.state(pair[::-1] if asks_second else pair, side.phrase, phrasing.question)
        lines.append(f"{phrasing.state(pair, stated.phrase)}{phrasing.gap}{answer}\n")
    return "".join(lines)


def questions(
    world: World,
    pairs: Mapping[str, Sequence[Pair]],
    relations: Sequence[Relation] | None = None,
    template: str = "",
) -> pd.DataFrame:
    """Two rows for each pair and relation, one asking about each object, read at the last token.

    Beside a sentence's columns: `asked` ("first" or "second"); `side`, the right answer; and where the relation's
    word (`word_start`, `word_end`) and the question (`question_start`) lie in the text.
    """
    phrasing = world.phrasing
    examples = worked_examples(world)
    rows = []
    for split, members in pairs.items():
        for pair in members:
            for relation in relations or world.relations:
                told = examples + phrasing.state(pair, relation.phrase, template)
                word = len(examples) + len(phrasing.until("phrase", pair, template=template)) + relation.word_start
                places = {"word_start": word, "word_end": word + len(relation.word), "question_start": len(told)}
                for asked, about, side in [("first", pair, relation), ("second", pair[::-1], world.opposite(relation))]:
                    text = told + phrasing.gap + phrasing.until("phrase", about, template=phrasing.question).rstrip()
                    read = {"text": text, "start": len(text) - 1, "end": len(text), "read": "answer"}
                    rows.append(read | truth(split, pair, relation) | {"asked": asked, "side": side.name} | places)
    return pd.DataFrame(rows)


@lru_cache(maxsize=16)
def _any_word(words: tuple[str, ...]) -> re.Pattern[str]:
    """A word must stand whole, except in scripts that join it to the next."""
    patterns = [
        re.escape(word) if is_unspaced(word) or _HANGUL.search(word) else rf"(?<!\w){re.escape(word)}(?!\w)"
        for word in sorted(words, key=len, reverse=True)
    ]
    return re.compile("|".join(patterns))


def named_relation(answer: str, relations: Sequence[Relation]) -> str | None:
    """The lexical match: the first relation whose word stands in the answer's first sentence."""
    names = {relation.word.lower(): relation.name for relation in relations}
    found = _any_word(tuple(names)).search(_SENTENCE_END.split(answer.lower())[0])
    return names[found[0]] if found else None


def is_named_anywhere(text: str, relations: Sequence[Relation], name: str) -> bool:
    """Whether the word of the relation with that `name` stands in the text, whatever else does."""
    return any(_any_word((one.word.lower(),)).search(text.lower()) for one in relations if one.name == name)


def is_answered(answer: str, relations: Sequence[Relation]) -> bool:
    """Whether the answer is complete, so that generating further tokens would not change how it is judged."""
    return bool(_SENTENCE_END.search(answer)) or named_relation(answer, relations) is not None
