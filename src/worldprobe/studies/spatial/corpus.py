"""The tables of text that one world gives at one preset and seed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import pandas as pd

from worldprobe.studies.spatial.presets import Grid, Preset
from worldprobe.worlds import questions, scenes, sentences
from worldprobe.worlds.objects import SPLITS, Pair, draw_pairs, split_objects
from worldprobe.worlds.relations import World


def _stacked(column: str, tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat([table.assign(**{column: name}) for name, table in tables.items()], ignore_index=True)


class Corpus:
    def __init__(self, world: World, preset: Preset, seed: int) -> None:
        self.world, self.preset, self.seed = world, preset, seed
        self.objects = split_objects(preset.objects, *preset.held_out, seed)
        self.statement_pairs = self._pairs(preset.statements)
        self.question_pairs = self._pairs(preset.questions)

    def _pairs(self, grids: Sequence[Grid]) -> dict[str, list[Pair]]:
        return {split: draw_pairs(self.objects[split], *grid) for split, grid in zip(SPLITS, grids, strict=True)}

    @cached_property
    def statements(self) -> pd.DataFrame:
        return sentences.statements(self.statement_pairs, self.world.relations, period=True)

    @cached_property
    def continued(self) -> pd.DataFrame:
        pairs = self.statement_pairs["test"][: self.preset.two_sentence_pairs]
        return sentences.continued_statements(self.world, pairs, self.objects["test"])

    @cached_property
    def mentions(self) -> pd.DataFrame:
        pairs = self.statement_pairs["test"][: self.preset.two_sentence_pairs]
        return sentences.mentions(self.world, pairs, self.objects["test"])

    @cached_property
    def composed(self) -> pd.DataFrame:
        """Atomic and composed relations on the same pairs. `vocabulary` tells them apart."""
        world, pairs = self.world, {"test": draw_pairs(self.objects["test"], *self.preset.composed)}
        composites = world.composites()
        tables = {
            "atoms": sentences.statements(pairs, world.relations, period=True),
            "composites": pd.concat(
                [sentences.statements(pairs, composites[:4], period=True), sentences.statements(pairs, composites[4:])]
            ),
        }
        if world.compass_diagonals:
            diagonals = zip(composites, world.compass_diagonals, strict=False)
            points = zip(world.relations, world.compass_points, strict=False)
            tables["compass diagonals"] = sentences.statements(pairs, [replace(c, phrase=p) for c, p in diagonals])
            tables["compass points"] = sentences.statements(pairs, [replace(r, phrase=p) for r, p in points])
        return _stacked("vocabulary", tables)

    @cached_property
    def reworded(self) -> pd.DataFrame:
        """The held-out statements in each other `wording`."""
        pairs = {split: self.statement_pairs[split] for split in ("validation", "test")}
        wordings = self.world.wordings.items()
        return _stacked("wording", {name: sentences.statements(pairs, relations) for name, relations in wordings})

    @cached_property
    def questions(self) -> pd.DataFrame:
        return questions.questions(self.world, self.question_pairs)

    @cached_property
    def retold(self) -> pd.DataFrame:
        """Some test questions in each other `telling`: a wording, a sentence shape, or the converse."""
        world, pairs = self.world, {"test": self.question_pairs["test"][: self.preset.transfer_pairs]}
        tables = {name: questions.questions(world, pairs, relations) for name, relations in world.wordings.items()}
        tables |= {name: questions.questions(world, pairs, template=shape) for name, shape in questions.SHAPES.items()}
        tables["converse"] = questions.questions(world, {"test": [(b, a) for a, b in pairs["test"]]})
        return _stacked("telling", tables)

    @cached_property
    def told(self) -> pd.DataFrame:
        """The training questions' statements, read at the relation's `word` and at what comes `after` it."""
        rows = self.questions.query("split == 'train' and asked == 'first'")
        return _stacked(
            "read",
            {
                "word": rows.assign(start=rows["word_start"], end=rows["word_end"]),
                "after": rows.assign(start=rows["word_end"], end=rows["question_start"]),
            },
        )

    @cached_property
    def scenes(self) -> pd.DataFrame:
        return scenes.scenes(self.world, self.objects, dict(zip(SPLITS, self.preset.scenes, strict=True)), self.seed)

    @cached_property
    def scene_pairs(self) -> pd.DataFrame:
        return scenes.object_pairs(self.scenes)
