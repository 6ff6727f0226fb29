"""What worldprobe's own studies add to the report. Any other study needs no entry here."""

from collections.abc import Callable
from typing import Any, NamedTuple

from worldprobe.report import examine
from worldprobe.report.agent import contents as agent
from worldprobe.report.agent import view as agent_view
from worldprobe.report.agent.summary import agent_summary
from worldprobe.report.blocks import Contents
from worldprobe.report.general import plain_contents, plain_summary
from worldprobe.report.legend import Legend
from worldprobe.report.spatial import contents as spatial
from worldprobe.report.spatial import view as spatial_view
from worldprobe.report.spatial.summary import spatial_summary
from worldprobe.report.table import contents as table
from worldprobe.report.table.summary import table_summary
from worldprobe.store.folder import Run


class StudyFigures(NamedTuple):
    summary: Callable[[Run], list[str]] = plain_summary  # Paragraphs. The first answers the study's question.
    contents: Callable[[Run], Contents] = plain_contents
    # Runs are compared if they share their terms, or else the key of their test rows.
    terms: Callable[[Run], dict[str, Any]] = lambda run: {"data": run.record.get("datasets")}
    test_rows: Callable[[Run], str | None] = lambda run: None
    legend: Legend | None = None


FIGURES = {
    "spatial": StudyFigures(spatial_summary, spatial.spatial_contents, spatial.terms, legend=spatial_view.LEGEND),
    "agent": StudyFigures(agent_summary, agent.agent_contents, agent.terms, legend=agent_view.LEGEND),
    "examine": StudyFigures(examine.examine_summary, examine.examine_contents, examine.terms),
    "table": StudyFigures(table_summary, table.table_contents, table.terms, table.test_rows),
}


def figures_of(run: Run) -> StudyFigures:
    return FIGURES.get(run.record["study"], StudyFigures())
