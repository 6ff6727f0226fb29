"""The objects of the sentences, their splits, and the pairs drawn from each split."""

import random
from collections.abc import Sequence

SPLITS = ("train", "validation", "test")

Pair = tuple[str, str]


def _nouns(text: str) -> tuple[str, ...]:
    return tuple(text.split())


# Appendix B of Tehenan et al., which lists "lamp" twice.
PAPER_OBJECTS = _nouns("""
    book mug lamp phone remote cushion plate notebook pen cup clock chair table keyboard mouse bottle plant vase wallet
    bag shoe hat pencil eraser folder speaker picture mirror pillow blanket carpet painting flower stapler calculator
    projector monitor printer scanner microphone camera laptop tablet stool bench armchair recliner footstool rug
    curtain chandelier candle
""")

# Things that can be put anywhere. A "roof" or a "floor" would give its position away.
OBJECTS = _nouns("""
    anchor arrow axe badge bag ball balloon banana barrel basket battery bead bell belt bench bicycle blanket bolt
    bone book boot bottle box bracelet brick brush bucket bulb button cabinet cable cage cake camera candle canvas
    card carrot cart chain chair cheese clock cloth coat coin comb compass computer cookie crown crystal cube cup
    desk diamond diary dish doll dress drill drum egg envelope fan feather flag flower flute folder fork frame glass
    globe glove guitar hammer harp hat helmet hook horn hose jacket jar key keyboard knife ladder lamp laptop leaf
    lemon lens letter lock log magazine magnet map marble mask medal melon microscope mirror monitor mouse mug
    mushroom nail napkin necklace needle net newspaper notebook onion orange package painting pan peach pear pen
    pencil pepper phone photo piano pie pillow pin pipe pizza plant plate poster pot potato printer pump pumpkin
    puzzle radio ribbon ring robot rock rope ruler sandwich scarf screw sheet shell shield shirt shoe sign soap sock
    sofa sponge spoon stamp statue stick stone stool sweater sword table tablet telescope ticket tomato toy tray
    umbrella vase violin wallet
""")


def split_objects(objects: Sequence[str], validation: int, test: int, seed: int) -> dict[str, list[str]]:
    shuffled = random.Random(seed).sample(objects, len(objects))
    held_out = validation + test
    return {"train": shuffled[held_out:], "validation": shuffled[test:held_out], "test": shuffled[:test]}


def draw_pairs(objects: Sequence[str], subjects: int, partners: int) -> list[Pair]:
    """The first `subjects` objects, each with `partners` others, which take turns so that all are used evenly.

    Sentences with one subject share their start, so a further partner costs far less than a further subject.
    """
    subjects, partners = min(subjects, len(objects)), min(partners, len(objects) - 1)
    pairs, turn = [], subjects
    for first in objects[:subjects]:
        chosen: list[str] = []
        while len(chosen) < partners:
            turn += 1
            if (second := objects[turn % len(objects)]) != first:
                chosen.append(second)
        pairs += [(first, second) for second in chosen]
    return pairs
