"""What an experiment yields: measurements, points to draw, directions, sample answers and verdicts."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from worldprobe.runs.files import openable, write_whole
from worldprobe.runs.spreadsheets import read_csv

FORMAT = 1
VALUES = ["value", "low", "high", "n"]
CORE = ["experiment", "variant", "condition", "site", "item", "metric"]
FURTHER = ["probe", "space", "dimensions", "source", "tokens", "strength", "hops", "split"]
FURTHER += ["checkpoint", "steps", "units"]
WHOLE_NUMBERS = dict.fromkeys(["n", "dimensions", "checkpoint", "steps", "units"], "Int64")
FRACTIONS = dict.fromkeys(["value", "low", "high", "strength"], float)


def read_measurements(path: Path) -> pd.DataFrame:
    """Labels stay text, so that the sites 1.1 and 1.10 stay two. Sites are numbers only if all of them are layers."""
    table = read_csv(path, WHOLE_NUMBERS | FRACTIONS)
    if all(re.fullmatch(r"0|[1-9][0-9]*", site) for site in table["site"].dropna().unique()):
        table["site"] = table["site"].map(int, na_action="ignore")
    return table


@dataclass
class Findings:
    measurements: list[dict[str, Any]] = field(default_factory=list)
    # Whatever else the report draws or quotes, by name: points, scenes, generated answers.
    exhibits: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    directions: dict[str, Tensor] = field(default_factory=dict)
    verdicts: dict[str, dict[str, Any]] = field(default_factory=dict)

    def exhibit(self, name: str, **record: Any) -> None:
        self.exhibits.setdefault(name, []).append(record)

    def extend(self, other: "Findings") -> None:
        self.measurements += other.measurements
        for name, records in other.exhibits.items():
            self.exhibits.setdefault(name, []).extend(records)
        self.directions |= other.directions
        self.verdicts |= other.verdicts

    def table(self) -> pd.DataFrame:
        """The measurements, one to a row. Every column but `VALUES` is part of a row's identity."""
        table = pd.DataFrame(self.measurements, columns=CORE + VALUES + FURTHER)
        table = table.astype(WHOLE_NUMBERS | {"value": float, "low": float, "high": float})
        twins = table[table.duplicated(CORE + FURTHER)]
        if len(twins):
            raise RuntimeError(f"Two measurements share one identity: {twins.iloc[0].dropna().to_dict()}")
        return table

    def directions_file(self, **metadata: str) -> bytes:
        tensors = {name: tensor.detach().float().cpu().contiguous().clone() for name, tensor in self.directions.items()}
        return save(tensors, metadata={"format": str(FORMAT), **metadata})

    def save(self, path: Path, key: str) -> None:
        """One file for all of it, so that an experiment is either finished or not."""
        records = json.dumps({"measurements": self.measurements, "exhibits": self.exhibits, "verdicts": self.verdicts})
        write_whole(path, self.directions_file(key=key, records=records))

    @staticmethod
    def key_of(path: Path) -> str | None:
        if not path.exists():
            return None
        with openable(path) as same, safe_open(same, framework="pt") as file:
            return file.metadata()["key"]

    @classmethod
    def load(cls, path: Path) -> "Findings":
        with openable(path) as same, safe_open(same, framework="pt") as file:
            names = file.keys()
            return cls(
                directions={name: file.get_tensor(name) for name in names}, **json.loads(file.metadata()["records"])
            )
