"""A table as a way into the general study, with an MLP at every layer and what the chosen probes show."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from worldprobe.analysis import MLPSearch
from worldprobe.api.described import loss_record
from worldprobe.core.context import Context
from worldprobe.core.controls import standard_controls
from worldprobe.core.costs import Costs
from worldprobe.core.dataset import Dataset
from worldprobe.core.experiment import Experiment
from worldprobe.core.log import MeasurementLog
from worldprobe.core.splits import SPLITS
from worldprobe.core.standard import decode
from worldprobe.core.standard.estimates import decoding_costs
from worldprobe.core.standard.saving import chosen_probes
from worldprobe.core.standard.study import WITHOUT_CONTROLS, examine_study
from worldprobe.core.study import Study
from worldprobe.core.subject import Subject
from worldprobe.core.task_loss import Loss, task_loss
from worldprobe.errors import InputError
from worldprobe.store.probes import ProbeFile
from worldprobe.subjects.abilities import Pretrained
from worldprobe.tables.experiments.neurons import log_neurons
from worldprobe.tables.experiments.predictions import log_predictions, prediction_table
from worldprobe.tables.inputs.encoder import TargetEncoder
from worldprobe.tables.inputs.prepared import PreparedTable
from worldprobe.tables.presets import PRESETS, TableSettings
from worldprobe.tables.targets import TableTarget

PROMPT = ["text", "start", "end"]
# In matmul operations that would take as long, for each number that one MLP sees.
_MLP_COST = 20_000


def table_study(
    table: PreparedTable,
    inputs: Any,
    settings: TableSettings,
    subject: Subject,
    width: int,
    loss: Loss | None = None,
    twins: int = 1,
    across: Mapping[str, list[str]] | None = None,
) -> Study:
    """`inputs` are the texts or images of the readable rows, or None where the activations are given."""
    dataset = _dataset(table.take(table.readable), inputs, settings)
    decays = PRESETS[settings.preset].decays
    lacks = {} if settings.controls else dict(WITHOUT_CONTROLS)
    if settings.model and loss is None:
        lacks |= dict.fromkeys(["needed", "steerable"], "a column of right answers, as --answer")
    if settings.controls and not settings.model and not subject.untrained(settings.seed):
        lacks["learned"] = "an untrained network's activations, as --untrained"
    mlps = len(dataset.truth) * len(decays) * len(settings.layers)

    def costs(context: Context) -> Costs:
        return decoding_costs(context) + Costs(probe_operations=_MLP_COST * mlps * len(dataset) * width)

    check = partial(_require_readable, table, loss) if settings.model else None
    return examine_study(
        "table",
        {"table": dataset},
        loss=loss,
        across=across,
        controls=standard_controls(twins) if settings.controls else {},
        experiments={"decode": Experiment(partial(_measure, table, settings), costs=costs, check=check)},
        lacks=lacks,
        probes={"mlp": MLPSearch(decays, settings.seed)},
        clusters=_clusters(table, settings),
        settings=settings.record,
        identity={"table": table.identity},
        describe=lambda _: {"table": _record(table) | loss_record(loss)},
    )


def _clusters(table: PreparedTable, settings: TableSettings) -> str:
    if settings.time:
        return "blocks of time"
    return "groups" if settings.group else "texts" if "text" in table.rows else "rows"


def _dataset(table: PreparedTable, inputs: Any, settings: TableSettings) -> Dataset:
    """`table` has only the readable rows."""
    rows = table.rows
    truth = {}
    for columns in table.targets:
        encoder = TargetEncoder.of(columns, table.in_split("train", columns))
        truth[columns.name] = TableTarget(columns, encoder, bool(settings.hold_out))
    split = rows["split"].where(rows["split"].isin(SPLITS), "unused")
    make = partial(Dataset, truth=truth, groups=rows["unit"], split=split, time=rows.get("time"), sites=settings.layers)
    if settings.model:
        dataset = make(inputs, spans={"read": rows[["start", "end"]]}, at=str(settings.at), rows=rows[["row", *PROMPT]])
    else:
        dataset = make(None, rows=rows[["row"]])
    # Equal names are kept together by default, which says nothing of whether unequal ones are independent.
    dataset._has_own_groups = bool(settings.group)
    return dataset


def _require_readable(table: PreparedTable, loss: Loss | None, context: Context) -> None:
    rows = table.rows[table.readable]
    model: Pretrained = context.model.subject
    lengths = model.count_tokens(rows["text"].tolist())
    for number in rows["row"]:
        try:
            next(lengths)
        except InputError as error:
            raise InputError(f"{table.name}, row {number} below the header. {error}") from error
    if loss is not None:  # The control of the outputs covers what the loss reads.
        task_loss(context, loss)


def _measure(table: PreparedTable, settings: TableSettings, context: Context, log: MeasurementLog) -> None:
    log = log.under(variant=settings.at or "given")
    rows = table.rows[table.readable]
    decode(context, log)
    names = rows["text"].tolist() if "text" in rows else [f"row {row}" for row in rows["row"]]
    dataset = context.model.dataset()
    scans = [context.model.scan(name) for name in dataset.truth]
    predicted = [scan.target.encoder.decode(scan.predict()) for scan in scans]
    for scan, values in zip(scans, predicted, strict=True):
        log.add_scan(context.model.scan(scan.name, probe="mlp"))
        here = log.under(condition="model", site=scan.site)
        log_predictions(scan.target, dataset, values, names, here.under(target=scan.name))
        log_neurons(context, scan, here.under(experiment="neurons"))
    log.save_predictions(prediction_table(table, scans, predicted))
    file = _with_table_terms(chosen_probes(context), table, settings, [scan.target.encoder for scan in scans])
    log.save_probes(file.tensors, **file.record)


def _with_table_terms(
    file: ProbeFile, table: PreparedTable, settings: TableSettings, encoders: Sequence[TargetEncoder]
) -> ProbeFile:
    """The general study's probes, with the table's prompt, its columns' units and its own numbers of rows."""
    rows = torch.from_numpy(np.flatnonzero(table.readable)).int()
    probes = []
    for probe, columns, encoder in zip(file.probes, table.targets, encoders, strict=True):
        values = columns.values[columns.known]
        middle = [] if columns.classes else ((values.min(axis=0) + values.max(axis=0)) / 2).tolist()
        tested = rows[probe.test_examples]
        probes.append(replace(probe, **asdict(encoder), axis=columns.axis, middle=middle, test_examples=tested))
    source = replace(file.source, text=settings.text, template=settings.template, spelling=asdict(table.spelling))
    return ProbeFile(source, probes)


def _record(table: PreparedTable) -> dict[str, Any]:
    return {
        "name": table.name,
        "rows": table.rows["split"].value_counts().to_dict(),
        "split": table.splitting.describe(named="name" in table.rows),
        "leaks": table.leaks,
        "notes": table.notes,
        "credit": table.credit,
        "targets": [
            {"name": target.name, "kind": target.kind, "columns": target.columns, "missing": int((~target.known).sum())}
            for target in table.targets
        ],
    }
