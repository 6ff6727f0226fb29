"""Activations, in memory or in a store of safetensors shards."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from worldprobe.errors import InputError
from worldprobe.runs.files import openable, write_whole
from worldprobe.runs.records import read_versioned, write_json

FORMAT = 1
MANIFEST = "activations.json"

Site = int | str
Blocks = Iterator[tuple[Tensor, Tensor]]


class Activations:
    """A table of `rows`, and for each of the `sites` a float32 tensor (len(rows), d): `activations[site]`.

    Stored sites are read from disk on each access, so that only the ones in use take memory.
    `method` says how they were computed: "tree" or "plain" for a language model, "history" or "lone" for an agent.
    """

    def __init__(self, rows: pd.DataFrame, sites: Sequence[Site], read: Callable[[Site], Blocks], method: str) -> None:
        self.rows = rows
        self.sites = tuple(sites)
        self.method = method
        self._read = read

    def __getitem__(self, site: Site) -> Tensor:
        whole = torch.empty(0)
        for numbers, block in self.blocks(site):
            if torch.equal(numbers, torch.arange(len(self))):
                return block
            if not len(whole):
                whole = block.new_empty(len(self), block.shape[1])
            whole[numbers] = block
        return whole

    def blocks(self, site: Site) -> Blocks:
        """A site in pieces, for one that is too large to hold: row numbers (m,), and those rows (m, d)."""
        if site not in self.sites:
            raise KeyError(f"Site {site!r} was not captured. These were: {list(self.sites)}.")
        return self._read(site)

    def __iter__(self) -> Iterator[Site]:
        return iter(self.sites)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Activations({len(self)} rows, sites {list(self.sites)})"


def in_memory(rows: pd.DataFrame, values: Mapping[Any, Tensor], method: str) -> Activations:
    return Activations(rows, list(values), lambda site: iter([(torch.arange(len(rows)), values[site])]), method)


def _shard_path(folder: Path, shard: int) -> Path:
    return folder / f"shard-{shard:05d}.safetensors"


def _damaged(path: Path) -> InputError:
    return InputError(f"{path} is damaged. Delete it, and run the command that made it again.")


class Store:
    """Writes one capture. A shard that exists is finished, which is all that resuming needs to know."""

    def __init__(self, folder: Path, key: str) -> None:
        self.folder, self.key = folder, key
        if (folder / MANIFEST).exists() and read_versioned(folder / MANIFEST, FORMAT).get("key") != key:
            raise InputError(
                f"{folder} holds another capture: the weights, texts, layers, dtype, device or steering differ. "
                "Choose another folder."
            )

    def begin(self, rows: pd.DataFrame, sites: Sequence[Site], shards: int, method: str) -> None:
        """From here on, the folder belongs to this capture."""
        if not (self.folder / MANIFEST).exists():
            manifest = {"format": FORMAT, "key": self.key, "sites": list(sites), "shards": shards, "method": method}
            write_json(self.folder / MANIFEST, manifest)
        if not (self.folder / "rows.parquet").exists():
            write_whole(self.folder / "rows.parquet", rows.to_parquet(index=False))

    def has(self, shard: int) -> bool:
        return _shard_path(self.folder, shard).exists()

    def write(self, shard: int, rows: Tensor, values: Mapping[int, Tensor] | Mapping[str, Tensor]) -> None:
        """`rows` (m,) are row numbers in the table, and each of `values` is (m, d)."""
        tensors = {"row": rows} | {str(site): value for site, value in values.items()}
        write_whole(_shard_path(self.folder, shard), save(tensors))


def load_activations(folder: str | os.PathLike[str]) -> Activations:
    """Open a stored capture: the `out` of `capture`, or one of the folders under a run's `activations/`."""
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

    def read(site: Site) -> Blocks:
        for path in shards:
            try:
                with openable(path) as same, safe_open(same, framework="pt") as shard:
                    part, numbers = shard.get_tensor(str(site)), shard.get_tensor("row")
            except SafetensorError as error:
                raise _damaged(path) from error
            yield numbers, part

    return Activations(rows, manifest["sites"], read, manifest["method"])
