"""A finished run, from Python."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from safetensors.torch import load_file
from torch import Tensor

from worldprobe.report import exports
from worldprobe.report.links import REPORT
from worldprobe.report.page import bibtex_of, methods_of, render_page
from worldprobe.report.summary import summary_text
from worldprobe.store.files import openable, write_whole
from worldprobe.store.folder import PREDICTIONS, Run, checked_file, read_predictions, read_run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from worldprobe.api.probe.probe import Probe


class Results:
    """A run folder's content. In a notebook it shows a summary, which links to the report.

    Examples:
        >>> results.verdicts["position_decodable"]["verdict"]
        'supported'
        >>> results.plot("position").savefig("position.pdf")
    """

    def __init__(self, run: Run) -> None:
        self._run = run

    @property
    def path(self) -> Path:
        """The run's folder."""
        return self._run.path

    @property
    def report(self) -> Path:
        """The path of its page."""
        return self.path / REPORT

    @property
    def settings(self) -> dict[str, Any]:
        """The options that the run was made with."""
        return self._run.record["settings"]

    @property
    def verdicts(self) -> dict[str, dict[str, Any]]:
        """For each claim: `verdict` and `sentence` and, once it has run, `effect`, `low` and `high`."""
        return self._run.record["verdicts"]

    @property
    def measurements(self) -> pd.DataFrame:
        """Every figure of the run, one to a row, with its 95% interval."""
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

    def probe(self, name: str | None = None) -> "Probe":
        """The linear probe that the verdicts on the target `name` rest on. Without a name it has every target's."""
        # Opening a run needs none of the code that reads a network.
        from worldprobe.api.probe.probe import probe_of_run

        every = probe_of_run(self._run)
        return every if name is None else every[name]

    @property
    def summary(self) -> str:
        """What was found, in plain words."""
        return summary_text(self._run)

    @property
    def methods(self) -> str:
        """Paragraphs for a paper that state the run's data, controls, edits and rules."""
        return methods_of(self._run)

    @property
    def bibtex(self) -> str:
        """The entries of worldprobe and of the papers that the methods name."""
        return bibtex_of(self._run)

    def plot(self, name: str, choice: str | None = None) -> "Figure":
        """A Matplotlib figure, 3.4 inches wide, of a target, of a claim, or of any flat figure of the report.

        The last is named as in the report's address, after the #. `choice` picks among its buttons.

            results.plot("position").savefig("map.pdf")
            results.plot("position_learned", "Over training")
        """
        return exports.plot(self._run, name, choice)

    def to_latex(self) -> str:
        """The table of verdicts, as a `tabular` for the package booktabs."""
        return exports.latex_table(self._run)

    def __repr__(self) -> str:
        return f"{self.summary}\n\nReport: {self.report}"

    def _repr_html_(self) -> str:
        return exports.run_summary(self._run, self.report)


def load_run(path: str | os.PathLike[str]) -> Results:
    """Open the folder of a finished run, of this release or an earlier one.

    Examples:
        >>> wp.load_run("runs/net").verdicts == results.verdicts
        True
    """
    return Results(read_run(path))


def write_report(path: str | os.PathLike[str]) -> Results:
    """Write `report.html` afresh, from the run folder alone.

    Examples:
        >>> wp.write_report("runs/net").report.name
        'report.html'
    """
    run = read_run(path)
    write_whole(run.path / REPORT, render_page(run).encode())
    return Results(run)
