"""A world of relations between two objects: its axes, its words for them, and the sentences that tell them."""

from dataclasses import asdict, dataclass, field
from itertools import combinations
from typing import NamedTuple

from worldprobe.keys import digest
from worldprobe.papers.spatial.inputs.phrasing import ENGLISH, Phrasing

Vector = tuple[int, ...]
Pair = tuple[str, str]


def coordinate_names(count: int) -> list[str]:
    return ["x", "y", "z", *(f"x{number}" for number in range(4, count + 1))][:count]


@dataclass(frozen=True)
class Relation:
    """In "The A is `phrase` the B", A lies at `vector` from B. `word` is the part of the phrase that names it."""

    name: str
    phrase: str
    word: str
    vector: Vector  # Of three coordinates, or one for each axis if there are more.

    @property
    def word_start(self) -> int:
        """The index of `word` in the phrase. A match of the whole word counts before one inside another word."""
        return max(f" {self.phrase} ".find(f" {self.word} "), self.phrase.index(self.word))

    @property
    def stem(self) -> str:
        """The phrase up to the end of its word, which is as much as an answer needs."""
        return self.phrase[: self.word_start + len(self.word)]


@dataclass(frozen=True)
class Composite:
    phrase: str
    parts: tuple[Relation, Relation]

    @property
    def name(self) -> str:
        return "+".join(part.name for part in self.parts)

    @property
    def vector(self) -> Vector:
        return tuple(a + b for a, b in zip(self.parts[0].vector, self.parts[1].vector, strict=True))


class Example(NamedTuple):
    pair: Pair
    relation: int
    asks_second: bool


@dataclass(frozen=True)
class World:
    """`relations` come in opposite pairs, one pair to an axis. The first two axes make the plane."""

    topic: str
    relations: tuple[Relation, ...]
    phrasing: Phrasing
    objects: tuple[str, ...]
    examples: tuple[Example, ...]
    paper_objects: tuple[str, ...] = ()
    # Other words for the same relations, in their order.
    wordings: dict[str, tuple[Relation, ...]] = field(default_factory=dict)
    # Single words for the plane's four diagonals, and for the plane's relations in the same vocabulary.
    diagonals: tuple[str, ...] = ()
    diagonal_parts: tuple[str, ...] = ()
    # Opposites of another kind. Each keeps the name of the relation that it stands in for, so that tables line up.
    antonyms: "World | None" = None

    @property
    def names(self) -> list[str]:
        return [relation.name for relation in self.relations]

    @property
    def axes(self) -> int:
        return len(self.relations) // 2

    @property
    def spans(self) -> list[int]:
        """The numbers of leading axes that are studied together: the plane, three, and all."""
        return sorted({min(count, self.axes) for count in (2, 3, self.axes)})

    @property
    def coordinates(self) -> list[str]:
        return coordinate_names(len(self.relations[0].vector))

    @property
    def key(self) -> str:
        """A hash of the world. It leaves out the default `comparison`, so that a run of 0.1.0 can still be resumed."""
        usual = [("comparison", ""), ("comparison", ENGLISH.comparison)]
        return digest(asdict(self, dict_factory=lambda parts: dict(part for part in parts if part not in usual)))

    def opposite(self, relation: Relation) -> Relation:
        """Opposites stand side by side, so their indices differ in the last bit."""
        return self.relations[self.names.index(relation.name) ^ 1]

    def composites(self, axes: int | None = None) -> list[Composite]:
        """Every sum of two relations on different axes among the first `axes`, those of earlier axes first."""
        pairs = [(i, j) for i, j in combinations(range(2 * (axes or self.axes)), 2) if i // 2 != j // 2]
        parts = [(self.relations[i], self.relations[j]) for i, j in sorted(pairs, key=lambda pair: pair[1] // 2)]
        return [Composite(self.phrasing.compose(a.stem, b.phrase), (a, b)) for a, b in parts]
