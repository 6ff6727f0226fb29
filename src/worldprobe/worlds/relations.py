"""Relations between two objects: three axes of space, and three of antonyms that serve as a control."""

from dataclasses import dataclass, field, replace
from itertools import combinations

Vector = tuple[int, ...]


@dataclass(frozen=True)
class Relation:
    """In "The A is `phrase` the B", A lies at `vector` from B. `word` is the part of the phrase that names it."""

    name: str
    phrase: str
    word: str
    vector: Vector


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


@dataclass(frozen=True)
class World:
    """`relations` come in opposite pairs, one pair to an axis. The first two axes make the plane."""

    relations: tuple[Relation, ...]
    composition: str
    # Other words for the same relations, in their order. None contains the word that it stands for.
    wordings: dict[str, tuple[Relation, ...]] = field(default_factory=dict)
    # Single words for the plane's four diagonals, and for the plane's relations in the same vocabulary.
    compass_diagonals: tuple[str, ...] = ()
    compass_points: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        return [relation.name for relation in self.relations]

    def opposite(self, relation: Relation) -> Relation:
        return self.relations[self.names.index(relation.name) ^ 1]

    def composites(self) -> list[Composite]:
        """Every sum of two relations on different axes, the plane's four first."""
        pairs = [(i, j) for i, j in combinations(range(len(self.relations)), 2) if i // 2 != j // 2]
        parts = [(self.relations[i], self.relations[j]) for i, j in sorted(pairs, key=lambda pair: pair[1] >= 4)]
        return [Composite(self.composition.format(_stem(a), b.phrase), (a, b)) for a, b in parts]


def _stem(relation: Relation) -> str:
    return relation.phrase[: relation.phrase.index(relation.word) + len(relation.word)]


_RELATIONS = (
    Relation("above", "above", "above", (0, 1, 0)),
    Relation("below", "below", "below", (0, -1, 0)),
    Relation("left", "to the left of", "left", (-1, 0, 0)),
    Relation("right", "to the right of", "right", (1, 0, 0)),
    Relation("front", "in front of", "front", (0, 0, 1)),
    Relation("behind", "behind", "behind", (0, 0, -1)),
)


def _reworded(*phrases: str) -> tuple[Relation, ...]:
    """Each phrase starts with its word, or has it between stars."""
    return tuple(
        replace(
            relation, phrase=phrase.replace("*", ""), word=phrase.split("*")[1] if "*" in phrase else phrase.split()[0]
        )
        for relation, phrase in zip(_RELATIONS, phrases, strict=True)
    )


SPACE = World(
    _RELATIONS,
    composition="diagonally {} and {}",
    wordings={
        "over": _reworded("over", "under", "west of", "east of", "ahead of", "in *back* of"),
        "higher": _reworded("higher than", "lower than", "to *port* of", "to *starboard* of", "nearer than", "beyond"),
    },
    compass_diagonals=("northwest of", "northeast of", "southwest of", "southeast of"),
    compass_points=("north of", "south of", "west of", "east of"),
)

# Each antonym keeps the name of the relation that it stands in for, so that the two line up in every table.
ANTONYMS = World(
    _reworded("older than", "newer than", "cheaper than", "costlier than", "heavier than", "lighter than"),
    composition="both {} and {}",
)
