"""The agent study's report."""

from worldprobe.papers.agent.figures import contents, paper, summary, view
from worldprobe.report.figures import StudyFigures

CRAFTER = StudyFigures(
    overview=summary.agent_overview,
    contents=contents.agent_contents,
    splits=contents.splits,
    terms=contents.terms,
    legend=view.LEGEND,
    citations=[paper.CITATION, contents.DREAMER],
)
ANY_ENVIRONMENT = StudyFigures(
    overview=summary.agent_overview,
    contents=contents.environment_contents,
    splits=contents.splits,
    terms=contents.terms,
    citations=[contents.DREAMER],
)
