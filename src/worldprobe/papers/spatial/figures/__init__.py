"""The report on the spatial study, a file for each group of sections."""

from worldprobe.papers.spatial.figures import contents, published, summary, view
from worldprobe.report.figures import StudyFigures

SPATIAL = StudyFigures(
    overview=summary.spatial_overview,
    contents=contents.spatial_contents,
    splits=contents.splits,
    procedures=contents.procedures,
    terms=contents.terms,
    pictures=contents.pictures,
    legend=view.LEGEND,
    citations=lambda run: [published.CITATION],
)
