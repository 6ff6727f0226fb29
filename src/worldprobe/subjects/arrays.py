"""Activations from another tool: arrays, in a file or in memory, with a row for each row of a table."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile, is_zipfile

import numpy as np
import pandas as pd
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from worldprobe.errors import InputError
from worldprobe.store.activations import MANIFEST, Activations, Blocks, SiteName, load_activations
from worldprobe.store.files import openable

WIDEST = 16_384
_BLOCK_NUMBERS = 2**23


def open_arrays(source: Any, rows: int | None) -> Activations:
    """Opens a file, one of our stores, `Activations`, an array, or a mapping of names to arrays.

    An array is (rows, d), or has one more axis of layers. Where there are several, those of one axis are labels.
    With no number of `rows` to go by, the first array's first axis gives it.
    """
    if isinstance(source, str | os.PathLike):
        source = _load(Path(source))
    if isinstance(source, Activations):
        _require_rows("The capture", (len(source),), rows or len(source))
        return source
    if isinstance(source, tuple | list) and all(getattr(layer, "ndim", 0) == 2 for layer in source):
        source = dict(enumerate(source))
    arrays: dict[SiteName, Any] = {}
    for key in source if isinstance(source, Mapping) else [""]:
        array = _array(source, key)
        if array.ndim > 1 or key == "":
            rows = rows or (len(array) if array.ndim else 1)
            arrays |= _sites(str(key), array, rows)
    if not arrays:
        raise InputError("The activations hold no array of shape (rows, features). Give at least one.")
    ordered = sorted(
        arrays, key=lambda site: [(len(part), part) if part.isdigit() else (0, part) for part in _parts(site)]
    )
    sites = ordered if len({type(site) for site in arrays}) == 1 else [str(site) for site in ordered]
    by_name = {str(site): array for site, array in arrays.items()}
    return Activations(pd.DataFrame(index=range(rows or 0)), sites, partial(_blocks, by_name), "given")


def _parts(site: SiteName) -> list[str]:
    """Splits a name at its numbers, so that layer10 can be sorted after layer9."""
    return re.split(r"(\d+)", str(site))


def _load(path: Path) -> Any:
    if path.is_dir():
        return load_activations(path)
    if not path.is_file():
        raise InputError(f"There is no file {path}. Give activations as .npy, .npz or .safetensors.")
    if path.name.startswith("shard-") and (path.parent / MANIFEST).exists():
        raise InputError(f"{path.name} is one part of a capture, in another order. Give its folder, {path.parent}.")
    try:
        _require_arrays(path)
        if path.suffix.lower() != ".safetensors":
            return np.load(path, mmap_mode="r")
        with openable(path) as same:
            return load_file(same)
    except InputError:
        raise
    except PermissionError as error:
        raise InputError(f"There is no permission to read {path}. Get it, or give a copy that you may read.") from error
    except (OSError, ValueError, EOFError, BadZipFile, SafetensorError) as error:
        raise InputError(
            f"{path.name} is damaged, or holds Python objects. Save plain arrays of numbers, all rows of one length."
        ) from error


def _require_arrays(path: Path) -> None:
    """PyTorch's files and .npz files are both zip archives, so their members tell them apart."""
    suffix = path.suffix.lower()
    members = []
    with path.open("rb") as file:
        # The numbers in another format can happen to end as a zip archive does.
        if file.read(2) == b"PK" and is_zipfile(file):
            members = ZipFile(file).namelist()
    if suffix in (".pt", ".pth") or any(name.endswith("data.pkl") for name in members):
        raise InputError(
            f"{path.name} is a file of torch.save, which is a pickle and is never loaded. Save the tensors with "
            "safetensors.torch.save_file, or pass them to wp.probe in Python."
        )
    if members and (suffix == ".zip" or not any(name.endswith(".npy") for name in members)):
        raise InputError(f"{path.name} is a zip archive. Unpack it, and give a .npy, .npz or .safetensors file.")
    if suffix not in (".npy", ".npz", ".safetensors"):
        raise InputError(f"{path.name} is not .npy, .npz or .safetensors. Save the activations with numpy.save.")


