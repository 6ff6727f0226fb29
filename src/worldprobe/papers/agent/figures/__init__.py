"""The agent study's report."""

from worldprobe.papers.agent.figures import contents, summary, view
from worldprobe.report.figures import StudyFigures

CRAFTER = StudyFigures(
    overview=summary.agent_overview,
    contents=contents.agent_contents,
    splits=contents.splits,
    procedures=contents.procedures,
    terms=contents.terms,
    legend=view.LEGEND,
    citations=contents.citations,
)
ANY_ENVIRONMENT = StudyFigures(
    overview=summary.agent_overview,
    contents=contents.environment_contents,
    splits=contents.splits,
    procedures=contents.procedures,
    terms=contents.terms,
    citations=contents.citations,
)
