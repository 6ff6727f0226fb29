"""Frames with their labels: whole episodes, or a run's probing set."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from worldprobe.dreamer.environments.interface import Environment
from worldprobe.dreamer.playing import Frame, Player, Policy
from worldprobe.store.tensors import open_tensors, write_tensors

LANES = 10


@dataclass(frozen=True)
class Recording:
    images: Tensor  # uint8 (n, 64, 64, 3)
    rows: pd.DataFrame  # one for each image, with the columns of `Frame.row`

    @classmethod
    def of(cls, frames: Sequence[Frame]) -> "Recording":
        images = np.stack([frame.image for frame in frames])
        return cls(torch.from_numpy(images), pd.DataFrame([frame.row for frame in frames]))

    @classmethod
    def joined(cls, parts: Sequence["Recording"]) -> "Recording":
        rows = pd.concat([part.rows for part in parts], ignore_index=True)
        return cls(torch.cat([part.images for part in parts]), rows)

    def take(self, rows: Tensor) -> "Recording":
        return Recording(self.images[rows], self.rows.iloc[rows.numpy()].reset_index(drop=True))

    def frames(self) -> list[Frame]:
        return [Frame(*pair) for pair in zip(self.images.numpy(), self.rows.to_dict("records"), strict=True)]

    def column(self, name: str) -> Tensor:
        return torch.tensor(self.rows[name].to_numpy())

    def save(self, path: Path) -> None:
        columns = {f"rows/{name}": self.column(name) for name in self.rows}
        write_tensors(path, "recording", {"images": self.images, **columns}, columns=list(self.rows))

    @classmethod
    def load(cls, path: Path) -> "Recording":
        with open_tensors(path, "recording") as stored:
            rows = pd.DataFrame({name: stored[f"rows/{name}"].numpy() for name in stored.record["columns"]})
            return cls(stored["images"].clone(), rows)


def record_episodes(
    make_environment: Callable[[], Environment], policy: Policy, episodes: int, seed: int, purpose: str = "recording"
) -> Iterator[Recording]:
    """Yields one recording for each episode, in order. With one seed, every policy meets the same maps."""
    player = Player([make_environment() for _ in range(min(episodes, LANES))], policy, seed, purpose)
    frames: dict[int, list[Frame]] = defaultdict(list)
    for episode in range(episodes):
        while not (frames[episode] and frames[episode][-1].row["is_last"]):
            for frame in player.step(episodes):
                frames[frame.row["episode"]].append(frame)
        yield Recording.of(frames.pop(episode))