def _array(source: Any, key: Any) -> Any:
    try:
        given = source[key] if isinstance(source, Mapping) else source
        return given.detach() if isinstance(given, Tensor) else np.asarray(given)
    except (ValueError, BadZipFile) as error:
        raise InputError(
            f"The activations {key!r} are damaged, or are not a plain array. Give numbers, all rows of one length."
        ) from error


def _require_rows(what: str, shape: tuple[int, ...], rows: int) -> None:
    if shape[0] != rows:
        raise InputError(
            f"{what} has {shape[0]:,} rows (shape {shape}), and the table has {rows:,}. Give one for each row of the "
            "table, in its order. Rows with no target count, and wholly empty rows do not."
        )


def _sites(name: str, array: Any, rows: int) -> dict[SiteName, Any]:
    what = f"The array {name}".strip()
    shape = tuple(array.shape)
    if (array.is_complex() if isinstance(array, Tensor) else array.dtype.kind not in "biuf") or 0 in shape:
        raise InputError(f"{what} is empty or holds {array.dtype}. Give real numbers.")
    if array.ndim not in (2, 3):
        raise InputError(f"{what} has shape {shape}. Reshape it to (rows, features) or (rows, layers, features).")
    if array.ndim == 3 and shape[0] == shape[1] == rows:
        raise InputError(f"{what} has shape {shape}, so either axis may be the rows. Give each layer its own name.")
    if array.ndim == 3 and shape[1] == rows:
        array = array.swapaxes(0, 1)
    _require_rows(what, tuple(array.shape), rows)
    if shape[-1] > WIDEST:
        raise InputError(f"{what} has {shape[-1]:,} features, and the limit is {WIDEST:,}. Pool or project them.")
    if array.ndim == 3:
        return {f"{name}/{layer}" if name else layer: array[:, layer] for layer in range(array.shape[1])}
    return {int(name) if re.fullmatch(r"0|[1-9][0-9]*", name) else name or "activations": array}


def _blocks(arrays: Mapping[str, Any], site: SiteName) -> Blocks:
    array = arrays[str(site)]
    for numbers in torch.arange(len(array)).split(max(1, _BLOCK_NUMBERS // array.shape[1])):
        part = array[int(numbers[0]) : int(numbers[-1]) + 1]
        yield numbers, part.float().cpu() if isinstance(part, Tensor) else torch.from_numpy(part.astype(np.float32))


class Survey:
    """One pass over activations: it refuses NaN and inf among the `used` (rows,) or all, and notes what they are."""

    def __init__(self, activations: Activations, sites: list[SiteName], used: np.ndarray | None) -> None:
        checked = torch.ones(len(activations), dtype=torch.bool) if used is None else torch.tensor(used)
        self.widths: dict[SiteName, int] = {}
        self.row_keys = np.zeros(len(activations), dtype=np.uint64)  # Equal where all sites are equal.
        for site in sites:
            for numbers, block in finite_blocks(activations, site, checked):
                self.widths[site] = block.shape[1]
                keys = [hashlib.blake2b(row, digest_size=8).digest() for row in block.contiguous().numpy()]
                rows = numbers.numpy()
                self.row_keys[rows] = 31 * self.row_keys[rows] + np.frombuffer(b"".join(keys), np.uint64)
        self.key = hashlib.sha256(repr(sites).encode() + self.row_keys.tobytes()).hexdigest()[:16]


def finite_blocks(activations: Activations, site: SiteName, used: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields a site's blocks, and refuses NaN and inf in the rows that the mask `used` (rows,) marks."""
    for numbers, block in activations.blocks(site):
        if len(bad := (~block.isfinite() & used[numbers, None]).nonzero()):
            row, column = bad[0].tolist()
            raise InputError(
                f"The activations hold {block[row, column]} in {site!r}, at row {int(numbers[row])}, column "
                f"{column} (counting from 0). Fill it in, or drop that row here and in the table."
            )
        yield numbers, block
