"""Activations, in memory or in a store of safetensors shards."""

import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from worldprobe.errors import InputError
from worldprobe.machine.default_device import cpu_by_default
from worldprobe.store.files import openable, write_whole
from worldprobe.store.records import AnotherRun, read_versioned, write_json

log = logging.getLogger("worldprobe")

FORMAT = 1
MANIFEST = "activations.json"
_HELD_NUMBERS = 2**26
_BLOCK_ROWS = 2_048

SiteName = int | str
Blocks = Iterator[tuple[Tensor, Tensor]]


@cpu_by_default
class Activations:
    """A table of `rows`, and for each of the `sites` a float32 tensor (len(rows), d): `activations[site]`.

    Stored sites are read from disk on each access, so that only the ones in use take memory.
    `method` says how they were computed: "tree" or "plain" for a language model, "history" or "lone" for an agent.
    They are `layered` unless every site holds the same.

    Examples:
        >>> activations = wp.capture(lm, texts, layers=[1, 2])
        >>> activations.sites, len(activations[2])
        ((1, 2), 2)
    """

    def __init__(
        self,
        rows: pd.DataFrame,
        sites: Sequence[SiteName],
        read: Callable[[SiteName], Blocks],
        method: str,
        layered: bool = True,
    ) -> None:
        self.layered = layered
        self.rows = rows
        self.sites = tuple(sites)
        self.method = method
        self._read = read

    def __getitem__(self, site: SiteName) -> Tensor:
        whole = torch.empty(0)
        for numbers, block in self.blocks(site):
            if torch.equal(numbers, torch.arange(len(self))):
                return block
            if not len(whole):
                whole = block.new_empty(len(self), block.shape[1])
            whole[numbers] = block
        return whole

    def blocks(self, site: SiteName) -> Blocks:
        """A site in pieces, for one that is too large to hold: row numbers (m,), and those rows (m, d)."""
        if site not in self.sites:
            raise KeyError(f"Site {site!r} was not captured. These were: {list(self.sites)}.")
        return self._read(site)

    def stream(self, site: SiteName) -> Callable[[], Iterable[tuple[Tensor, Tensor]]]:
        """Each call gives the site's blocks again: from memory if it is small, and otherwise from where it lies."""
        if len(self) * next(self.blocks(site))[1].shape[1] > _HELD_NUMBERS:
            return lambda: self.blocks(site)
        numbers = torch.arange(len(self))
        states = self[site]
        return lambda: zip(numbers.split(_BLOCK_ROWS), states.split(_BLOCK_ROWS), strict=True)

    def take(self, rows: Tensor) -> "Activations":
        """The rows with these numbers (m,), which must all differ, in that order."""
        places = torch.full((len(self),), -1)
        places[rows] = torch.arange(len(rows))
        if (places >= 0).sum() < len(rows):
            raise InputError("A row is taken twice. Take each row of the activations at most once.")

        def read(site: SiteName) -> Blocks:
            for numbers, block in self.blocks(site):
                if (kept := places[numbers] >= 0).any():
                    yield places[numbers][kept], block[kept]

        return Activations(self.rows.iloc[rows.numpy()], self.sites, read, self.method, self.layered)

    def __iter__(self) -> Iterator[SiteName]:
        return iter(self.sites)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Activations({len(self)} rows, sites {list(self.sites)})"


def in_memory(rows: pd.DataFrame, values: Mapping[Any, Tensor], method: str, layered: bool = True) -> Activations:
    numbers = torch.arange(len(rows))
    return Activations(rows, list(values), lambda site: iter([(numbers, values[site])]), method, layered)


def rows_agree(fresh: Mapping[Any, Tensor], held: Mapping[Any, Tensor], tolerance: float) -> bool:
    """Whether every row of each (m, d) is within `tolerance` of its norm."""
    return fresh.keys() == held.keys() and all(
        rows.shape == held[site].shape and bool(((rows - held[site]).norm(dim=1) <= tolerance * rows.norm(dim=1)).all())
        for site, rows in fresh.items()
    )


def _shard_path(folder: Path, shard: int) -> Path:
    return folder / f"shard-{shard:05d}.safetensors"


def _damaged(path: Path) -> InputError:
    return InputError(f"{path} is damaged. Run the command that made it again, which writes it afresh.")


