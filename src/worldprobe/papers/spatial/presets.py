"""How much text each experiment gets, and what makes one run another."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class Grid(NamedTuple):
    """Pairs of objects: so many first objects, each with so many partners."""

    subjects: int
    partners: int


@dataclass(frozen=True)
class SpatialPreset:
    """Each triple is for the training, validation and test objects."""

    held_out: tuple[int, int]  # The most validation and test objects. The rest are for training.
    statements: tuple[Grid, Grid, Grid]
    questions: tuple[Grid, Grid, Grid]
    composed: Grid
    scenes: tuple[int, int, int]
    two_sentence_pairs: int
    transfer_pairs: int  # Also the pairs that erasure is tested on.
    steering_cases: tuple[int, int]  # For each target relation: validation, test.
    edit_cases: tuple[int, int]  # In all: validation, test.
    reading_strengths: tuple[float, ...] = (0.25, 0.5, 1.0, 2.0, 4.0)
    alignment_steps: int = 60
    paper_objects: bool = False  # Whether the paper's own objects are used, where the world lists them.
    cross_validates: bool = False  # Whether claims are cross-validated, since the test objects are too few for them.


PRESETS = {
    "smoke": SpatialPreset(
        held_out=(32, 40),
        statements=(Grid(4, 3), Grid(2, 2), Grid(2, 2)),
        questions=(Grid(2, 2), Grid(1, 2), Grid(1, 2)),
        composed=Grid(2, 2),
        scenes=(12, 6, 3),
        two_sentence_pairs=3,
        transfer_pairs=2,
        steering_cases=(1, 2),
        edit_cases=(2, 6),
        reading_strengths=(1.0,),
        alignment_steps=3,
    ),
    "quick": SpatialPreset(
        held_out=(32, 40),
        statements=(Grid(28, 6), Grid(12, 3), Grid(24, 3)),
        questions=(Grid(22, 2), Grid(8, 2), Grid(18, 2)),
        composed=Grid(8, 5),
        scenes=(450, 80, 200),
        two_sentence_pairs=21,
        transfer_pairs=8,
        steering_cases=(10, 30),
        edit_cases=(30, 72),
    ),
    "paper": SpatialPreset(
        held_out=(5, 5),
        statements=(Grid(42, 41), Grid(5, 4), Grid(5, 4)),
        questions=(Grid(42, 6), Grid(5, 4), Grid(5, 4)),
        composed=Grid(5, 4),
        scenes=(2000, 200, 400),
        two_sentence_pairs=20,
        transfer_pairs=20,
        steering_cases=(30, 100),
        edit_cases=(60, 120),
        paper_objects=True,
        cross_validates=True,
    ),
}

_PAPER_LAYERS = (8, 16, 24)
_PAPER_DEPTH = 28


@dataclass(frozen=True)
class SpatialSettings:
    """The settings that identify a run. The experiments are not among them, since more can be added later."""

    model: str
    revision: str | None
    preset: str
    seed: int
    layers: list[int]
    dtype: str
    controls: bool
    relations: str

    def command(self, experiment: str, out: Path | None, controls: bool) -> str:
        words = ["worldprobe", "spatial", "--model", self.model, "--preset", self.preset, "--seed", str(self.seed)]
        words += ["--layers", ",".join(map(str, self.layers)), "--experiments", experiment]
        words += ["--relations", self.relations] if self.relations != "space" else []
        words += ["--revision", self.revision] if self.revision else []
        words += ["--dtype", self.dtype] if self.dtype != "float32" else []
        words += [] if controls else ["--no-controls"]
        return shlex.join(words + (["--out", os.fspath(out)] if out else []))


def default_layers(depth: int) -> list[int]:
    return sorted({max(1, round(layer * depth / _PAPER_DEPTH)) for layer in _PAPER_LAYERS})
