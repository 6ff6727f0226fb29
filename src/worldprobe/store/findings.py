"""What an experiment yields: measurements, plot data, directions, files and verdicts."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from worldprobe.errors import InputError
from worldprobe.store.files import openable, write_whole
from worldprobe.store.spreadsheets import read_csv

FORMAT = 2
VALUES = ["value", "low", "high", "n"]
CORE = ["experiment", "variant", "condition", "site", "item", "metric"]
# Every table has these columns, and then one for each label of the study's own.
FURTHER = ["probe", "space", "dimensions", "source", "tokens", "strength", "hops", "split"]
FURTHER += ["checkpoint", "steps", "units"]
USUAL_TYPES = dict.fromkeys(["n", "dimensions", "checkpoint", "steps", "units"], "Int64")
USUAL_TYPES |= dict.fromkeys(["value", "low", "high", "strength"], "float64")
_FILE = "files:"


def read_measurements(path: Path, types: Mapping[str, str]) -> pd.DataFrame:
    """Other labels stay text, so that the sites 1.1 and 1.10 stay two. Sites are numbers only if all are layers."""
    table = read_csv(path, types)
    if all(re.fullmatch(r"0|[1-9][0-9]*", site) for site in table["site"].dropna().unique()):
        layers = table["site"].astype("Int64")
        table["site"] = layers if layers.hasnans else layers.astype(int)
    return table


@dataclass
class Findings:
    measurements: list[dict[str, Any]] = field(default_factory=list)
    # Whatever else the report draws or quotes, by name: points, scenes, generated answers.
    exhibits: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    directions: dict[str, Tensor] = field(default_factory=dict)
    verdicts: dict[str, dict[str, Any]] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)

    def exhibit(self, name: str, /, **record: Any) -> None:
        self.exhibits.setdefault(name, []).append(record)

    @classmethod
    def joined(cls, parts: Iterable["Findings"]) -> "Findings":
        whole = cls()
        for part in parts:
            whole.measurements += part.measurements
            for name, records in part.exhibits.items():
                whole.exhibits.setdefault(name, []).extend(records)
            whole.directions |= part.directions
            whole.verdicts |= part.verdicts
            whole.files |= part.files
        return whole

    def types(self) -> dict[str, str]:
        """The columns that hold numbers or truth values."""
        kinds: dict[str, set[type]] = {}
        for row in self.measurements:
            for name, label in row.items():
                kinds.setdefault(name, set()).add(type(label))
        types = dict(USUAL_TYPES)
        for name in kinds.keys() - {*CORE, *VALUES}:
            if held := kinds[name] - {type(None)}:
                usual = types.pop(name, None)
                if held == {bool}:
                    types[name] = "boolean"
                elif held <= {int, float}:
                    types[name] = "Int64" if held == {int} and usual != "float64" else "float64"
        return dict(sorted(types.items()))

    def table(self) -> pd.DataFrame:
        """The measurements, one to a row. Every column but `VALUES` is part of a row's identity."""
        columns = dict.fromkeys([*CORE, *VALUES, *FURTHER, *(name for row in self.measurements for name in row)])
        table = pd.DataFrame(self.measurements, columns=list(columns), dtype=object).astype(self.types())
        twins = table[table.drop(columns=VALUES).duplicated()]
        if len(twins):
            labels = twins.drop(columns=VALUES).iloc[0].dropna().to_dict()
            raise InputError(f"Two measurements have the same labels: {labels}. Give them one that tells them apart.")
        return table.infer_objects()

    def _directions(self) -> dict[str, Tensor]:
        return {name: tensor.detach().float().cpu().contiguous().clone() for name, tensor in self.directions.items()}

    def directions_file(self) -> bytes:
        return save(self._directions(), metadata={"format": str(FORMAT)})

    def save(self, path: Path, key: str) -> None:
        """Writes everything to one file, so that an experiment is either finished or not."""
        records = json.dumps({"measurements": self.measurements, "exhibits": self.exhibits, "verdicts": self.verdicts})
        tensors = self._directions()
        tensors |= {_FILE + name: torch.tensor(np.frombuffer(data, np.uint8)) for name, data in self.files.items()}
        metadata = {"format": str(FORMAT), "key": key, "records": records, "checksum": _checksum(records, tensors)}
        write_whole(path, save(tensors, metadata=metadata))

    @staticmethod
    def key_of(path: Path) -> str | None:
        """Returns the key that the file was saved with, or None if it is missing or damaged."""
        try:
            metadata, tensors = _read(path)
            # Format 1 has no checksum, and its keys match none of today's.
            is_whole = metadata["format"] == "1" or metadata["checksum"] == _checksum(metadata["records"], tensors)
            return metadata["key"] if is_whole else None
        except (OSError, SafetensorError, KeyError, TypeError):
            return None

    @classmethod
    def load(cls, path: Path) -> "Findings":
        metadata, tensors = _read(path)
        findings = cls(**json.loads(metadata["records"]))
        for name, tensor in tensors.items():
            if name.startswith(_FILE):
                findings.files[name.removeprefix(_FILE)] = tensor.numpy().tobytes()
            else:
                findings.directions[name] = tensor
        return findings


def _read(path: Path) -> tuple[dict[str, str], dict[str, Tensor]]:
    with openable(path) as same, safe_open(same, framework="pt") as file:
        names = file.keys()
        return file.metadata(), {name: file.get_tensor(name) for name in names}


def _checksum(records: str, tensors: Mapping[str, Tensor]) -> str:
    hashed = hashlib.sha256(records.encode())
    for name in sorted(tensors):
        hashed.update(name.encode() + tensors[name].numpy().tobytes())
    return hashed.hexdigest()[:16]
