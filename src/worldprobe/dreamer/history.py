"""The checkpoints that a study is about, and the frames that their training kept."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from worldprobe.dreamer.checkpoints import FOLDER, file_key, list_checkpoints, load_checkpoint
from worldprobe.dreamer.networks.architecture import Architecture
from worldprobe.dreamer.training.run import PROBING_SET
from worldprobe.errors import InputError


@dataclass(frozen=True)
class Snapshot:
    path: Path
    weights: str  # a key for them
    step: int
    updates: int


@dataclass(frozen=True)
class TrainingHistory:
    given: str | None  # None for the agent in the package
    shape: Architecture
    snapshots: list[Snapshot]  # oldest first
    environment: str

    @property
    def probing_set(self) -> Path | None:
        folder = self.snapshots[-1].path.absolute().parent
        path = folder.parent / PROBING_SET
        return path if folder.name == FOLDER and path.exists() else None

    @cached_property
    def identity(self) -> dict[str, Any]:
        return {
            "steps": [snapshot.step for snapshot in self.snapshots],
            "weights": [snapshot.weights for snapshot in self.snapshots],
            "probing_set": self.probing_set and file_key(self.probing_set),
        }


def open_history(given: str | os.PathLike[str] | None, most: int, environment: str | None = None) -> TrainingHistory:
    """The newest checkpoint, and up to `most` in all, evenly spaced back to the first."""
    paths = list_checkpoints(given)
    snapshots = {}
    shapes = set()
    for index in sorted(set(np.linspace(len(paths) - 1, 0, min(most, len(paths))).round().astype(int))):
        loaded = load_checkpoint(paths[index])
        environment = loaded.require_environment(environment)
        shapes.add(loaded.agent.shape)
        snapshots[loaded.step] = Snapshot(loaded.path, file_key(loaded.path), loaded.step, loaded.updates)
    if len(shapes) > 1:
        raise InputError(f"{given} holds agents of different sizes. Give one checkpoint, or the folder of one run.")
    name = given if given is None else os.fspath(given)
    in_order = [snapshots[at] for at in sorted(snapshots)]
    return TrainingHistory(name, shapes.pop(), in_order, str(environment))
