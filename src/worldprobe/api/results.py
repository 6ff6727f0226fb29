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
    """The results of a finished run, as `examine`, `probe`, `run` and `load_run` return them.

    Print it for a summary in plain words. In a notebook it shows that summary, and links to the report.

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
        """The path of the run's HTML report."""
        return self.path / REPORT

    @property
    def settings(self) -> dict[str, Any]:
        """The options that the run was made with."""
        return self._run.record["settings"]

    @property
    def verdicts(self) -> dict[str, dict[str, Any]]:
        """A dict for each claim, by the claim's name, such as "position_decodable".

        Its `verdict` is "supported", "not supported", "inconclusive" or "not run", and its `sentence` says why. For a
        claim that was tested, `effect` is the model's lead over the control that decided the verdict, and `low` and
        `high` are that lead's one-sided 99% bounds.
        """
        return self._run.record["verdicts"]

    @property
    def measurements(self) -> pd.DataFrame:
        """Every number that the run measured, one to a row, as a `value` with its 95% interval `low` to `high`."""
        return self._run.measurements

    @property
    def directions(self) -> dict[str, Tensor]:
        """The probe weights, subspaces and steering vectors that the run found.

        Each is named `experiment/what/site`. For a DreamerV3 agent, the name ends in `/step` with the step of training.
        """
        with checked_file(self.path, self._run.record, "directions.safetensors") as file, openable(file) as path:
            return load_file(path)

    @property
    def predictions(self) -> pd.DataFrame:
        """For a run of `probe`: each row of the table with its split, its true values and their predictions."""
        if PREDICTIONS not in self._run.record["files"] and self._run.record["study"] != "table":
            raise AttributeError(f"{self.path} has no {PREDICTIONS}. Only a run of `probe` makes predictions.")
        return read_predictions(self._run)

    def probe(self, name: str | None = None) -> "Probe":
        """Return the fitted `Probe` for the target `name`, to apply to new inputs. By default it reads all targets."""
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
        """Paragraphs for the methods of a paper. They state the run's data, controls, edits and rules."""
        return methods_of(self._run)

    @property
    def bibtex(self) -> str:
        """BibTeX entries for worldprobe and for the papers that `methods` names."""
        return bibtex_of(self._run)

    def plot(self, name: str, choice: str | None = None) -> "Figure":
        """Return one of the report's figures as a Matplotlib figure, 3.4 inches wide like a column of a paper.

        Args:
            name: A target, a claim, or any figure of the report but the view in 3-D. A figure's name is what follows
                the # in its address, such as "rate-maps".
            choice: For a figure with buttons, the label of one, such as "Over training". By default it is the first.
        """
        return exports.plot(self._run, name, choice)

    def to_latex(self) -> str:
        """Return the table of verdicts as a LaTeX `tabular`, which needs the package booktabs."""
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
