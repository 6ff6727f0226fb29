"""A finished run, from Python."""

import html
import os
from pathlib import Path
from typing import Any

import pandas as pd
from safetensors.torch import load_file
from torch import Tensor

from worldprobe.report.page import render_page
from worldprobe.report.summary import summary_text
from worldprobe.store.files import openable, write_whole
from worldprobe.store.folder import PREDICTIONS, Run, checked_file, read_predictions, read_run

REPORT = "report.html"


class Results:
    """A run folder's content. In a notebook it shows the report."""

    def __init__(self, run: Run) -> None:
        self._run = run

    @property
    def path(self) -> Path:
        return self._run.path

    @property
    def report(self) -> Path:
        return self.path / REPORT

    @property
    def settings(self) -> dict[str, Any]:
        return self._run.record["settings"]

    @property
    def verdicts(self) -> dict[str, dict[str, Any]]:
        """For each claim: `verdict` and `sentence` and, once it has run, `effect`, `low` and `high`."""
        return self._run.record["verdicts"]

    @property
    def measurements(self) -> pd.DataFrame:
        return self._run.measurements

    @property
    def directions(self) -> dict[str, Tensor]:
        """Probe weights, subspaces and steering vectors, named `experiment/what/site`, and for an agent `/step`."""
        with checked_file(self.path, self._run.record, "directions.safetensors") as file, openable(file) as path:
            return load_file(path)

    @property
    def predictions(self) -> pd.DataFrame:
        """Of a table run: for each row of the table, its split, its targets and their predictions."""
        if PREDICTIONS not in self._run.record["files"] and self._run.record["study"] != "table":
            raise AttributeError(f"{self.path} has no {PREDICTIONS}. Only a run of `probe` makes predictions.")
        return read_predictions(self._run)

    @property
    def summary(self) -> str:
        return summary_text(self._run)

    def __repr__(self) -> str:
        return f"{self.summary}\n\nReport: {self.report}"

    def _repr_html_(self) -> str:
        return framed(render_page(self._run))


def framed(page: str) -> str:
    """For a notebook."""
    size = "width:100%;height:80vh;border:0"
    return f'<iframe title="worldprobe report" srcdoc="{html.escape(page)}" style="{size}"></iframe>'


def load_run(path: str | os.PathLike[str]) -> Results:
    return Results(read_run(path))


def write_report(path: str | os.PathLike[str]) -> Results:
    """Write `report.html` afresh, from the run folder alone."""
    run = read_run(path)
    write_whole(run.path / REPORT, render_page(run).encode())
    return Results(run)
