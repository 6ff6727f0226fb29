"""A run folder: who may write to it, and what it holds."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd
from safetensors import SafetensorError
from torch import Tensor

from worldprobe.errors import InputError, listed
from worldprobe.store.activations import rows_agree
from worldprobe.store.files import claim, write_whole
from worldprobe.store.findings import FORMAT, Findings, read_measurements
from worldprobe.store.migrations import require_whole_format_1, roles_by_name, upgrade_exhibits, upgrade_record
from worldprobe.store.records import another_run, library_versions, read_versioned, require_same, write_json
from worldprobe.store.spreadsheets import csv_bytes
from worldprobe.store.tensors import open_tensors, write_tensors

RECORD = "run.json"
CONTROLS = "control_roles"  # The section of the record that gives each control's role and description.
PENDING = "pending"  # The experiments that an interrupted run has not finished.
SWEEP = "sweep.json"
PREDICTIONS = "predictions.parquet"
REPLACED = "replaced"  # The folder for runs whose place a later one has taken.
_OURS = (
    *("activations", "experiments", "sample.safetensors", "report.html", "measurements.csv", "exhibits.json"),
    *("directions.safetensors", "predictions.csv", "predictions.parquet", "probe.safetensors"),
)
_SAMPLE = "sample.safetensors"
_LIBRARIES = ("torch", "transformers", "numpy", "scipy", "scikit-learn", "pandas")


@dataclass(frozen=True)
class Run:
    """A finished run, as read from its folder."""

    path: Path
    record: dict[str, Any]
    measurements: pd.DataFrame
    exhibits: dict[str, pd.DataFrame]


@contextmanager
def checked_file(folder: Path, record: Mapping[str, Any], name: str) -> Iterator[Path]:
    """Yields the path of a run's file. An error names it if it has changed, or if the block fails to parse it."""
    path = folder / name
    fix = "Run the command that made this run again, which writes it afresh."
    try:
        if name in record["files"] and _checksum(path.read_bytes()) != record["files"][name]:
            raise ValueError
        yield path
    except FileNotFoundError as error:
        raise InputError(f"{path} is missing. {fix}") from error
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Get permission to read it.") from error
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise InputError(f"{path} is damaged, or has been changed. {fix}") from error


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def read_run(path: str | os.PathLike[str]) -> Run:
    path = Path(path)
    record = read_versioned(path / RECORD, FORMAT)
    if not record.get("experiments"):
        raise InputError(f"The run in {path} is unfinished. Run the command that started it again to resume it.")
    if pending := record.get(PENDING):
        logging.getLogger("worldprobe").warning(
            "The run in %s has not finished %s. The command that started it resumes it.", path, listed(pending)
        )
    is_format_1 = record["format"] == 1
    record = upgrade_record(record) if is_format_1 else record
    with checked_file(path, record, "measurements.csv") as file:
        measurements = read_measurements(file, record["types"])
        if is_format_1:
            require_whole_format_1(file, record, len(measurements))
    with checked_file(path, record, "exhibits.json") as file:
        exhibits = json.loads(file.read_bytes())["exhibits"]
    exhibits = upgrade_exhibits(record, exhibits) if is_format_1 else exhibits
    if CONTROLS not in record:
        record = record | {CONTROLS: roles_by_name(measurements["condition"].dropna().unique())}
    return Run(path, record, measurements, {name: pd.DataFrame(records) for name, records in exhibits.items()})


def read_predictions(run: Run) -> pd.DataFrame:
    with checked_file(run.path, run.record, PREDICTIONS) as path, path.open("rb") as file:
        return pd.read_parquet(file)


def is_whole(path: Path) -> bool:
    """Whether the folder holds a finished run, with every file as it was written."""
    try:
        record = read_run(path).record
        for name in record["files"]:
            with checked_file(path, record, name):
                pass
    except InputError:
        return False
    return PENDING not in record


