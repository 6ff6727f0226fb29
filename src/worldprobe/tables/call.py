"""The table study, in one call."""

import logging
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from worldprobe.api import DEFAULT_MODEL
from worldprobe.api.dry_run import DryRun, planned
from worldprobe.api.frames import GivenTable
from worldprobe.api.results import Results, write_report
from worldprobe.api.run import subject_label
from worldprobe.core.answer_loss import AnswerLoss
from worldprobe.core.loop import run_study
from worldprobe.core.subject import Subject
from worldprobe.core.task_loss import Loss
from worldprobe.errors import InputError, as_list, checked_count, checked_seed, require_known, with_options
from worldprobe.keys import digest
from worldprobe.machine.default_device import cpu_by_default
from worldprobe.store.files import folder_name
from worldprobe.subjects.borrowing import borrowed
from worldprobe.subjects.given import GivenActivations
from worldprobe.tables.inputs.prepared import PreparedTable, counted, prepare_table, with_equal_activations
from worldprobe.tables.inputs.prompts import Prompting, answer_columns, read_answers
from worldprobe.tables.inputs.sheet import Sheet
from worldprobe.tables.inputs.sources import TableSource, is_cities, open_sheet
from worldprobe.tables.inputs.splits import Splitting
from worldprobe.tables.inputs.targets import Spelling, possible_columns
from worldprobe.tables.presets import PRESETS, TableSettings
from worldprobe.tables.study import table_study

if TYPE_CHECKING:
    from worldprobe.subjects.language.model import LanguageModel

log = logging.getLogger("worldprobe")


