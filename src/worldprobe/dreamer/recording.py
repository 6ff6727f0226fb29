"""Frames with their labels: whole episodes, or a run's probing set."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from worldprobe.dreamer.environments.interface import Environment
from worldprobe.dreamer.playing import Frame, Player, Policy
from worldprobe.dreamer.storage import open_tensors, write_tensors


@dataclass(frozen=True)
class Recording:
    images: Tensor  # uint8 (n, 64, 64, 3)
    rows: pd.DataFrame  # one for each image, with the columns of `Frame.row`

    @classmethod
    def of(cls, frames: Sequence[Frame]) -> "Recording":
        images = np.stack([frame.image for frame in frames])
        return cls(torch.from_numpy(images), pd.DataFrame([frame.row for frame in frames]))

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


def record_episodes(environment: Environment, policy: Policy, episodes: int, seed: int) -> Iterator[Recording]:
    """One recording for each episode. With one seed, every policy meets the same maps, and none from training."""
    player = Player(environment, policy, seed, "recording")
    for _ in range(episodes):
        frames = [player.step()]
        while not frames[-1].row["is_last"]:
            frames.append(player.step())
        yield Recording.of(frames)