class RunFolder:
    """A run that this process is writing. Get one from `open_run`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.activations = path / "activations"
        self.versions = library_versions(*_LIBRARIES)
        self._held: dict[str, Any] = read_versioned(path / RECORD, FORMAT) if (path / RECORD).exists() else {}
        # A run that failed before it stored anything has no claim on the folder.
        stored = (file for part in ("activations", "experiments") for file in (path / part).rglob("*.safetensors"))
        if not self._held.get("experiments") and not any(stored):
            self._held = {}
        self._record: dict[str, Any] = {}

    def require_same(self, study: str, sections: Mapping[str, Mapping[str, Any]]) -> None:
        """Refuse to go on if the folder's run has other values in these sections of its record."""
        if (held := self._held.get("study", study)) != study:
            raise another_run(self.path, f"of the {held} study")
        if self._held:
            for section, wanted in sections.items():
                require_same(self.path, self._held.get(section, {}), wanted)

    def set_aside(self) -> Path:
        """Move the folder's run to a new folder inside it, which is returned. A user's own files stay."""
        aside = next(place for number in count(1) if not (place := self.path / REPLACED / str(number)).exists())
        # The record marks the folder as ours, so it is copied, and emptied last.
        write_whole(aside / RECORD, (self.path / RECORD).read_bytes())
        for path in sorted(self.path.iterdir()):
            if path.name in _OURS:
                path.rename(aside / path.name)
        write_json(self.path / RECORD, {"format": FORMAT})
        self._held = {}
        return aside

    def require_same_sample(self, sample: Mapping[str, Tensor], tolerance: float, code: str) -> dict[str, Tensor]:
        """Refuse a subject that computes otherwise, under the same `code`. Returns the sample that the folder holds."""
        held: Mapping[str, Tensor] = {}
        with suppress(InputError), open_tensors(self.path / _SAMPLE, "sample") as stored:
            if self._held and stored.record["code"] == code:
                held = {name: stored[name].clone() for name in stored}
        if held and not rows_agree(sample, held, tolerance):
            reason = (
                "its subject computed other activations: a hook, an adapter or the tokenizer differs, or it is random"
            )
            raise another_run(self.path, reason)
        if sample and not held:
            write_tensors(self.path / _SAMPLE, "sample", sample, code=code)
        return dict(sorted((held or sample).items()))

    def begin(self, record: Mapping[str, Any]) -> None:
        """A finished run keeps its record until its files are replaced, so that the two always belong together."""
        self._record = {"format": FORMAT, **record, "versions": self.versions}
        if not self._held.get("experiments"):
            write_json(self.path / RECORD, self._record)

    def part(self, experiment: str) -> Path:
        return self.path / "experiments" / f"{experiment}.safetensors"

    def has_part(self, experiment: str) -> bool:
        """Whether the folder has this `experiment`'s file, or had it when the run was last finished."""
        return self.part(experiment).exists() or experiment in self._held.get("experiments", ())

    def finish(
        self, experiments: Sequence[str], whole: Findings, described: Mapping[str, Any], pending: Sequence[str] = ()
    ) -> None:
        """Writes the run's files, and last its record.

        It is called again once more of the `pending` experiments have run.
        """
        files = whole.files | {
            "measurements.csv": csv_bytes(whole.table()),
            "exhibits.json": json.dumps({"format": FORMAT, "exhibits": whole.exhibits}).encode(),
            "directions.safetensors": whole.directions_file(),
        }
        for name, content in files.items():
            write_whole(self.path / name, content)
        record = dict(self._record)
        for section, values in described.items():
            record[section] = values | record[section] if section in record else values
        record |= {"experiments": list(experiments), "verdicts": whole.verdicts, "types": whole.types()}
        record |= {PENDING: list(pending)} if pending else {}
        write_json(self.path / RECORD, record | {"files": {name: _checksum(files[name]) for name in files}})


@contextmanager
def open_run(path: Path) -> Iterator[RunFolder]:
    with claim(path, RECORD):
        yield RunFolder(path)
