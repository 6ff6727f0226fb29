"""The paper's sentences. Each function returns a table with one row for each thing to read.

Its columns: `text`; `start` and `end`, the characters to read; `read`, which says what they are; the objects `first`
and `second`; `relation`; and `x`, `y`, `z`, where `first` lies if `second` is at the origin.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from worldprobe.papers.spatial.inputs.relations import Composite, Pair, Relation, Vector, World, coordinate_names


def coordinates(vector: Vector, prefix: str = "") -> dict[str, int]:
    return {prefix + axis: value for axis, value in zip(coordinate_names(len(vector)), vector, strict=True)}


def truth(split: str, pair: Pair, relation: Relation | Composite) -> dict[str, Any]:
    first, second = pair
    return {"split": split, "first": first, "second": second, "relation": relation.name, **coordinates(relation.vector)}


def _last_word_end(text: str) -> int:
    return len(text[:-1].rstrip())


def statements(
    world: World, pairs: Mapping[str, Sequence[Pair]], relations: Sequence[Relation | Composite], period: bool = False
) -> pd.DataFrame:
    """Every pair in every relation, read at the token before the period (`last`) and, if asked, at the `period`."""
    rows = []
    for split, members in pairs.items():
        for pair in members:
            for relation in relations:
                text = world.phrasing.state(pair, relation.phrase)
                ends = {"last": _last_word_end(text)} | ({"period": len(text)} if period else {})
                for read, end in ends.items():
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
    state = world.phrasing.state
    rows = []
    for turn, pair in enumerate(pairs):
        earlier = world.relations[turn % len(world.relations)]
        third = _third(pair, objects, turn)
        scene = {"third": third} | coordinates(world.opposite(earlier).vector, "third_")
        for relation in world.relations:
            text = state((pair[1], third), earlier.phrase) + world.phrasing.gap + state(pair, relation.phrase)
            read = {"text": text, "start": _last_word_end(text) - 1, "end": _last_word_end(text), "read": "last"}
            rows.append(read | truth("test", pair, relation) | scene)
    return pd.DataFrame(rows)


def mentions(world: World, pairs: Sequence[Pair], objects: Sequence[str]) -> pd.DataFrame:
    """Two sentences, the second of which places one of the first's objects relative to a `third`, at `third_x`...

    That object's name is read there (`first` or `second`), after the relation. The first object is also read at
    its `first mention`, which comes before the relation and so cannot hold it.
    """
    phrasing = world.phrasing
    origin = (0,) * len(world.coordinates)
    rows = []
    for turn, pair in enumerate(pairs):
        third = _third(pair, objects, turn)
        for number, relation in enumerate(world.relations):
            opening = phrasing.state(pair, relation.phrase) + phrasing.gap
            later = world.relations[(turn + number) % len(world.relations)]
            for read, name, place in [("first", pair[0], relation.vector), ("second", pair[1], origin)]:
                text = opening + phrasing.state((name, third), later.phrase)
                third_place = tuple(at - step for at, step in zip(place, later.vector, strict=True))
                scene = truth("test", pair, relation) | {"third": third} | coordinates(third_place, "third_")
                starts = {read: len(opening) + len(phrasing.until("first", (name, third)))}
                if read == "first":
                    starts["first mention"] = len(phrasing.until("first", pair))
                rows += [
                    {"text": text, "start": at, "end": at + len(name), "read": how} | scene
                    for how, at in starts.items()
                ]
    return pd.DataFrame(rows)