@cpu_by_default
def probe(
    table: TableSource,
    *,
    target: Iterable[str] | str = (),
    text: str | None = None,
    template: str | None = None,
    answer: str | None = None,
    loss: Loss | None = None,
    model: "str | os.PathLike[str] | LanguageModel | None" = None,
    activations: Any = None,
    untrained: Any = None,
    at: str | None = None,
    layers: Iterable[int | str] | int | str | None = None,
    sites: Iterable[int | str] | int | str | None = None,
    split: str | None = None,
    group: str | None = None,
    groups: str | None = None,
    across: Iterable[str] | str = (),
    hold_out: str | None = None,
    time: str | None = None,
    rows: int | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
    out: str | os.PathLike[str] | None = None,
    preset: str = "quick",
    experiments: Iterable[str] | str = "all",
    controls: bool = True,
    twins: int = 1,
    seed: int = 0,
    device: str | None = None,
    device_map: str | dict[str, Any] | None = None,
    dtype: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    scheduler: str | None = None,
    dry_run: bool = False,
) -> Results | DryRun:
    """Test whether a model's activations encode columns of a table, such as the coordinates of its cities.

    The model reads each row's text, and a linear probe at each layer predicts the `target` columns. The probe is
    compared with controls, such as an untrained copy of the model, as in `examine`. The results, a prediction for each
    row and an HTML report are written to a folder. Repeat a call to resume it.

    Args:
        table: A DataFrame, a Hugging Face dataset, a CSV, TSV, Excel, Parquet or JSON Lines file, or "cities".
        target: Columns of numbers, dates or classes, or a latitude and a longitude. The kind is inferred, unless a
            name ends in ":number", ":date", ":class", ":latitude" or ":longitude".
        text: The column of names that the model reads. For a vision model it names image files.
        template: A prompt with slots for columns, such as "{creator}: {title}".
        answer: The column of what the model should say next. With it, whether the model uses a target is tested too.
        loss: In place of `answer`, a loss as for `examine`.
        model: A hub id, a folder, or a model from `load_model`.
        activations: In place of a model, activations that you have recorded, with a row for each row of the table: an
            array, a dict of arrays, a file of them, a `Recorder`, or the result of `capture`.
        untrained: With `activations`, the same arrays from an untrained network, as a control.
        at: Which tokens of the name are read: the "last", or the "mean" over them. An encoder also has "first" and
            "all".
        layers: Numbers of layers, parts such as "3.mlp", or the names of arrays. By default all are read.
        sites: Another name for `layers`, as in `examine`.
        split: A column of your own that says which rows train and which test.
        group: A column of labels. Rows with the same label stay in one split.
        groups: Another name for `group`, as in `examine`.
        across: Columns of conditions, such as the country. The claim `general` then fits a probe in some conditions,
            and tests it in the others.
        hold_out: A block of rows to test on, such as "country=France" or "year=1990..1999".
        time: A column of dates or numbers. The last quarter of the rows is then the test.
        rows: Study only a random sample of this many rows.
        sheet: The sheet of a workbook. By default it is the one with these columns.
        encoding: The encoding of a text file, such as "cp1252". By default it is UTF-8.
        decimal: The decimal mark, "." or ",", for a column whose numbers could be read either way.
        date_order: "dmy" or "mdy", for a column whose dates could be read either way.
        out: The run's folder. By default it is a new one under `runs/`.
        preset: "smoke" samples 300 rows, and "quick" takes all. "paper" also tries four weight decays for the MLP probe
            that is fitted beside the linear one.
        experiments: Some of "decode", "locate", "erase", "swap", "shape", "transfer" and "tuning", as for `examine`.
        controls: Whether the controls are run. Without them, the claims that need one are not run.
        twins: How many untrained copies of the model are compared at first. More are added if the result is close.
        seed: The seed of the split, the probes and the controls.
        device: Where a model that is given by name runs: "cpu", "cuda", "cuda:N" or "mps". By default it is the best
            device present.
        device_map: In place of `device`, how transformers spreads the model over several devices, such as "auto".
        dtype: The precision of a model that is given by name, such as "bfloat16". By default it is "float32".
        revision: A branch, tag or commit of a model on the hub.
        trust_remote_code: Whether code that comes with the model may run.
        scheduler: The address of a Dask scheduler. Its workers then share the forward passes of a language model.
        dry_run: If True, only print and return the sites that would be probed, and what the run would cost.

    Returns:
        The `Results`, with a verdict on each claim, every measurement and the path of the report. With `dry_run`, a
        `DryRun`.

    Examples:
        >>> table = pd.DataFrame({"x": Y[:, 0]})
        >>> wp.probe(table, target="x", activations=X, out="runs/table").verdicts["x_decodable"]["verdict"]
        'supported'
    """
    require_known("preset", preset, PRESETS)
    most_rows = PRESETS[preset].most_rows if rows is None else checked_count("rows", rows)
    seed = checked_seed(seed)
    layers = _either("layers", layers, "sites", sites)
    group = _either("group", group, "groups", groups)
    if answer and loss is not None:
        raise InputError("`answer` makes the loss. Give it or `loss`, and not both.")
    if hasattr(table, "column_names"):  # A Hugging Face dataset.
        table = GivenTable.of(table).as_frame()
    targets = [str(name) for name in as_list(target)]
    if is_cities(table):
        text = text or "name"
        targets = targets or ["latitude", "longitude"]
    if activations is not None:
        if any([model, at, device_map, dtype, revision, scheduler, answer, loss]):
            raise InputError("The activations are given, so no model is run. Leave out --model and its options.")
        if twins != 1:
            raise InputError("Given activations have one twin at most, as --untrained. Leave out --twins.")
    elif untrained is not None:
        raise InputError("--untrained goes with --activations. A model gets its untrained control by itself.")
    elif not (text or template):
        raise InputError("Name the column of text with --text, or give --activations.")
    else:
        require_known("token to read", at or "last", ("last", "mean", "first", "all"))

    prompting = Prompting(text, template)
    splitting = Splitting(split, group, hold_out, time)
    spelling = Spelling(decimal, date_order)
    wanted = {*prompting.columns, *splitting.columns, *possible_columns(targets), *answer_columns(answer)}
    wanted |= set(as_list(across))
    cells = open_sheet(table, wanted, sheet, encoding, PRESETS[preset].cities)
    prepared = prepare_table(cells, targets, prompting, splitting, spelling, most_rows, seed)
    given = None if layers is None else as_list(layers)
    settings = TableSettings(
        model=None,
        revision=revision,
        dtype=None,
        at=at,
        text=text,
        template=template,
        split=split,
        group=group,
        hold_out=hold_out,
        rows=most_rows,
        layers=[],
        preset=preset,
        seed=seed,
        controls=bool(controls),
        time=time,
        answer=answer,
    )
    if answer:
        loss = AnswerLoss(read_answers(cells, answer, prepared.rows[prepared.readable]))

    subject: Subject
    inputs = None
    left_as_it_was: AbstractContextManager = nullcontext()
    if activations is None:
        # Only a language model needs transformers, which takes seconds to import.
        from worldprobe.api.prompts import matching_sites
        from worldprobe.api.unseen_pictures import require_no_unseen_pictures
        from worldprobe.subjects.models import model_subject

        loading: dict[str, Any] = {
            "device_map": device_map,
            "revision": revision,
            "trust_remote_code": trust_remote_code,
        }
        subject = model_subject(model or DEFAULT_MODEL, device=device, dtype=dtype, scheduler=scheduler, **loading)
        read = list(subject.sites) if given is None else subject.checked_sites(matching_sites(subject, given))
        if loss is not None:  # A swap may train a subspace through the model.
            left_as_it_was = borrowed(subject.module)
        at = at or subject.default_place
        settings = replace(settings, at=at, model=subject.name, dtype=subject._dtype_name, layers=read)
        label = subject_label(subject)
        width = subject.width
        inputs = subject.as_inputs(prepared.rows["text"][prepared.readable].tolist(), cells.folder)
        shown = {"images": cells.exact_texts("images")} if cells.has("images") else None
        require_no_unseen_pictures(subject, inputs, shown)
        if at not in subject.places_to_read:
            raise InputError(
                f"--at={at} reads an encoder's class token, and {subject.name} has none. Give last or mean."
            )
    else:
        subject = GivenActivations(activations, prepared.readable, given, untrained if controls else None)
        prepared = with_equal_activations(prepared, subject.survey.row_keys)
        settings = replace(settings, layers=list(subject.sites))
        label = digest(subject.key)[:6]
        width = max(subject.survey.widths.values())

    kinds = ", ".join(f"{one.name} ({one.kind})" for one in prepared.targets)
    log.info("Probing %s in %s of %s", kinds, counted(len(cells), "row", "rows"), prepared.name)
    for note in prepared.notes:
        log.warning("%s", with_options(note))
    name = f"probe-{folder_name(Path(prepared.name).stem)}-{label}-{digest(settings.record, prepared.identity)[:6]}"
    folder = Path("runs", name) if out is None else Path(out)
    conditions = {cells.find(column): _conditions(cells, column, prepared) for column in as_list(across)}
    study = table_study(prepared, inputs, settings, subject, width, loss, twins, conditions)
    with left_as_it_was:
        if dry_run:
            return planned(study, subject, seed, study.choose(experiments))
        run_study(study, subject, folder, seed, study.choose(experiments), "give fewer --layers or --rows")
    return write_report(folder)


def _conditions(cells: Sheet, column: str, table: PreparedTable) -> list[str]:
    """Returns the label in that `column` of each row that is read."""
    labels = cells.texts(column)
    positions = (table.rows["row"][table.readable] - 1).tolist()
    if empty := [position for position in positions if not labels[position]]:
        raise cells.fault(column, empty[0], "so the row has no condition. Fill it in, or remove the row.")
    return [labels[position] for position in positions]


def _either(name: str, value: Any, other_name: str, other: Any) -> Any:
    """Returns the value of an option that has two names."""
    if value is not None and other is not None:
        raise InputError(f"`{name}` and `{other_name}` are one option. Give one of them.")
    return other if value is None else value
