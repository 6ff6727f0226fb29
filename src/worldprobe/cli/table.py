"""The commands for a user's own table."""

import re
from pathlib import Path
from typing import Annotated

import typer

from worldprobe.api import DEFAULT_MODEL
from worldprobe.cli.options import Controls, Device, DeviceMap, Dtype, Revision, Trust, words


def _option(panel: str, text: str, default: str | bool = False) -> typer.models.OptionInfo:
    return typer.Option(help=text, rich_help_panel=panel, show_default=default)


_QUESTION = "The question"
_SPLIT = "The split"
_FILE = "Reading the file"
_TARGET = (
    "One or more columns of numbers, dates or classes, or a latitude and a longitude. To say which, add :number, "
    ":date, :class, :latitude or :longitude."
)
_Sheet = Annotated[str | None, _option(_FILE, "Of a workbook.", "the one with these columns")]
_Encoding = Annotated[str | None, _option(_FILE, "Such as cp1252 or utf-16.", "utf-8")]
_Activations = Annotated[
    Path | None, _option(_QUESTION, "In place of a model: .npy, .npz, .safetensors, or the folder of a capture.")
]


def probe(
    table: Annotated[str, typer.Argument(help="A CSV, TSV, Excel, Parquet or JSON Lines file; or cities.")],
    # An option takes one word, so those that follow --target arrive here.
    more_targets: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    target: Annotated[list[str] | None, _option(_QUESTION, _TARGET)] = None,
    text: Annotated[str | None, _option(_QUESTION, "The column of names that the model reads.")] = None,
    template: Annotated[
        str | None, _option(_QUESTION, 'A prompt over the columns, such as "{creator}: {title}".')
    ] = None,
    answer: Annotated[
        str | None, _option(_QUESTION, "The column of what the model should say next. With it, use is tested too.")
    ] = None,
    across: Annotated[
        list[str] | None, _option(_QUESTION, "A column of conditions. A probe is fitted in some, and tested in others.")
    ] = None,
    model: Annotated[str | None, _option(_QUESTION, "A hub id, or a folder.", DEFAULT_MODEL)] = None,
    at: Annotated[
        str | None, _option(_QUESTION, "The name's last token, the mean of its tokens, or an encoder's first.", "last")
    ] = None,
    activations: _Activations = None,
    untrained: Annotated[Path | None, _option(_QUESTION, "The same from an untrained network, as the control.")] = None,
    layers: Annotated[
        list[str] | None, _option(_QUESTION, "Such as 9,18,27, or 3.mlp, or '3.head.*', or the names of arrays.", "all")
    ] = None,
    split: Annotated[str | None, _option(_SPLIT, "Your own column, of train and test, or true and false.")] = None,
    group: Annotated[str | None, _option(_SPLIT, "A column whose equal rows stay on one side.")] = None,
    hold_out: Annotated[str | None, _option(_SPLIT, "A block to test on: country=France or year=1990..1999.")] = None,
    time: Annotated[str | None, _option(_SPLIT, "A column of dates or numbers. The last quarter is the test.")] = None,
    rows: Annotated[int | None, _option(_SPLIT, "Study only a random sample of this many.", "all")] = None,
    sheet: _Sheet = None,
    encoding: _Encoding = None,
    decimal: Annotated[str | None, _option(_FILE, "A point or a comma, where the numbers leave a doubt.")] = None,
    date_order: Annotated[str | None, _option(_FILE, "dmy or mdy, where the dates leave a doubt.")] = None,
    out: Annotated[Path | None, typer.Option(help="The run folder.", show_default="runs/probe-TABLE-MODEL-KEY")] = None,
    preset: Annotated[str, typer.Option(help="smoke (a sample), quick (all) or paper (four MLPs a layer).")] = "quick",
    experiments: Annotated[
        list[str] | None,
        typer.Option(help="Some of decode, locate, erase, swap, shape, transfer and tuning.", show_default="all"),
    ] = None,
    controls: Controls = True,
    twins: Annotated[int, typer.Option(help="How many untrained networks to draw at first.")] = 1,
    seed: Annotated[int, typer.Option(help="Fixes the split, the probes and the controls.")] = 0,
    device: Device = None,
    device_map: DeviceMap = None,
    dtype: Dtype = None,
    revision: Revision = None,
    trust_remote_code: Trust = False,
    scheduler: Annotated[str | None, typer.Option(help="A Dask scheduler, whose workers share the rows.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print what would be read, and the cost.")] = False,
) -> None:
    """Test whether a network holds a linear model of a table's columns. Run it again to resume."""
    options = dict(locals())
    options["target"] = [*(target or []), *(options.pop("more_targets") or [])]
    options["across"] = across or []
    options["layers"] = layers and [
        int(word) if re.fullmatch("0|[1-9][0-9]*", word) else word for word in words(layers)
    ]
    options["experiments"] = words(experiments) if experiments else "all"
    from worldprobe.tables.call import probe as run

    results = run(**options)
    if not dry_run:  # That has printed its plan.
        print(f"\n{results}")


def predict(
    run: Annotated[Path, typer.Argument(help="The folder of a `probe` run, or its probe.safetensors.")],
    table: Annotated[str | None, typer.Argument(help="New rows, with the columns of the run's prompt.")] = None,
    activations: _Activations = None,
    out: Annotated[Path | None, typer.Option(help="A new CSV file.", show_default="standard output")] = None,
    model: Annotated[str | None, typer.Option(help="Where the model is now.", show_default="the run's")] = None,
    sheet: _Sheet = None,
    encoding: _Encoding = None,
    device: Device = None,
    trust_remote_code: Trust = False,
) -> None:
    """Apply a saved probe to new texts."""
    from worldprobe.api.probe.probe import load_probe
    from worldprobe.tables.predict import predict_table

    saved = load_probe(run, model, device=device, trust_remote_code=trust_remote_code)
    print(predict_table(saved, table, activations, out, sheet=sheet, encoding=encoding))
