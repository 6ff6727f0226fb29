"""The splits of a world's objects, and the pairs drawn from each split."""

import random
from collections.abc import Mapping, Sequence

from worldprobe.errors import InputError
from worldprobe.papers.spatial.inputs.relations import Pair, World

_FEWEST_HELD_OUT = 3
_MOST_SHARES = (0.2, 0.4)  # Of the objects, for validation and for the test.


def split_objects(world: World, objects: Sequence[str], held_out: tuple[int, int], seed: int) -> dict[str, list[str]]:
    """Splits the objects. `held_out` has the most for validation and the most for the test.

    The objects of the worked examples are always for training.
    """
    shown = {name for example in world.examples for name in example.pair}
    free = [name for name in objects if name not in shown]
    validation, test = (
        min(most, max(_FEWEST_HELD_OUT, round(share * len(objects))))
        for most, share in zip(held_out, _MOST_SHARES, strict=True)
    )
    # In a very small world the examples take so many objects that the test must do with fewer.
    test = min(test, max(_FEWEST_HELD_OUT, len(free) - validation))
    if validation + test > len(free):
        raise InputError(
            f"The examples use all but {len(free)} of the objects. Give the examples objects of their own."
        )
    shuffled = random.Random(seed).sample(free, len(free)) + [name for name in objects if name in shown]
    return {"train": shuffled[validation + test :], "validation": shuffled[test:][:validation], "test": shuffled[:test]}


def half_for_testing(split: Mapping[str, list[str]], world: World, half: int) -> dict[str, list[str]]:
    """Half 0 or 1 of all the objects of a `split`, with a quarter of the others for validation."""
    shown = {name for example in world.examples for name in example.pair}
    every = [name for names in split.values() for name in names]
    free = [name for name in every if name not in shown]
    validation = free[1 - half :: 2][: max(_FEWEST_HELD_OUT, len(free) // 8)]
    test = free[half::2]
    return {
        "train": [name for name in every if name not in {*validation, *test}],
        "validation": validation,
        "test": test,
    }


def draw_pairs(objects: Sequence[str], subjects: int, partners: int) -> list[Pair]:
    """The first `subjects` objects, each with `partners` others, which take turns so that all are used evenly.

    Sentences with one subject share their start, so a further partner costs far less than a further subject.
    """
    subjects = min(subjects, len(objects))
    partners = min(partners, len(objects) - 1)
    pairs = []
    turn = subjects
    for first in objects[:subjects]:
        chosen: list[str] = []
        while len(chosen) < partners:
            turn += 1
            if (second := objects[turn % len(objects)]) != first:
                chosen.append(second)
        pairs += [(first, second) for second in chosen]
    return pairs
