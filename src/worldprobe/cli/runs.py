"""The commands that work on whole runs."""

import inspect
from pathlib import Path
from typing import Annotated

import typer

from worldprobe.api import DEFAULT_MODEL
from worldprobe.cli.options import Controls, Device, DeviceMap, Dtype, Revision, Trust, words
from worldprobe.errors import InputError


def run(
    study: Annotated[Path, typer.Argument(help="A Python file that defines `study`.")],
    model: Annotated[str, typer.Option(help="A hub id, a folder, or a file of activations.")] = DEFAULT_MODEL,
    out: Annotated[Path | None, typer.Option(help="The run folder.", show_default="runs/STUDY-MODEL-KEY")] = None,
    experiments: Annotated[
        list[str] | None, typer.Option(help="Separate them with commas.", show_default="all")
    ] = None,
    controls: Controls = True,
    seed: Annotated[int, typer.Option(help="Fixes the split, the probes and the controls.")] = 0,
    device: Device = None,
    device_map: DeviceMap = None,
    dtype: Dtype = None,
    revision: Revision = None,
    trust_remote_code: Trust = False,
) -> None:
    """Run a study of your own. Run it again to resume, or to add experiments."""
    options = locals() | {"experiments": words(experiments or ["all"])}
    from worldprobe.sweeps.study_files import study_call

    call = study_call(str(options.pop("study")))
    if "model" not in inspect.signature(call).parameters:
        raise InputError(
            f"{study} examines checkpoints. List them in a TOML file, and run that with `worldprobe sweep`."
        )
    print(f"\n{call(**options)}")


def report(run: Annotated[Path, typer.Argument(help="A run folder.")]) -> None:
    """Write a run's report again, from its folder alone."""
    from worldprobe.api.results import write_report

    print(write_report(run))


def sweep(
    file: Annotated[
        Path, typer.Argument(help="A TOML file: a study, and its models, revisions, checkpoints and seeds.")
    ],
    scheduler: Annotated[str | None, typer.Option(help="A Dask scheduler's address.", show_default="run here")] = None,
    out: Annotated[Path | None, typer.Option(help="The sweep's folder.", show_default="runs/sweep-FILE")] = None,
) -> None:
    """Run a study on many subjects, and compare them. Run it again to do what is missing."""
    from worldprobe.sweeps.call import sweep as run_sweep

    done = run_sweep(file, scheduler=scheduler, out=out)
    print(f"\n{done}")
    raise typer.Exit(1 if done.failures else 0)


def compare(
    runs: Annotated[list[Path], typer.Argument(help="Run folders, or the folders of sweeps.")],
    out: Annotated[Path | None, typer.Option(help="A folder for the report.", show_default="runs/compare-KEY")] = None,
    name: Annotated[list[str] | None, typer.Option(help="What to call each run, in their order. Repeat it.")] = None,
) -> None:
    """Set runs side by side, in one report and one table."""
    if name and not len(name) == len(set(name)) == len(runs):
        raise InputError(f"There are {len(runs)} runs. Give --name once for each, with a different name each time.")
    from worldprobe.api.compare import compare as compare_runs

    print(compare_runs(dict(zip(name, runs, strict=True)) if name else runs, out=out))