class Store:
    """Writes one capture. A shard that opens is finished, which is all that resuming needs to know.

    A folder that `is_ours`, inside a run, is cleared if its content is damaged or stale. Any other is refused.
    """

    def __init__(self, folder: Path, key: str, is_ours: bool = False) -> None:
        self.folder = folder
        self.key = key
        self._is_ours = is_ours
        try:
            if (folder / MANIFEST).exists() and read_versioned(folder / MANIFEST, FORMAT).get("key") != key:
                raise self._another("the weights, texts, layers, dtype, device or steering differ")
        except AnotherRun:
            if not is_ours:
                raise
            shutil.rmtree(folder)

    def _another(self, difference: str) -> AnotherRun:
        return AnotherRun(f"{self.folder} holds another capture: {difference}. Choose another folder.")

    def begin(self, rows: pd.DataFrame, sites: Sequence[SiteName], shards: int, method: str) -> None:
        """Writes the manifest and the table of `rows`. From then on, the folder belongs to this capture."""
        is_begun = self._is_ours and (self.folder / MANIFEST).exists()
        if is_begun and read_versioned(self.folder / MANIFEST, FORMAT).get("shards") != shards:
            shutil.rmtree(self.folder)  # Its rows were divided in another way.
        if not (self.folder / MANIFEST).exists():
            manifest = {"format": FORMAT, "key": self.key, "sites": list(sites), "shards": shards, "method": method}
            write_json(self.folder / MANIFEST, manifest)
        table = rows.to_parquet(index=False)
        path = self.folder / "rows.parquet"
        if not path.exists() or path.read_bytes() != table:
            write_whole(path, table)

    def has(self, shard: int) -> bool:
        try:
            with openable(_shard_path(self.folder, shard)) as path, safe_open(path, framework="pt"):
                return True
        except (OSError, SafetensorError):
            return False

    def verify(self, shard: int, rows: Tensor, fresh: Mapping[Any, Tensor], tolerance: float) -> None:
        """`fresh` is what the subject now computes for some `rows` (m,) of a finished shard.

        No key can cover all that changes a row, such as a user's hook, so stored rows are reused only if these agree.
        """
        with openable(_shard_path(self.folder, shard)) as path, safe_open(path, framework="pt") as file:
            stored, order = file.get_tensor("row").sort()
            places = order[torch.searchsorted(stored, rows.contiguous()).clamp_max(len(stored) - 1)]
            if rows_agree(fresh, {site: file.get_tensor(str(site))[places] for site in fresh}, tolerance):
                return
        if not self._is_ours:
            raise self._another("the model no longer computes its rows, as when a hook or an adapter has changed")
        log.info("The subject no longer computes the rows in %s, so they are read afresh.", self.folder.name)
        for path in self.folder.glob("shard-*"):
            path.unlink()

    def write(self, shard: int, rows: Tensor, values: Mapping[Any, Tensor]) -> None:
        """`rows` (m,) are row numbers in the table, and each of `values` is (m, d)."""
        tensors = {"row": rows} | {str(site): value for site, value in values.items()}
        write_whole(_shard_path(self.folder, shard), save(tensors))


def load_activations(folder: str | os.PathLike[str]) -> Activations:
    """Open a stored capture: the `out` of `capture`, or one of the folders under a run's `activations/`.

    Examples:
        >>> stored = wp.capture(lm, texts, layers=2, out="runs/captured")
        >>> wp.load_activations("runs/captured").sites
        (2,)
    """
    folder = Path(folder)
    manifest = read_versioned(folder / MANIFEST, FORMAT)
    shards = [_shard_path(folder, shard) for shard in range(manifest["shards"])]
    if not all(path.exists() for path in [*shards, folder / "rows.parquet"]):
        raise InputError(f"The capture in {folder} is unfinished. Run the command that made it again to resume it.")
    try:
        with (folder / "rows.parquet").open("rb") as file:
            rows = pd.read_parquet(file)
    except (OSError, ValueError) as error:
        raise _damaged(folder / "rows.parquet") from error

    def read(site: SiteName) -> Blocks:
        for path in shards:
            try:
                with openable(path) as same, safe_open(same, framework="pt") as shard:
                    part = shard.get_tensor(str(site))
                    numbers = shard.get_tensor("row")
            except SafetensorError as error:
                raise _damaged(path) from error
            yield numbers, part

    return Activations(rows, manifest["sites"], read, manifest["method"])
