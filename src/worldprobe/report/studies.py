"""Which code reports on which kind of run."""

from collections.abc import Callable
from typing import Any, NamedTuple

from worldprobe.errors import InputError
from worldprobe.report.agent.contents import agent_contents
from worldprobe.report.agent.summary import agent_summary
from worldprobe.report.blocks import Contents
from worldprobe.report.compare import courses
from worldprobe.report.compare.courses import Courses
from worldprobe.report.spatial.contents import spatial_contents
from worldprobe.report.spatial.summary import spatial_summary
from worldprobe.report.table.contents import table_contents
from worldprobe.report.table.summary import table_summary
from worldprobe.runs.folder import Run


class Reporter(NamedTuple):
    summary: Callable[[Run], list[str]]  # Paragraphs. The first answers the study's question.
    contents: Callable[[Run], Contents]
    terms: Callable[[Run], dict[str, Any]]  # What runs must share to be compared.
    courses: Callable[[Run], Courses]


_REPORTERS = {
    "spatial": Reporter(spatial_summary, spatial_contents, courses.spatial_terms, courses.spatial_courses),
    "agent": Reporter(agent_summary, agent_contents, courses.agent_terms, courses.agent_courses),
    "table": Reporter(table_summary, table_contents, courses.table_terms, courses.table_courses),
}


def reporter(run: Run) -> Reporter:
    study = run.record.get("study")
    if study not in _REPORTERS:
        raise InputError(f"{run.path} holds a study of kind {study!r}, which has no report here. Upgrade worldprobe.")
    return _REPORTERS[study]
