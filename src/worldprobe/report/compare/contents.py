"""The comparison's page."""

from collections import defaultdict
from dataclasses import replace

from worldprobe.report.blocks import Contents, Panel, Section, View
from worldprobe.report.charts import curves
from worldprobe.report.compare.lineup import Lineup
from worldprobe.report.compare.verdicts import summary, verdicts_section
from worldprobe.report.facets import Facet, table
from worldprobe.report.page import render
from worldprobe.report.rows import Mark
from worldprobe.report.studies import reporter
from worldprobe.report.styles import Scale, Series

_CHOICES = {"model": "The models", "untrained": "Their untrained twins"}


def _curves_section(lineup: Lineup) -> Section:
    across, views = "Training step" if lineup.study == "agent" else "Relative depth", []
    every = {entrant: reporter(entrant.run).courses(entrant.run) for entrant in lineup.entrants}
    for condition, choice in _CHOICES.items():
        lines: dict[str, dict[float, dict[Series, Mark]]] = defaultdict(lambda: defaultdict(dict))
        for entrant, courses in every.items():
            series = replace(entrant.series, dash="solid" if condition == "model" else "dash")
            for title, course in courses.items():
                for at, rows in course.items():
                    if mark := rows.where(condition=condition).mark():
                        lines[title][at][series] = mark
        facets = [Facet(title, Scale(3), dict(sorted(own.items()))) for title, own in lines.items()]
        views.append(View(curves(facets, across), [table("The numbers", facets, across)], choice=choice))
    reading = "Each curve is one run, on its own test rows."
    opening = "Relative depth is a layer's number over the model's depth: 0 is the embeddings, and 1 the last block."
    if lineup.study == "agent":
        opening = "These are ridge probes on deter, the recurrent state, with its history."
    return Section(["curves"], f"By {across.lower()}", opening, [Panel("courses", "Scores", reading, views)])


def comparison_page(lineup: Lineup) -> str:
    first = lineup.entrants[0].run
    method = {name.capitalize(): str(value) for name, value in reporter(first).terms(first).items()}
    contents = Contents(
        "Does the finding hold across models?",
        f"The {lineup.study} study, compared",
        [],
        [entrant.series for entrant in lineup.entrants],
        [verdicts_section(lineup), _curves_section(lineup)],
        method,
        key_note="Each run keeps one colour and shape. Ribbons around curves are 95% intervals.",
        files_note="Every verdict and effect is in comparison.csv, beside this page.",
    )
    return render(contents, summary(lineup), [])
