"""Whole episodes, recorded once into shards, so that every subject sees the same frames."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any, Self

import pandas as pd
import torch
from torch import Tensor

from worldprobe.analysis.seeds import derive_seed, generator_for
from worldprobe.core.fingerprints import content_key
from worldprobe.dreamer.environments import make_crafter
from worldprobe.dreamer.environments.interface import Environment
from worldprobe.dreamer.playing import Policy
from worldprobe.dreamer.recording import LANES, Recording, record_episodes
from worldprobe.errors import InputError
from worldprobe.keys import digest
from worldprobe.machine.progress import progress
from worldprobe.store.tensors import open_tensors

PER_SHARD = 20
_SINGLE_FRAMES_A_SHARD = 2_048
_FEWEST_KEPT_FRAMES = 100


def _purpose(shard: int) -> str:
    return f"probing {shard}"


class Frames:
    """A dataset's inputs. `rows` has the labels of every frame, and `numbers` the row numbers of each shard."""

    rows: pd.DataFrame
    numbers: Sequence[Tensor]
    key: str

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Any) -> "SomeFrames":
        return SomeFrames(self, torch.as_tensor(rows))

    @property
    def source(self) -> Self:
        """All frames are a choice among themselves, so that they are read as `SomeFrames` are."""
        return self

    @property
    def chosen(self) -> Tensor:
        return torch.arange(len(self))

    def take(self, rows: Tensor) -> Recording:
        """The frames with these row numbers (m,), in the order given."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class SomeFrames:
    """The frames of a `source` with the row numbers `chosen` (m,). Each keeps its episode's history and draws."""

    source: Frames
    chosen: Tensor

    def __len__(self) -> int:
        return len(self.chosen)

    def __getitem__(self, rows: Any) -> "SomeFrames":
        return SomeFrames(self.source, self.chosen[rows])

    @property
    def key(self) -> str:
        return content_key([self.source.key, self.chosen])

    @property
    def numbers(self) -> list[Tensor]:
        """Its own row numbers, for each of the source's shards that holds any."""
        by_shard = (torch.isin(self.chosen, numbers).nonzero()[:, 0] for numbers in self.source.numbers)
        return [rows for rows in by_shard if len(rows)]


class Episodes(Frames):
    """The images stay on disk."""

    def __init__(self, paths: Sequence[Path], seed: int) -> None:
        self._paths = paths
        self._seed = seed
        tables = [Recording.load(path).rows for path in paths]
        self.rows = pd.concat(tables, ignore_index=True)
        self.numbers = torch.arange(len(self.rows)).split([len(table) for table in tables])
        # The seed and the actions fix the frames.
        self.key = digest(seed, hashlib.sha256(self.rows["action"].to_numpy().tobytes()).hexdigest())

    def shard(self, index: int) -> Recording:
        return Recording.load(self._paths[index])

    def take(self, rows: Tensor) -> Recording:
        for index, numbers in enumerate(self.numbers):
            if torch.equal(rows, numbers):  # A whole shard needs no copy of its images.
                return self.shard(index)
        ordered, order = rows.sort()
        return Recording.joined(list(self._parts(ordered))).take(order.argsort())

    def images(self, rows: Tensor) -> Tensor:
        """Returns the images of these `rows` (m,), as uint8 (m, 64, 64, 3)."""
        return self.take(rows).images

    def _parts(self, ordered: Tensor) -> Iterator[Recording]:
        for index, numbers in enumerate(self.numbers):
            if len(wanted := ordered[(ordered >= numbers[0]) & (ordered <= numbers[-1])]):
                yield self.shard(index).take(wanted - numbers[0])

    def terrain(self, episode: int) -> Tensor:
        """A Crafter episode's map as it began: uint8 (y, x, 3)."""
        from worldprobe.dreamer.environments.crafter import Crafter

        game = Crafter()
        shard, within = divmod(episode, PER_SHARD)
        game.reset(derive_seed(self._seed, _purpose(shard), within))
        return torch.from_numpy(game.terrain())


class SingleFrames(Frames):
    """The frames of the paper's protocol: from the `probing_set` that training kept, or else from the episodes."""

    def __init__(self, probing_set: Path | None, episodes: Episodes, most: int, seed: int) -> None:
        kept = Recording.load(probing_set) if probing_set else None
        pool = kept if kept and len(kept.rows) >= _FEWEST_KEPT_FRAMES else episodes
        self._frames = pool.take(torch.randperm(len(pool.rows), generator=generator_for(seed, "lone frames"))[:most])
        self.origin = "training" if pool is kept else "episodes"
        self.rows = self._frames.rows
        self.numbers = torch.arange(len(self.rows)).split(_SINGLE_FRAMES_A_SHARD)
        self.key = hashlib.sha256(self._frames.images.numpy().data).hexdigest()

    def take(self, rows: Tensor) -> Recording:
        return self._frames.take(rows)


def _opens(path: Path) -> bool:
    try:
        with open_tensors(path, "recording"):
            return True
    except InputError:
        return False


def record(
    folder: Path, policy: Policy, episodes: int, seed: int, make: Callable[[], Environment] = make_crafter
) -> Episodes:
    """Whole shards that are already in `folder` are kept. Each has its own draws, so the rest come out the same."""
    firsts = range(0, episodes, PER_SHARD)
    paths = [folder / f"episodes-{shard:05d}.safetensors" for shard in range(len(firsts))]
    environments = cycle([make() for _ in range(LANES)])
    with progress("Recording episodes", len(paths)) as advance:
        for shard, (first, path) in enumerate(zip(firsts, paths, strict=True)):
            if not _opens(path):
                count = min(PER_SHARD, episodes - first)
                played = Recording.joined(
                    list(record_episodes(environments.__next__, policy, count, seed, _purpose(shard)))
                )
                played.rows["episode"] += first
                played.save(path)
            advance(1)
    return Episodes(paths, seed)
