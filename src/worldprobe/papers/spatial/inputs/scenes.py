"""Scenes: objects on a grid, told one unit step at a time, in shuffled order and among distractors."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from worldprobe.papers.spatial.inputs.relations import Relation, World
from worldprobe.papers.spatial.inputs.sentences import coordinates

SIZES = (2, 3, 4, 5, 6)
# Larger scenes hold most of the pairs that are never mentioned together.
_SIZE_WEIGHTS = (1, 1, 2, 3, 5)


@dataclass(frozen=True)
class Scene:
    names: list[str]
    positions: np.ndarray  # (objects, coordinates)
    links: list[tuple[int, int]]  # The pairs that are mentioned together.
    text: str
    mentions: list[list[int]]  # For each object, the characters at which the statements name it.


def _free_step(draw: random.Random, positions: np.ndarray, anchors: Sequence[int], steps: Sequence[Relation]) -> tuple:
    taken = positions.tolist()
    options = [(at, step) for at in anchors for step in steps if (positions[at] + step.vector).tolist() not in taken]
    return draw.choice(options)


def draw_scene(draw: random.Random, world: World, objects: Sequence[str], size: int, dimensions: int) -> Scene:
    """A random tree on the grid, with no two objects in one place."""
    names = draw.sample(objects, size)
    positions = np.zeros((1, len(world.coordinates)), dtype=int)
    phrasing = world.phrasing
    links = []
    sentences = []
    for new in range(1, size):
        anchor, step = _free_step(draw, positions, range(new), world.relations[: 2 * dimensions])
        positions = np.vstack([positions, positions[anchor] + step.vector])
        links.append((new, anchor))
        tellings = [((names[new], names[anchor]), step), ((names[anchor], names[new]), world.opposite(step))]
        pair, relation = draw.choice(tellings)
        starts = [len(phrasing.until(slot, pair, relation.phrase)) for slot in ("first", "second")]
        sentences.append((phrasing.state(pair, relation.phrase), dict(zip(pair, starts, strict=True))))
    if phrasing.distractors:
        template = draw.choice(phrasing.distractors)
        sentences.append((phrasing.distract(template, draw.choice([*names, draw.choice(objects)])), {}))
    draw.shuffle(sentences)
    mentions: dict[str, list[int]] = {name: [] for name in names}
    told = 0
    for sentence, named in sentences:
        for name, start in named.items():
            mentions[name].append(told + start)
        told += len(sentence) + len(phrasing.gap)
    return Scene(names, positions, links, phrasing.gap.join(text for text, _ in sentences), list(mentions.values()))


def move_one(draw: random.Random, world: World, scene: Scene, dimensions: int) -> tuple[Scene, int]:
    """The scene after one object has moved next to another, and which one it was."""
    mover = draw.randrange(len(scene.names))
    others = [at for at in range(len(scene.names)) if at != mover]
    anchor, step = _free_step(draw, scene.positions, others, world.relations[: 2 * dimensions])
    positions = scene.positions.copy()
    positions[mover] = positions[anchor] + step.vector
    told = world.phrasing.state((scene.names[mover], scene.names[anchor]), step.phrase, world.phrasing.move)
    return replace(scene, positions=positions, text=scene.text + world.phrasing.gap + told), mover


def _rows(world: World, scene: Scene, truth: Mapping[str, object], mover: int | None) -> list[dict]:
    size = len(scene.names)
    linked = np.zeros((size, size))
    linked[tuple(zip(*scene.links, strict=True))] = 1
    linked += linked.T
    within_reach = [np.linalg.matrix_power(linked + np.eye(size), steps) > 0 for steps in range(size)]
    hops = size - np.sum(within_reach, axis=0)
    sums = (linked.sum(axis=1)[:, None] * scene.positions - linked @ scene.positions).astype(int)
    texts = [scene.text + world.phrasing.gap + world.phrasing.mention(name) for name in scene.names]
    return [
        {"text": text, "start": len(text) - len(name), "end": len(text), "told": len(scene.text), **truth}
        | {"read": "still" if mover is None else "moved", "object": name, "member": i, "is_mover": i == mover}
        | coordinates(scene.positions[i].tolist())
        | coordinates(sums[i].tolist(), "sum_")
        | {"links": int(linked[i].sum()), "hops": hops[i].tolist()}
        | {"first_named": scene.mentions[i][0], "last_named": scene.mentions[i][-1]}
        for i, (name, text) in enumerate(zip(scene.names, texts, strict=True))
    ]


def scenes(world: World, objects: Mapping[str, Sequence[str]], counts: Mapping[str, int], seed: int) -> pd.DataFrame:
    """One row for each object of each scene, read where it is named again after the scene.

    `read` is "still" or, after a move in every third scene, "moved". `x`, `y`, `z` are the object's position, and
    the scene is the first `told` characters.
    In still rows, `sum_x`... add up the `links` relations stated about the object, and `hops` lists its distance in
    sentences from each `member` of the scene. `first_named` and `last_named` are where the statements name it.
    """
    draw = random.Random(seed)
    rows = []
    number = 0
    for split, count in counts.items():
        for _ in range(count):
            size = min(draw.choices(SIZES, _SIZE_WEIGHTS)[0], len(objects[split]))
            dimensions = (world.spans[0], world.axes)[number % 2]
            scene = draw_scene(draw, world, objects[split], size, dimensions)
            truth = {"split": split, "scene": number, "size": size, "dimensions": dimensions}
            rows += _rows(world, scene, truth, None)
            if number % 3 == 0 and world.phrasing.move:
                moved, mover = move_one(draw, world, scene, dimensions)
                rows += _rows(world, moved, truth, mover)
            number += 1
    return pd.DataFrame(rows)


def object_pairs(world: World, rows: pd.DataFrame) -> pd.DataFrame:
    """Each pair within a scene, once: its row numbers `a` and `b`, objects `first` and `second`, `hops` and offset."""
    numbered = rows.assign(row=np.arange(len(rows)))
    both = numbered.merge(
        numbered[["scene", "read", "member", "row", "object"]], on=["scene", "read"], suffixes=("", "_b")
    )
    both = both[both["member"] > both["member_b"]].reset_index(drop=True)
    pairs = both[["split", "scene", "read", "size", "dimensions"]].assign(
        a=both["row"],
        b=both["row_b"],
        first=both["object"],
        second=both["object_b"],
        hops=[hops[member] for hops, member in zip(both["hops"], both["member_b"], strict=True)],
    )
    positions = rows[world.coordinates].to_numpy()
    pairs[world.coordinates] = positions[pairs["a"]] - positions[pairs["b"]]
    return pairs
