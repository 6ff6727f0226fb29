"""From a TOML file of objects, axes and templates to a world."""

import os
import random
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import cycle, permutations, product
from pathlib import Path
from typing import Any

from worldprobe.errors import InputError, did_you_mean, require_known
from worldprobe.papers.spatial.inputs.phrasing import Phrasing
from worldprobe.papers.spatial.inputs.relations import Example, Relation, Vector, World, coordinate_names
from worldprobe.papers.spatial.inputs.template_files import TAKEN_NAMES, read_phrasing
from worldprobe.tomlfiles import Entry, read_toml

FEWEST_OBJECTS = 10
MOST_OBJECTS = 100_000
MOST_AXES = 12
_SHIPPED = Path(__file__).parent / "shipped"
_EXAMPLE_OBJECTS = 4


def shipped_worlds() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.toml"))


def load_world(source: str | os.PathLike[str] = "space") -> World:
    """Reads a world from a TOML file, or by the name of one that comes with worldprobe."""
    name = os.fspath(source)
    shipped = shipped_worlds()
    path = _SHIPPED / f"{name}.toml" if name in shipped else Path(name).expanduser()
    if not path.is_file():
        raise InputError(
            f"There is no file {name}.{did_you_mean(name, shipped)} Give a TOML file, or {', '.join(shipped)}."
        )
    known = ("topic", "objects", "paper_objects", "examples", "axes", "diagonals", "templates")
    top = read_toml(path).table(known, required=("objects", "axes"))
    if not 1 <= len(top["axes"].items()) <= MOST_AXES:
        raise top["axes"].fault(f"has {len(top['axes'].items())} entries. Give from 1 to {MOST_AXES}.")
    axes = [
        axis.table(("phrases", "coordinate", "paraphrases", "antonyms"), ["phrases"]) for axis in top["axes"].items()
    ]
    relations = _relations([axis["phrases"] for axis in axes], _vectors(axes))
    if taken := [axis for number, axis in enumerate(axes) if "all" in (r.name for r in relations[2 * number :][:2])]:
        raise taken[0]["phrases"].fault("is named all, which stands for every relation. Star another word: *word*.")
    objects = _objects(top["objects"])
    phrasing = read_phrasing(top.get("templates"))
    world = World(
        topic=top["topic"].text() if "topic" in top else path.stem,
        relations=relations,
        phrasing=phrasing,
        objects=objects,
        examples=_examples(top["examples"], relations) if "examples" in top else _usual_examples(objects, len(axes)),
        paper_objects=_objects(top["paper_objects"]) if "paper_objects" in top else (),
    )
    antonyms = None
    if others := _on_every_axis(axes, "antonyms", top["axes"]):
        bare = replace(phrasing, composition=phrasing.antonym_composition or phrasing.composition)
        antonyms = replace(world, relations=_reworded(relations, others), phrasing=bare)
    wordings = _wordings(relations, _on_every_axis(axes, "paraphrases", top["axes"]), phrasing)
    return replace(world, antonyms=antonyms, wordings=wordings, **_diagonals(top.get("diagonals"), len(axes)))


def _objects(entry: Entry) -> tuple[str, ...]:
    objects = entry.texts()
    if twice := [name for name, count in Counter(name.casefold() for name in objects).items() if count > 1]:
        raise entry.fault(f"has {twice[0]!r} twice, so it could be both trained and tested on. Keep one.")
    if not FEWEST_OBJECTS <= len(objects) <= MOST_OBJECTS:
        raise entry.fault(
            f"has {len(objects):,} entries. Give from {FEWEST_OBJECTS} to {MOST_OBJECTS:,}; verdicts need 50."
        )
    return objects


def _vectors(axes: Sequence[Mapping[str, Entry]]) -> list[Vector]:
    """Returns each relation's unit step. An axis that names no coordinate takes the first that is free."""
    names = coordinate_names(max(3, len(axes)))
    chosen = {number: axis["coordinate"].text().lower() for number, axis in enumerate(axes) if "coordinate" in axis}
    free = list(names)
    vectors = list[Vector]()
    for number, name in chosen.items():
        require_known("free coordinate", name.removeprefix("-"), free, f" for {axes[number]['coordinate'].where}")
        free.remove(name.removeprefix("-"))
    for number in range(len(axes)):
        name = chosen.get(number) or free.pop(0)
        sign = -1 if name.startswith("-") else 1
        vectors += [tuple(end * (one == name.removeprefix("-")) for one in names) for end in (sign, -sign)]
    return vectors


