"""The table study, in one call."""

import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from worldprobe.api import DEFAULT_MODEL
from worldprobe.api.models import LESS_MEMORY, ModelChoice, choose_model
from worldprobe.api.results import Results, write_report
from worldprobe.api.tables import Table, is_cities, open_sheet
from worldprobe.errors import InputError, as_list, checked_count, checked_seed, require_known, with_options
from worldprobe.language.model import LanguageModel, checked_layers
from worldprobe.runs.devices import memory_explained
from worldprobe.runs.files import digest, folder_name
from worldprobe.runs.folder import RunFolder, open_run
from worldprobe.studies.readers import LanguageReader
from worldprobe.studies.table.costs import table_costs
from worldprobe.studies.table.given import given_subject
from worldprobe.studies.table.presets import PRESETS, READINGS, Settings
from worldprobe.studies.table.run import run_study, table_identity
from worldprobe.studies.table.subjects import Subject, language_subject
from worldprobe.worlds.table.dataset import Dataset, counted, make_dataset
from worldprobe.worlds.table.prompts import Prompting
from worldprobe.worlds.table.splits import Splitting
from worldprobe.worlds.table.targets import Spelling, possible_columns

log = logging.getLogger("worldprobe")


def probe(
    table: Table,
    *,
    target: Iterable[str] | str = (),
    text: str | None = None,
    template: str | None = None,
    model: str | os.PathLike[str] | LanguageModel | None = None,
    activations: Any = None,
    untrained: Any = None,
    at: str | None = None,
    layers: Iterable[int | str] | int | str | None = None,
    split: str | None = None,
    group: str | None = None,
    hold_out: str | None = None,
    rows: int | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
    out: str | os.PathLike[str] | None = None,
    preset: str = "quick",
    controls: bool = True,
    seed: int = 0,
    device: str | None = None,
    device_map: str | dict[str, Any] | None = None,
    dtype: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    scheduler: str | None = None,
) -> Results:
    """Probe each `target` column of `table` (a DataFrame, a file, or "cities"), and write the report to `out`.

    A language `model` reads the column `text`, inside the `template` if there is one. Or give `activations`, with a
    row for each row of the table: a file, an array, a mapping of names to arrays, a `Recorder` or a capture.
    The same call resumes.
    """
    require_known("preset", preset, PRESETS)
    most_rows, seed = PRESETS[preset].most_rows if rows is None else checked_count("rows", rows), checked_seed(seed)
    targets = [str(name) for name in as_list(target)]
    if is_cities(table):
        text, targets = text or "name", targets or ["latitude", "longitude"]
    if activations is not None:
        if any([model, at, device_map, dtype, revision, scheduler]):
            raise InputError("The activations are given, so no model is run. Leave out --model and its options.")
    elif untrained is not None:
        raise InputError("--untrained goes with --activations. A model gets its untrained control by itself.")
    elif not (text or template):
        raise InputError("Name the column of text with --text, or give --activations.")
    else:
        require_known("token to read", at := at or "last", READINGS)

    prompting, splitting = Prompting(text, template), Splitting(split, group, hold_out)
    spelling = Spelling(decimal, date_order)
    wanted = {*prompting.columns, *splitting.columns, *possible_columns(targets)}
    cells = open_sheet(table, wanted, sheet, encoding, PRESETS[preset].cities)
    dataset = make_dataset(cells, targets, prompting, splitting, spelling, most_rows, seed)
    given = None if layers is None else as_list(layers)
    settings = Settings(
        None, revision, None, at, text, template, split, group, hold_out, most_rows, [], preset, seed, bool(controls)
    )

    make_subject: Callable[[RunFolder], Subject]
    if activations is None:
        choice = choose_model(model or DEFAULT_MODEL, device, dtype, revision, trust_remote_code, device_map)
        chosen = checked_layers(range(choice.shape.depth + 1) if given is None else given, choice.shape.depth)
        settings = replace(settings, model=choice.name, dtype=choice.dtype_name, layers=list(chosen))
        choice.require_memory()
        label, make_subject = choice.label, partial(_model_subject, choice, dataset, settings, scheduler)
    else:
        dataset, sites, subject = given_subject(dataset, activations, untrained if controls else None, given)
        settings, label, make_subject = replace(settings, layers=sites), digest(subject.identity)[:6], lambda _: subject

    identity = table_identity(dataset)
    name = f"probe-{folder_name(Path(dataset.name).stem)}-{label}-{digest(asdict(settings), identity)[:6]}"
    with open_run(Path("runs", name) if out is None else Path(out)) as folder, memory_explained(LESS_MEMORY):
        folder.require_study("table")
        folder.require_same("settings", asdict(settings))
        folder.require_same("table", identity)
        kinds = ", ".join(f"{one.name} ({one.kind})" for one in dataset.targets)
        log.info(
            "Probing %s in %s of %s, into %s", kinds, counted(len(cells), "row", "rows"), dataset.name, folder.path
        )
        for note in dataset.notes:
            log.warning("%s", with_options(note))
        run_study(dataset, make_subject(folder), settings, folder)
        return write_report(folder.path)


def _model_subject(
    choice: ModelChoice, dataset: Dataset, settings: Settings, scheduler: str | None, folder: RunFolder
) -> Subject:
    costs = table_costs(dataset, settings, choice.shape, choice.memory)
    costs.require_disk(folder.path, ", fewer --layers or fewer --rows")
    costs.tell(choice.device, choice.dtype)
    return language_subject(
        LanguageReader(choice.load, choice.shape.depth, folder.activations, scheduler), dataset, settings
    )
