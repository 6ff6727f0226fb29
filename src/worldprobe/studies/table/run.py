"""Running the table study into a folder."""

from dataclasses import asdict
from typing import Any

from worldprobe.runs.files import digest, write_whole
from worldprobe.runs.findings import Findings
from worldprobe.runs.folder import PREDICTIONS, RunFolder
from worldprobe.runs.spreadsheets import csv_bytes
from worldprobe.studies.running import code_key, run_unfinished
from worldprobe.studies.table.measure import measure
from worldprobe.studies.table.predictions import prediction_table
from worldprobe.studies.table.presets import Settings
from worldprobe.studies.table.saved import FILE, Saved
from worldprobe.studies.table.subjects import Subject
from worldprobe.worlds.table.dataset import Dataset
from worldprobe.worlds.table.splits import Splitting


def table_identity(dataset: Dataset) -> dict[str, str]:
    """`content` is the question, and `sides` the split, which a seed may change."""
    content = [dataset.rows.filter(["text", "start", "end"]).to_numpy().tolist()]
    content += [[target.name, target.kind, target.classes, target.values.tolist()] for target in dataset.targets]
    return {"content": digest(content), "sides": digest(dataset.rows[["split", "unit"]].to_numpy().tolist())}


def _table_record(dataset: Dataset, settings: Settings) -> dict[str, Any]:
    splitting = Splitting(settings.split, settings.group, settings.hold_out)
    return {
        "name": dataset.name,
        "rows": dataset.rows["split"].value_counts().to_dict(),
        "split": splitting.describe(named="name" in dataset.rows),
        "leaks": dataset.leaks,
        "notes": dataset.notes,
        "credit": dataset.credit,
        "targets": [
            {"name": target.name, "kind": target.kind, "columns": target.columns, "missing": int((~target.known).sum())}
            for target in dataset.targets
        ],
    }


def _measure_and_save(dataset: Dataset, subject: Subject, settings: Settings, folder: RunFolder) -> Findings:
    measured = measure(dataset.take(dataset.readable), subject, settings)
    table = prediction_table(dataset, measured.predicted)
    write_whole(folder.path / PREDICTIONS, table.to_parquet(index=False))
    write_whole(folder.path / "predictions.csv", csv_bytes(table, digits=10))
    source = {name: getattr(settings, name) for name in ("model", "dtype", "at", "text", "template")}
    source |= {"revision": subject.record.get("revision")} | subject.identity
    Saved([chosen for chosen, _ in measured.predicted.values()], source).save(folder.path / FILE)
    return measured.findings


def run_study(dataset: Dataset, subject: Subject, settings: Settings, folder: RunFolder) -> None:
    identity = table_identity(dataset)
    folder.require_same("model", subject.identity)
    folder.begin(
        study="table",
        settings=asdict(settings),
        seed=settings.seed,
        model=subject.record,
        device=subject.device,
        table=_table_record(dataset, settings) | identity,
    )
    key = digest(asdict(settings), identity, subject.identity, code_key("analysis", "language", "studies"))
    if not all((folder.path / name).exists() for name in (PREDICTIONS, "predictions.csv", FILE)):
        folder.part("decode").unlink(missing_ok=True)
    run_unfinished(folder, ["decode"], key, lambda _: _measure_and_save(dataset, subject, settings, folder))
    folder.finish(["decode"], {})
