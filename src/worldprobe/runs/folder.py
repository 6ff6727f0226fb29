"""A run folder: who may write to it, and what it holds."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from worldprobe.errors import InputError
from worldprobe.runs.files import claim, write_whole
from worldprobe.runs.findings import Findings, read_measurements
from worldprobe.runs.records import library_versions, read_versioned, require_same, write_json
from worldprobe.runs.spreadsheets import csv_bytes

FORMAT = 1
RECORD = "run.json"
SWEEP = "sweep.json"
PREDICTIONS = "predictions.parquet"
_LIBRARIES = ("torch", "transformers", "numpy", "scipy", "scikit-learn", "pandas")


@dataclass(frozen=True)
class Run:
    """A finished run, as read from its folder."""

    path: Path
    record: dict[str, Any]
    measurements: pd.DataFrame
    exhibits: dict[str, pd.DataFrame]


def read_run(path: str | os.PathLike[str]) -> Run:
    path = Path(path)
    record = read_versioned(path / RECORD, FORMAT)
    if not record.get("experiments"):
        raise InputError(f"The run in {path} is unfinished. Run the command that started it again to resume it.")
    try:
        measurements = read_measurements(path / "measurements.csv")
        exhibits = json.loads((path / "exhibits.json").read_bytes())["exhibits"]
    except FileNotFoundError as error:
        raise InputError(f"{error.filename} is missing. Run the command that made this run again.") from error
    return Run(path, record, measurements, {name: pd.DataFrame(records) for name, records in exhibits.items()})


class RunFolder:
    """A run that this process is writing. Get one from `open_run`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.activations = path / "activations"
        self.record: dict[str, Any] = read_versioned(path / RECORD, FORMAT) if (path / RECORD).exists() else {}

    def require_study(self, study: str) -> None:
        if (held := self.record.get("study", study)) != study:
            raise InputError(f"{self.path} holds another run (of the {held} study). Choose another folder with --out.")

    def require_same(self, section: str, wanted: Mapping[str, Any]) -> None:
        """Refuse to go on if the folder's run has other values in this section of its record."""
        if self.record:
            require_same(self.path, self.record.get(section, {}), wanted)

    def begin(self, **sections: Any) -> None:
        versions = library_versions(*_LIBRARIES)
        self.record = {"format": FORMAT, "verdicts": {}} | self.record | sections | {"versions": versions}
        write_json(self.path / RECORD, self.record)

    def part(self, experiment: str) -> Path:
        return self.path / "experiments" / f"{experiment}.safetensors"

    def finish(self, experiments: Sequence[str], verdicts: Mapping[str, dict[str, Any]]) -> None:
        """Join whichever `experiments` are finished into the run's files. Their verdicts replace those given."""
        finished = [name for name in experiments if self.part(name).exists()]
        whole = Findings(verdicts=dict(verdicts))
        for name in finished:
            whole.extend(Findings.load(self.part(name)))
        write_whole(self.path / "measurements.csv", csv_bytes(whole.table()))
        write_whole(self.path / "exhibits.json", json.dumps({"format": FORMAT, "exhibits": whole.exhibits}).encode())
        write_whole(self.path / "directions.safetensors", whole.directions_file())
        self.record |= {"experiments": finished, "verdicts": whole.verdicts}
        write_json(self.path / RECORD, self.record)


@contextmanager
def open_run(path: Path) -> Iterator[RunFolder]:
    with claim(path, RECORD):
        yield RunFolder(path)
