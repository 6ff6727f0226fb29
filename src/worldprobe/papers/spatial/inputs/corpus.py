"""The tables of text that one world gives at one preset and seed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import pandas as pd

from worldprobe.core.splits import SPLITS
from worldprobe.papers.spatial.inputs import questions, scene_places, scenes, sentences
from worldprobe.papers.spatial.inputs.objects import draw_pairs, half_for_testing, split_objects
from worldprobe.papers.spatial.inputs.relations import Pair, World
from worldprobe.papers.spatial.presets import PRESETS, Grid, SpatialPreset


def _stacked(column: str, tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat([table.assign(**{column: name}) for name, table in tables.items()], ignore_index=True)


class Corpus:
    def __init__(
        self, world: World, preset: SpatialPreset, seed: int, objects: dict[str, list[str]] | None = None
    ) -> None:
        self.world = world
        self.preset = preset
        self.seed = seed
        self.objects = objects or split_objects(
            world, (preset.paper_objects and world.paper_objects) or world.objects, preset.held_out, seed
        )
        self.statement_pairs = self._pairs(preset.statements)
        self.question_pairs = self._pairs(preset.questions)

    @cached_property
    def antonyms(self) -> "Corpus | None":
        return Corpus(self.world.antonyms, self.preset, self.seed, self.objects) if self.world.antonyms else None

    def halves(self) -> list["Corpus"]:
        """Returns two corpora for cross-validation. Each tests on half of the objects, at the size of "quick"."""
        splits = (half_for_testing(self.objects, self.world, half) for half in range(2))
        return [Corpus(self.world, PRESETS["quick"], self.seed, objects) for objects in splits]

    def _pairs(self, grids: Sequence[Grid]) -> dict[str, list[Pair]]:
        return {split: draw_pairs(self.objects[split], *grid) for split, grid in zip(SPLITS, grids, strict=True)}

    @cached_property
    def statements(self) -> pd.DataFrame:
        return sentences.statements(self.world, self.statement_pairs, self.world.relations, period=True)

    @cached_property
    def last_words(self) -> pd.DataFrame:
        """The `statements` without the rows at the period, which take a third of their tokens."""
        return sentences.statements(self.world, self.statement_pairs, self.world.relations)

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
        world = self.world
        pairs = {"test": draw_pairs(self.objects["test"], *self.preset.composed)}
        composites = world.composites()
        say = partial(sentences.statements, world, pairs)
        tables = {"atoms": say(world.relations, period=True)}
        if world.phrasing.composition:
            tables["composites"] = pd.concat([say(composites[:4], period=True), say(composites[4:])])
        if world.diagonals:
            tables["diagonals"] = say([replace(c, phrase=p) for c, p in zip(composites, world.diagonals, strict=False)])
        if world.diagonal_parts:
            parts = zip(world.relations, world.diagonal_parts, strict=False)
            tables["diagonal parts"] = say([replace(relation, phrase=phrase) for relation, phrase in parts])
        return _stacked("vocabulary", tables)

    @cached_property
    def reworded(self) -> pd.DataFrame:
        """The held-out statements in each other `wording`."""
        pairs = {split: self.statement_pairs[split] for split in ("validation", "test")}
        wordings = self.world.wordings.items()
        return _stacked(
            "wording", {name: sentences.statements(self.world, pairs, relations) for name, relations in wordings}
        )

    @cached_property
    def questions(self) -> pd.DataFrame:
        return questions.questions(self.world, self.question_pairs)

    @cached_property
    def retold(self) -> pd.DataFrame:
        """Some test questions in each other `telling`: a wording, a sentence shape, or the converse."""
        world = self.world
        pairs = {"test": self.question_pairs["test"][: self.preset.transfer_pairs]}
        tables = {name: questions.questions(world, pairs, relations) for name, relations in world.wordings.items()}
        tables |= {
            name: questions.questions(world, pairs, template=shape) for name, shape in world.phrasing.shapes.items()
        }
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
    def scene_objects(self) -> pd.DataFrame:
        return scenes.scenes(self.world, self.objects, dict(zip(SPLITS, self.preset.scenes, strict=True)), self.seed)

    @cached_property
    def scene_pairs(self) -> pd.DataFrame:
        return scenes.object_pairs(self.world, self.scene_objects)

    def _scene_questions(self, opening: str = "") -> pd.DataFrame:
        return scene_places.scene_questions(self.world, self.scene_objects, self.scene_pairs, self.seed, opening)

    @cached_property
    def scenes(self) -> pd.DataFrame:
        """The `scene_objects`, and after them the other places of the same texts, so that each scene runs once."""
        tables = [self.scene_objects, scene_places.within_scenes(self.scene_objects)]
        return pd.concat(
            [*tables, *([self._scene_questions()] if self.world.phrasing.comparison else [])], ignore_index=True
        )

    @cached_property
    def primed(self) -> pd.DataFrame:
        """The questions about scenes, after worked examples."""
        return self._scene_questions(scene_places.worked_scenes(self.world))
