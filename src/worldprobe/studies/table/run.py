"""Running the table study into a folder."""

import logging
import time
from dataclasses import asdict
from typing import Any

import pandas as pd

from worldprobe.language.loading import Description
from worldprobe.runs.files import digest, write_whole
from worldprobe.runs.findings import Findings
from worldprobe.runs.folder import PREDICTIONS, RunFolder
from worldprobe.runs.spreadsheets import csv_bytes
from worldprobe.studies.costs import Costs, distinct_words
from worldprobe.studies.notes import Notes
from worldprobe.studies.running import code_key, run_unfinished
from worldprobe.studies.table.claims import verdicts
from worldprobe.studies.table.decode import Probe, Readings, read_sites, stream_of
from worldprobe.studies.table.neurons import note_neurons
from worldprobe.studies.table.predictions import exhibit_predictions, prediction_table
from worldprobe.studies.table.presets import PRESETS, Settings
from worldprobe.studies.table.questions import Question
from worldprobe.studies.table.saved import FILE, Chosen, Saved
from worldprobe.studies.table.subjects import Subject
from worldprobe.worlds.table.dataset import Dataset
from worldprobe.worlds.table.splits import Splitting

log = logging.getLogger("worldprobe")

# For the estimate. Names are rare words, and the probes' costs are in matmul operations that would take as long.
_TOKENS_A_WORD, _RIDGE_COST, _MLP_COST = 2.2, 8, 20_000


def table_identity(dataset: Dataset) -> dict[str, str]:
    """`content` is the question, and `sides` the split, which a seed may change."""
    content = [dataset.rows.filter(["text", "start", "end"]).to_numpy().tolist()]
    content += [[target.name, target.kind, target.classes, target.values.tolist()] for target in dataset.targets]
    return {"content": digest(content), "sides": digest(dataset.rows[["split", "unit"]].to_numpy().tolist())}


def table_costs(dataset: Dataset, settings: Settings, shape: Description, memory: int) -> Costs:
    texts, layers, copies = dataset.rows.loc[dataset.readable, "text"], settings.layers, 1 + settings.controls
    tokens = _TOKENS_A_WORD * distinct_words(texts)
    reading = 2 * shape.block_weights * max(map(int, layers)) / shape.depth * tokens * copies
    mlps = len(dataset.targets) * len(PRESETS[settings.preset].decays)
    probing = len(layers) * len(texts) * shape.width * (_RIDGE_COST * shape.width * copies + _MLP_COST * mlps)
    return Costs(reading + probing, memory + 2**30, 4 * len(texts) * shape.width * len(layers) * copies)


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


def _names(rows: pd.DataFrame) -> list[str]:
    return rows["text"].tolist() if "text" in rows else [f"row {row}" for row in rows["row"]]


def _measure(whole: Dataset, subject: Subject, settings: Settings, folder: RunFolder) -> Findings:
    dataset, findings, readings, seed = whole.take(whole.readable), Findings(), Readings(list), settings.seed
    questions = [Question(dataset, target, seed, bool(settings.hold_out)) for target in dataset.targets]
    states = {}
    for condition, read in subject.conditions.items():
        start, states[condition], is_model = time.monotonic(), read(), condition == "model"
        middle, decays = time.monotonic(), PRESETS[settings.preset].decays * is_model
        read_sites(readings, condition, states[condition], questions, decays, seed, is_model and settings.controls)
        log.info("%s: read in %.0f s, probed in %.0f s", condition, middle - start, time.monotonic() - middle)

    notes = Notes(findings, {"experiment": "decode", "variant": settings.at or "given"})
    conditions = {probe.condition for _, probe in readings}
    units = "groups" if settings.group else "texts" if "text" in dataset.rows else "rows"
    lacking = "an untrained network's activations, as --untrained" if settings.controls else "the controls"
    predicted = {}
    for question in questions:
        for (name, probe), each in readings.items():
            here = notes.under(condition=probe.condition, probe=probe.kind)
            for reading in each if name == question.name else ():
                reading.note(here)
            if name == question.name:
                here.exhibit("chosen", target=name, site=str(readings.best(question, probe.condition, probe.kind).site))
        findings.verdicts |= verdicts(question, readings, conditions, units, lacking)

        best = readings.best(question)
        chosen, here = Chosen(question.coding, best.site, best.probe), notes.under(condition="model", site=best.site)
        predicted[question] = (chosen, chosen.predict(states["model"]))
        exhibit_predictions(
            question, predicted[question][1], _names(dataset.rows), seed, here.under(target=question.name)
        )
        at_best = {
            name: next(
                one for one in readings[question.name, Probe(name, "ridge")] if one.site == best.site
            ).probe.weights
            for name in ("model", "shuffled")
            if name in conditions
        }
        site_states = stream_of(states["model"], best.site)
        note_neurons(question, site_states, at_best, subject.neurons(), here.under(experiment="neurons"))
        for reading in readings[question.name, Probe("model", "ridge")]:
            here.under(site=reading.site).keep(question.name, reading.probe.weights.T * question.coding.scale)

    table = prediction_table(whole, predicted)
    write_whole(folder.path / PREDICTIONS, table.to_parquet(index=False))
    write_whole(folder.path / "predictions.csv", csv_bytes(table, digits=10))
    source = {name: getattr(settings, name) for name in ("model", "dtype", "at", "text", "template")}
    source |= {"revision": subject.record.get("revision")} | subject.identity
    Saved([chosen for chosen, _ in predicted.values()], source).save(folder.path / FILE)
    return findings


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
    run_unfinished(folder, ["decode"], key, lambda _: _measure(dataset, subject, settings, folder))
    folder.finish(["decode"], {})
