"""The replay: the lanes' rows, interleaved in a ring, each with the recurrent state that the agent last had there."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldprobe.dreamer.networks.architecture import Architecture
from worldprobe.dreamer.networks.dynamics import State
from worldprobe.dreamer.playing import Frame
from worldprobe.dreamer.training.losses import ReplayBatch
from worldprobe.store.tensors import open_tensors, write_tensors

_CHUNK_ROWS = 4096
_SCALARS = {"action": "int16", "reward": "float32", "is_first": "bool", "is_last": "bool", "is_terminal": "bool"}
# Frames never change, while training rewrites the context, so they are saved apart.
_PARTS = {"frames": ("image", *_SCALARS), "context": ("deter", "stoch")}


def _layout(shape: Architecture) -> dict[str, tuple[tuple[int, ...], str]]:
    # deter lies in [-1, 1], where float16 is finer than the bfloat16 in which the official code computes it.
    context = {"deter": ((shape.deter,), "float16"), "stoch": ((shape.latents,), "uint8")}
    return {"image": ((64, 64, 3), "uint8"), **{name: ((), dtype) for name, dtype in _SCALARS.items()}, **context}


def row_bytes(shape: Architecture) -> int:
    return sum(np.empty(size, dtype).nbytes for size, dtype in _layout(shape).values())


class Replay:
    """Holds the newest `capacity` rows. A window is one row of context, and then `length` rows to train on."""

    def __init__(self, shape: Architecture, capacity: int, length: int, lanes: int) -> None:
        self.shape = shape
        self.capacity = capacity
        self.window = length + 1
        self.lanes = lanes
        # The system hands over zeroed pages as they are first written, so memory grows with the rows.
        self.columns = {name: np.zeros((capacity, *size), dtype) for name, (size, dtype) in _layout(shape).items()}
        self.added = 0
        self._fresh = 0  # counts the windows that have had their turn as fresh ones
        self._files: dict[str, str] = {}
        self._changed: dict[str, set[int]] = {part: set() for part in _PARTS}

    @property
    def windows(self) -> int:
        return max(0, min(self.added, self.capacity) - (self.window - 1) * self.lanes)

    def add(self, frames: Sequence[Frame], states: State) -> None:
        """Adds a frame from each lane, and the states (lanes, ...) in which the agent saw them."""
        places = (self.added + np.arange(self.lanes)) % self.capacity
        self.columns["image"][places] = [frame.image for frame in frames]
        for name in _SCALARS:
            self.columns[name][places] = [frame.row[name] for frame in frames]
        self._changed["frames"].update((places // _CHUNK_ROWS).tolist())
        self.set_context(places, states)
        self.added += self.lanes

    def sample(self, size: int, random: np.random.Generator, device: torch.device) -> tuple[ReplayBatch, np.ndarray]:
        """Fresh windows that do not overlap come first, and uniform draws fill up. Also returns the places (T, B)."""
        oldest = max(0, self.added - self.capacity)
        starts: list[int] = []
        while len(starts) < size:
            turn, lane = divmod(self._fresh, self.lanes)
            if (start := turn * self.window * self.lanes + lane) >= oldest + self.windows:
                break
            self._fresh += 1
            if start >= oldest:
                starts.append(start)
        starts += (oldest + random.integers(self.windows, size=size - len(starts))).tolist()
        places = (self.lanes * np.arange(self.window)[:, None] + starts) % self.capacity

        def take(name: str, where: np.ndarray) -> Tensor:
            return torch.from_numpy(self.columns[name][where]).to(device)

        stoch = torch.nn.functional.one_hot(take("stoch", places[0]).long(), self.shape.classes)
        batch = ReplayBatch(
            previous=take("action", places[:-1]).long(),
            deter=take("deter", places[0]).float(),
            stoch=stoch.flatten(1).float(),
            **{name: take(name, places[1:]) for name in ("image", "reward", "is_first", "is_last", "is_terminal")},
        )
        return batch, places[1:]

    def skip_fresh(self) -> None:
        """Leave the windows so far to the uniform draws. A long queue of fresh ones would be learned in its order."""
        self._fresh = self.added // (self.window * self.lanes) * self.lanes

    def set_context(self, places: np.ndarray, states: State) -> None:
        classes = states.stoch.unflatten(-1, (self.shape.latents, -1)).argmax(-1)
        self.columns["deter"][places] = states.deter.half().cpu().numpy()
        self.columns["stoch"][places] = classes.cpu().numpy()
        self._changed["context"].update((places // _CHUNK_ROWS).ravel().tolist())

    def save(self, folder: Path) -> dict[str, Any]:
        """Write the chunks that have changed, under new names, and return the record from which `restore` works.

        The files of the previous record stay whole until `prune`, so a kill at any moment leaves one that is complete.
        """
        for part, chunks in self._changed.items():
            for chunk in sorted(chunks):
                rows = slice(chunk * _CHUNK_ROWS, min((chunk + 1) * _CHUNK_ROWS, self.added))
                key = f"{part}-{chunk:04d}"
                self._files[key] = f"{key}-{self.added}.safetensors"
                tensors = {name: torch.from_numpy(self.columns[name][rows]) for name in _PARTS[part]}
                write_tensors(folder / self._files[key], "replay", tensors, start=rows.start)
            chunks.clear()
        return {"added": self.added, "fresh": self._fresh, "files": dict(self._files)}

    def prune(self, folder: Path) -> None:
        kept = set(self._files.values())
        for part in _PARTS:
            for path in folder.glob(f"*{part}-*.safetensors*"):
                if path.name not in kept:
                    path.unlink()

    def restore(self, folder: Path, record: dict[str, Any]) -> None:
        """Fills the ring a chunk at a time, so that resuming takes no more memory than training."""
        self.added = record["added"]
        self._fresh = record["fresh"]
        self._files = dict(record["files"])
        for file in self._files.values():
            with open_tensors(folder / file, "replay") as stored:
                start = stored.record["start"]
                for name, tensor in stored.items():
                    self.columns[name][start : start + len(tensor)] = tensor.numpy()
