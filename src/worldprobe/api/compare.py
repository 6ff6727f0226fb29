"""Runs side by side, in one call."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import pandas as pd

from worldprobe.api.results import REPORT, framed
from worldprobe.errors import InputError, as_list
from worldprobe.report.compare.contents import comparison_page
from worldprobe.report.compare.lineup import Lineup, line_up
from worldprobe.report.compare.verdicts import comparison_text, effects_table
from worldprobe.runs.files import claim, digest, write_whole
from worldprobe.runs.folder import SWEEP, read_run
from worldprobe.runs.records import read_versioned, write_json
from worldprobe.runs.spreadsheets import csv_bytes

FORMAT = 1
RECORD = "comparison.json"


class Comparison:
    """Runs side by side. In a notebook it shows its report."""

    def __init__(self, path: Path, lineup: Lineup) -> None:
        self.path, self._lineup = path, lineup

    @property
    def report(self) -> Path:
        return self.path / REPORT

    @property
    def table(self) -> pd.DataFrame:
        """A row for each run, claim and comparator, with the verdict, the effect and its bounds."""
        return effects_table(self._lineup)

    @property
    def left_out(self) -> dict[str, str]:
        """The runs that could not be compared, each with the reason."""
        return dict(self._lineup.left_out)

    def __repr__(self) -> str:
        return f"{comparison_text(self._lineup)}\n\nReport: {self.report}"

    def _repr_html_(self) -> str:
        return framed(comparison_page(self._lineup))


def _folders(given: Iterable[str | os.PathLike[str]]) -> Iterator[Path]:
    for path in map(Path, given):
        is_sweep = (path / SWEEP).exists()
        yield from [path / name for name in read_versioned(path / SWEEP, FORMAT)["jobs"]] if is_sweep else [path]


def compare(
    runs: Iterable[str | os.PathLike[str]] | str | os.PathLike[str], *, out: str | os.PathLike[str] | None = None
) -> Comparison:
    """Write one report and one table on `runs`: run folders, or the folders of sweeps.

    The largest set that asked one question is compared. The others are named, with the reason.
    """
    folders = {path.resolve(): path for path in _folders(as_list(runs))}
    opened, unreadable = [], {}
    for path in folders.values():
        try:
            opened.append(read_run(path))
        except InputError as error:
            unreadable[str(path)] = str(error)
    if not opened:
        raise InputError(next(iter(unreadable.values()), "There are no runs to compare. Give their folders."))
    lineup = line_up(opened, unreadable)
    comparison = Comparison(Path("runs", f"compare-{digest(list(folders))[:6]}") if out is None else Path(out), lineup)
    with claim(comparison.path, RECORD):
        compared = {entrant.label: str(entrant.run.path) for entrant in lineup.entrants}
        write_json(comparison.path / RECORD, {"format": FORMAT, "runs": compared, "left_out": lineup.left_out})
        write_whole(comparison.path / "comparison.csv", csv_bytes(comparison.table))
        write_whole(comparison.report, comparison_page(lineup).encode())
    return comparison
