"""Runs side by side, in one call."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import pandas as pd

from worldprobe.errors import InputError, as_list
from worldprobe.keys import digest
from worldprobe.report.blocks import Overview
from worldprobe.report.compare.contents import comparison_page
from worldprobe.report.compare.runs import RunSet, comparable_runs
from worldprobe.report.compare.verdicts import comparison_text, effects_table, summary, verdicts_table
from worldprobe.report.exports import notebook_summary
from worldprobe.report.links import REPORT
from worldprobe.store.files import claim, write_whole
from worldprobe.store.folder import SWEEP, read_run
from worldprobe.store.records import read_versioned, write_json
from worldprobe.store.spreadsheets import csv_bytes

FORMAT = 1
RECORD = "comparison.json"


class Comparison:
    """What `compare` returns. In a notebook it shows the runs' verdicts, and links to its report.

    Examples:
        >>> comparison = wp.compare([results.path], out="runs/compared")
        >>> comparison.table[["claim", "verdict"]].iloc[0].tolist()
        ['position_decodable', 'supported']
    """

    def __init__(self, path: Path, compared: RunSet) -> None:
        self.path = path
        self._compared = compared

    @property
    def report(self) -> Path:
        """The path of the comparison's HTML report."""
        return self.path / REPORT

    @property
    def table(self) -> pd.DataFrame:
        """A row for each run, claim and control: the verdict, the model's lead as `effect`, and its bounds."""
        return effects_table(self._compared)

    @property
    def left_out(self) -> dict[str, str]:
        """The runs that could not be compared, each with the reason."""
        return dict(self._compared.left_out)

    def __repr__(self) -> str:
        return f"{comparison_text(self._compared)}\n\nReport: {self.report}"

    def _repr_html_(self) -> str:
        verdicts = verdicts_table(self._compared, Path())
        return notebook_summary(Overview(summary(self._compared)), None, [verdicts], self.report)


def _folders(given: Iterable[str | os.PathLike[str]]) -> Iterator[Path]:
    """Yields each run's folder. A sweep's folder stands for those of all its jobs."""
    for path in map(Path, given):
        is_sweep = (path / SWEEP).exists()
        yield from [path / name for name in read_versioned(path / SWEEP, FORMAT)["jobs"]] if is_sweep else [path]


def compare(
    runs: Iterable[str | os.PathLike[str]] | str | os.PathLike[str], *, out: str | os.PathLike[str] | None = None
) -> Comparison:
    """Set the verdicts and scores of several finished runs side by side, in one HTML report and one table.

    Runs can be compared if they are of the same study on the same data, or were tested on the same rows. The largest
    such set is compared. The result's `left_out` names the other runs, each with the reason.

    Args:
        runs: The folders of runs or of sweeps. To name the runs yourself, give a dict from names to folders.
        out: The folder for the report and the table. By default it is a new one under `runs/`.

    Returns:
        A `Comparison`.

    Examples:
        >>> wp.compare({"mine": results.path}, out="runs/named").report.name
        'report.html'
    """
    names = {Path(path): str(name) for name, path in runs.items()} if isinstance(runs, Mapping) else {}
    folders = {path.resolve(): path for path in _folders(names or as_list(runs))}
    opened = []
    unreadable = {}
    for path in folders.values():
        try:
            opened.append(read_run(path))
        except InputError as error:
            unreadable[str(path)] = str(error)
    if not opened:
        raise InputError(next(iter(unreadable.values()), "There are no runs to compare. Give their folders."))
    compared = comparable_runs(opened, names, unreadable)
    comparison = Comparison(
        Path("runs", f"compare-{digest(list(folders))[:6]}") if out is None else Path(out), compared
    )
    with claim(comparison.path, RECORD):
        labelled = {member.label: str(member.run.path) for member in compared.compared}
        write_json(comparison.path / RECORD, {"format": FORMAT, "runs": labelled, "left_out": compared.left_out})
        write_whole(comparison.path / "comparison.csv", csv_bytes(comparison.table))
        write_whole(comparison.report, comparison_page(compared, comparison.path).encode())
    return comparison
