"""The report on the table study."""

from worldprobe.report.figures import StudyFigures
from worldprobe.tables.figures import contents, summary

TABLE = StudyFigures(
    overview=summary.table_overview,
    contents=contents.table_contents,
    splits=contents.splits,
    terms=contents.terms,
    test_rows=contents.test_rows,
    pictures=contents.pictures,
    citations=lambda run: [contents.CITATION],
)
