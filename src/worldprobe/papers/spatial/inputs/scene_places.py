"""The other places at which a scene might be held: in its statements, at its end, and at a question about it."""

import random
from itertools import permutations

import numpy as np
import pandas as pd

from worldprobe.papers.spatial.inputs.relations import World
from worldprobe.papers.spatial.inputs.scenes import draw_scene

# A probe learns as much from a few pairs of each scene, and every question costs tokens.
_TRAINING_QUESTIONS = 4


def within_scenes(rows: pd.DataFrame) -> pd.DataFrame:
    """From the rows of `scenes`: each object at its name in its last `statement`, and each scene at its `end`."""
    still = rows[rows["read"] == "still"]
    told = still.assign(text=[text[:length] for text, length in zip(still["text"], still["told"], strict=True)])
    name_end = told["last_named"] + told["object"].str.len()
    statements = told.assign(read="statement", start=told["last_named"], end=name_end)
    ends = told.assign(read="end", start=told["told"] - 1, end=told["told"]).drop_duplicates("scene")
    return pd.concat([statements, ends], ignore_index=True)


def worked_scenes(world: World) -> str:
    """A scene of three objects for each worked example, with a question of one hop and of two in turn."""
    draw = random.Random(0)
    phrasing = world.phrasing
    lines = list[str]()
    objects = sorted({name for example in world.examples for name in example.pair})
    while len(objects) >= 3 and len(lines) < len(world.examples):
        relation = world.relations[world.examples[len(lines)].relation]
        hops = 1 + len(lines) % 2
        scene = draw_scene(draw, world, objects, 3, world.axes)
        for a, b in permutations(range(3), 2):
            if np.array_equal(scene.positions[a] - scene.positions[b], hops * np.array(relation.vector)):
                answer = phrasing.state((scene.names[a], scene.names[b]), relation.phrase, phrasing.comparison)
                lines.append(f"{scene.text}{phrasing.gap}{answer}\n")
                break
    return "".join(lines)


def scene_questions(
    world: World, rows: pd.DataFrame, pairs: pd.DataFrame, seed: int, opening: str = ""
) -> pd.DataFrame:
    """A `question` for each of the still `pairs` of the scenes' `rows`, read at its last token, after the `opening`.

    `pair` is its number among the pairs. `sign` is -1 where it asks about them the other way round. Its coordinates
    and sums are those of the `object` that is asked about, less those of its `partner`.
    """
    draw = np.random.default_rng(seed)
    phrasing = world.phrasing
    asked = pairs[pairs["read"] == "still"].sample(frac=1, random_state=draw)
    is_kept = (asked["split"] != "train") | (asked.groupby("scene").cumcount() < _TRAINING_QUESTIONS)
    asked = asked[is_kept].sort_index()
    # Otherwise the object that was placed later would always be the one that is asked about.
    sign = draw.choice([1, -1], len(asked))
    own, other = (rows.iloc[np.where(sign == side, asked["a"], asked["b"])].reset_index(drop=True) for side in (1, -1))
    texts = [
        f"{opening}{text[:told]}{phrasing.gap}{phrasing.until('phrase', pair, template=phrasing.comparison)}".rstrip()
        for text, told, pair in zip(
            own["text"], own["told"], zip(own["object"], other["object"], strict=True), strict=True
        )
    ]
    ends = np.array([len(text) for text in texts])
    table = own.assign(text=texts, start=ends - 1, end=ends, read="question", partner=other["object"])
    numbers = [*world.coordinates, *(f"sum_{axis}" for axis in world.coordinates)]
    table[numbers] = own[numbers] - other[numbers]
    return table.assign(pair=asked.index, sign=sign)
