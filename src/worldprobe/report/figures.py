"""What worldprobe's own studies add to the report. Any other study needs no entry here."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from worldprobe.report import examine, general
from worldprobe.report.agent import contents as agent
from worldprobe.report.agent import paper as agent_paper
from worldprobe.report.agent import view as agent_view
from worldprobe.report.agent.summary import agent_overview
from worldprobe.report.blocks import Contents, Overview, View
from worldprobe.report.legend import Legend
from worldprobe.report.spatial import contents as spatial
from worldprobe.report.spatial import published
from worldprobe.report.spatial import view as spatial_view
from worldprobe.report.spatial.summary import spatial_overview
from worldprobe.report.table import contents as table
from worldprobe.report.table.summary import table_overview
from worldprobe.store.folder import Run


class StudyFigures(NamedTuple):
    overview: Callable[[Run], Overview] = general.plain_overview
    contents: Callable[[Run], Contents] = general.plain_contents
    # A sentence for the paragraph of methods.
    splits: Callable[[Run], str] = lambda run: "The rows were split for training, validation and testing."
    # Runs are compared if they share their terms, or else the key of their test rows.
    terms: Callable[[Run], dict[str, Any]] = lambda run: {"data": run.record.get("datasets")}
    test_rows: Callable[[Run], str | None] = lambda run: None
    # By target, for the first screen, in place of its scores by site.
    pictures: Callable[[Run], dict[str, View]] = lambda run: {}
    legend: Legend | None = None
    citations: Sequence[str] = ()


FIGURES = {
    "spatial": StudyFigures(
        spatial_overview,
        spatial.spatial_contents,
        spatial.splits,
        spatial.terms,
        pictures=spatial.pictures,
        legend=spatial_view.LEGEND,
        citations=[published.CITATION],
    ),
    "agent": StudyFigures(
        agent_overview,
        agent.agent_contents,
        agent.splits,
        agent.terms,
        legend=agent_view.LEGEND,
        citations=[agent_paper.CITATION, agent.DREAMER],
    ),
    "environment": StudyFigures(
        agent_overview, agent.environment_contents, agent.splits, agent.terms, citations=[agent.DREAMER]
    ),
    "examine": StudyFigures(examine.examine_overview, examine.examine_contents, examine.splits, examine.terms),
    "table": StudyFigures(
        table_overview,
        table.table_contents,
        table.splits,
        table.terms,
        table.test_rows,
        table.pictures,
        citations=[table.CITATION],
    ),
}


def figures_of(run: Run) -> StudyFigures:
    return FIGURES.get(run.record["study"], StudyFigures())
