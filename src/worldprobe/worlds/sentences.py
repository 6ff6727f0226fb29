"""The paper's sentences. Each function returns a table with one row for each thing to read.

Its columns: `text`; `start` and `end`, the characters to read; `read`, which says what they are; the objects `first`
and `second`; `relation`; and `x`, `y`, `z`, where `first` lies if `second` is at the origin.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from worldprobe.worlds.objects import Pair
from worldprobe.worlds.relations import Composite, Relation, Vector, World

STATEMENT = "The {first} is {phrase} the {second}."
AXES = ["x", "y", "z"]


def coordinates(vector: Vector, prefix: str = "") -> dict[str, int]:
    return {prefix + axis: value for axis, value in zip(AXES, vector, strict=True)}


def truth(split: str, pair: Pair, relation: Relation | Composite) -> dict[str, Any]:
    return {"split": split, "first": pair[0], "second": pair[1], "relation": relation.name} | coordinates(
        relation.vector
    )


def state(pair: Pair, phrase: str, template: str = STATEMENT) -> str:
    text = template.format(first=pair[0], second=pair[1], phrase=phrase)
    return text[0].upper() + text[1:]


def statements(
    pairs: Mapping[str, Sequence[Pair]], relations: Sequence[Relation | Composite], period: bool = False
) -> pd.DataFrame:
    """Every pair in every relation, read at the token before the period (`last`) and, if asked, at the `period`."""
    rows = []
    for split, members in pairs.items():
        for pair in members:
            for relation in relations:
                text = state(pair, relation.phrase)
                for read, end in [("last", len(text) - 1), ("period", len(text))][: 1 + period]:
                    rows.append(
                        {"text": text, "start": end - 1, "end": end, "read": read} | truth(split, pair, relation)
                    )
    return pd.DataFrame(rows)


def _third(pair: Pair, objects: Sequence[str], turn: int) -> str:
    others = [name for name in objects if name not in pair]
    return others[turn % len(others)]


def continued_statements(world: World, pairs: Sequence[Pair], objects: Sequence[str]) -> pd.DataFrame:
    """Two sentences, as in "The cup is above the table. The book is behind the cup.", read before the last period.

    The row's truth is the second sentence's. The table, here, is `third`, at `third_x`, `third_y`, `third_z`.
    """
    rows = []
    for turn, pair in enumerate(pairs):
        earlier, third = world.relations[turn % len(world.relations)], _third(pair, objects, turn)
        scene = {"third": third} | coordinates(world.opposite(earlier).vector, "third_")
        for relation in world.relations:
            text = f"{state((pair[1], third), earlier.phrase)} {state(pair, relation.phrase)}"
            read = {"text": text, "start": len(text) - 2, "end": len(text) - 1, "read": "last"}
            rows.append(read | truth("test", pair, relation) | scene)
    return pd.DataFrame(rows)


def mentions(world: World, pairs: Sequence[Pair], objects: Sequence[str]) -> pd.DataFrame:
    """Two sentences, the second of which places one of the first's objects relative to a `third`, at `third_x`...

    That object's name is read there (`first` or `second`), after the relation. The first object is also read at
    its `first mention`, which comes before the relation and so cannot hold it.
    """
    rows = []
    for turn, pair in enumerate(pairs):
        third = _third(pair, objects, turn)
        for number, relation in enumerate(world.relations):
            opening, later = state(pair, relation.phrase), world.relations[(turn + number) % len(world.relations)]
            for read, name, place in [("first", pair[0], relation.vector), ("second", pair[1], (0,) * len(AXES))]:
                text = f"{opening} {state((name, third), later.phrase)}"
                third_place = tuple(at - step for at, step in zip(place, later.vector, strict=True))
                scene = truth("test", pair, relation) | {"third": third} | coordinates(third_place, "third_")
                starts = {read: len(opening) + 1 + STATEMENT.index("{first}")}
                if read == "first":
                    starts["first mention"] = STATEMENT.index("{first}")
                rows += [
                    {"text": text, "start": at, "end": at + len(name), "read": how} | scene
                    for how, at in starts.items()
                ]
    return pd.DataFrame(rows)
