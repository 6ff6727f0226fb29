"""What worldprobe's own studies add to the report. Any other study needs no entry here."""

from collections.abc import Callable, Sequence
from pkgutil import resolve_name
from typing import Any, NamedTuple

from worldprobe.report import examine, general
from worldprobe.report.blocks import Contents, Overview, View
from worldprobe.report.citations import Citation
from worldprobe.report.legend import Legend
from worldprobe.store.folder import Run


class StudyFigures(NamedTuple):
    """What one study gives the report. Each function reads a finished run, and each has a default for any run."""

    overview: Callable[[Run], Overview] = general.plain_overview
    contents: Callable[[Run], Contents] = general.plain_contents
    # The first sentences of the methods: what the data was, and how it was split.
    splits: Callable[[Run], str] = lambda run: "The rows were split for training, validation and testing."
    # Further sentences of the methods, on what was measured that no claim rests on.
    procedures: Callable[[Run], Sequence[str]] = lambda run: ()
    # Runs are compared if they share their terms, or else the key of their test rows.
    terms: Callable[[Run], dict[str, Any]] = lambda run: {"data": run.record.get("datasets")}
    test_rows: Callable[[Run], str | None] = lambda run: None
    # For each target that has one, a picture for the first screen. It replaces the target's scores by site.
    pictures: Callable[[Run], dict[str, View]] = lambda run: {}
    legend: Legend | None = None
    citations: Callable[[Run], Sequence[Citation]] = lambda run: ()


EXAMINE = StudyFigures(examine.examine_overview, examine.examine_contents, examine.splits, terms=examine.terms)

# For each name that a run's record may give as its study, where the `StudyFigures` are. A study's figures are built on
# this package, so they are imported only when a run of that study is opened.
FIGURES = {
    "agent": "worldprobe.papers.agent.figures:CRAFTER",
    "environment": "worldprobe.papers.agent.figures:ANY_ENVIRONMENT",
    "examine": "worldprobe.report.figures:EXAMINE",
    "policy": "worldprobe.report.policy:POLICY",
    "spatial": "worldprobe.papers.spatial.figures:SPATIAL",
    "table": "worldprobe.tables.figures:TABLE",
}


def figures_of(run: Run) -> StudyFigures:
    study = run.record["study"]
    return resolve_name(FIGURES[study]) if study in FIGURES else StudyFigures()
