"""The commands that work on whole runs."""

from pathlib import Path
from typing import Annotated

import typer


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
    from worldprobe.api.sweep import sweep as run

    done = run(file, scheduler=scheduler, out=out)
    print(f"\n{done}")
    raise typer.Exit(1 if done.failures else 0)


def compare(
    runs: Annotated[list[Path], typer.Argument(help="Run folders, or the folders of sweeps.")],
    out: Annotated[Path | None, typer.Option(help="A folder for the report.", show_default="runs/compare-KEY")] = None,
) -> None:
    """Set runs side by side, in one report and one table."""
    from worldprobe.api.compare import compare as run

    print(run(runs, out=out))