def _words(pair: Entry) -> list[tuple[str, str]]:
    """Each phrase, and its word: what stands between stars, or else what the two phrases do not share."""
    given = pair.texts(2)
    phrases = [text.replace("*", "") for text in given]
    one, other = (phrase.split() for phrase in phrases)
    for end in (0, -1):
        while min(len(one), len(other)) > 1 and one[end] == other[end]:
            del one[end], other[end]
    words = []
    for text, phrase, rest in zip(given, phrases, (one, other), strict=True):
        starred = re.fullmatch(r"[^*]*\*\s*([^*\s][^*]*?)\s*\*[^*]*", text)
        if "*" in text and not starred:
            raise pair.fault(f"has {text!r}. Put one pair of stars around the word that names it: in *front* of.")
        words.append((" ".join(phrase.split()), " ".join(starred[1].split() if starred else rest)))
    return words


def _relations(pairs: Sequence[Entry], vectors: Sequence[Vector]) -> tuple[Relation, ...]:
    relations: dict[str, Relation] = {}
    for pair in pairs:
        for phrase, word in _words(pair):
            if word.casefold() in relations:
                raise pair.fault(f"names a second relation {word!r}. Give each its own word, and star it: *word*.")
            relations[word.casefold()] = Relation(word, phrase, word, vectors[len(relations)])
    return tuple(relations.values())


def _reworded(relations: Sequence[Relation], pairs: Sequence[Entry]) -> tuple[Relation, ...]:
    others = _relations(pairs, [relation.vector for relation in relations])
    return tuple(replace(other, name=own.name) for other, own in zip(others, relations, strict=True))


def _on_every_axis(axes: Sequence[Mapping[str, Entry]], key: str, whole: Entry) -> list[Entry]:
    entries = [axis[key] for axis in axes if key in axis]
    if 0 < len(entries) < len(axes):
        raise whole.fault(
            f"has {key} on {len(entries)} of its {len(axes)} entries. Give them on every axis, or on none."
        )
    return entries


def _wordings(
    relations: Sequence[Relation], lists: Sequence[Entry], phrasing: Phrasing
) -> dict[str, tuple[Relation, ...]]:
    # One pair may stand alone, without a list around it.
    by_axis = [[entry] if entry.items() and isinstance(entry.value[0], str) else entry.items() for entry in lists]
    if uneven := [entry for entry, pairs in zip(lists, by_axis, strict=True) if len(pairs) != len(by_axis[0])]:
        raise uneven[0].fault(f"has another number of pairs than the first axis. Give {len(by_axis[0])}.")
    wordings: dict[str, tuple[Relation, ...]] = {}
    for number, pairs in enumerate(zip(*by_axis, strict=True), start=1):
        others = _reworded(relations, pairs)
        word = others[0].word
        wordings[f"{word} {number}" if word in (*TAKEN_NAMES, *wordings, *phrasing.shapes) else word] = others
    return wordings


def _diagonals(entry: Entry | None, axes: int) -> dict[str, Any]:
    if entry is None:
        return {}
    if axes < 2:
        raise entry.fault("needs two axes. Add one, or remove it.")
    given = entry.table(("phrases", "parts"), ["phrases"])
    return {
        "diagonals": given["phrases"].texts(4),
        "diagonal_parts": given["parts"].texts(4) if "parts" in given else (),
    }


def _examples(entry: Entry, relations: Sequence[Relation]) -> tuple[Example, ...]:
    names = [relation.name for relation in relations]
    keys = ("first", "relation", "second", "ask")
    examples = []
    for item in entry.items():
        one = {key: value.text() for key, value in item.table(keys, keys).items()}
        require_known("relation", one["relation"], names, f" for {item.where}")
        require_known("object to ask about", one["ask"], ("first", "second"), f" for {item.where}")
        examples.append(Example((one["first"], one["second"]), names.index(one["relation"]), one["ask"] == "second"))
    return tuple(examples)


def _usual_examples(objects: Sequence[str], axes: int) -> tuple[Example, ...]:
    """Each axis is asked both directly and in reverse. With few axes, so is each relation."""
    cases = list(product(range(2 * axes), (False, True)))
    if axes > 2:
        cases = [(number, second) for number, second in cases if (number + number // 2) % 2 == second]
    draw = random.Random(0)
    pairs = list(permutations(objects[:_EXAMPLE_OBJECTS], 2))
    draw.shuffle(cases)
    draw.shuffle(pairs)
    return tuple(Example((a, b), *case) for (a, b), case in zip(cycle(pairs), cases, strict=False))
