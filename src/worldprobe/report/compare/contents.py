"""The comparison's page."""

from collections import defaultdict
from dataclasses import replace

from worldprobe.report.blocks import Contents, Panel, Section, View
from worldprobe.report.charts import curves
from worldprobe.report.compare.runs import RunSet
from worldprobe.report.compare.verdicts import summary, verdicts_section
from worldprobe.report.facets import Facet, table
from worldprobe.report.figures import figures_of
from worldprobe.report.page import render
from worldprobe.report.rows import Mark, Rows
from worldprobe.report.scores import METRICS
from worldprobe.report.styles import Scale, Series
from worldprobe.report.view import RunView, at_step
from worldprobe.store.folder import Run

_CHOICES = {"model": "The models", "untrained": "Their untrained twins"}


def _followed(run: Run) -> dict[str, dict[float, Rows]]:
    """For each scan, the ridge probes' rows by training step at the chosen site, or else by relative depth."""
    view, followed = RunView(run), dict[str, dict[float, Rows]]()
    for scan in view.scans():
        title = f"{METRICS.get(scan.metric, [scan.metric])[0]} for {scan.title}"
        rows = Rows(
            [row for row in scan.rows.where(item=scan.item, metric=scan.metric) if row["probe"] in ("ridge", None)]
        )
        if view.steps:
            chosen = scan.chosen.where(condition="model", probe="ridge", checkpoint=view.steps[-1]).distinct("site")
            own = Rows([row for row in rows if str(row["site"]) in chosen])
            followed[title] = {step: at_step(own, step) for step in view.steps}
        elif all(isinstance(site, int) for site in rows.distinct("site")):
            depth = run.record["model"].get("depth") or max(rows.distinct("site")) or 1
            followed[title] = {round(site / depth, 4): own for site, own in rows.along("site").items()}
    return followed


def _curves_section(runs: RunSet) -> Section:
    is_trained = runs.compared[0].run.measurements["checkpoint"].notna().any()
    across, views = "Training step" if is_trained else "Relative depth", []
    every = {member: _followed(member.run) for member in runs.compared}
    for condition, choice in _CHOICES.items():
        lines: dict[str, dict[float, dict[Series, Mark]]] = defaultdict(lambda: defaultdict(dict))
        for member, followed in every.items():
            series = replace(member.series, dash="solid" if condition == "model" else "dash")
            for title, curve in followed.items():
                for at, rows in curve.items():
                    if mark := rows.where(condition=condition).mark():
                        lines[title][at][series] = mark
        facets = [Facet(title, Scale(3), dict(sorted(own.items()))) for title, own in lines.items()]
        views.append(View(curves(facets, across), [table("The numbers", facets, across)], choice=choice))
    reading = "Each curve is one run, on its own test rows."
    opening = "Relative depth is a layer's number over the model's depth: 0 is the embeddings, and 1 the last block."
    if is_trained:
        opening = "These are ridge probes, at the site that each run's newest checkpoint chose."
    return Section(["curves"], f"By {across.lower()}", opening, [Panel("scores", "Scores", reading, views)])


def comparison_page(runs: RunSet) -> str:
    first = runs.compared[0].run
    method = {name.capitalize(): str(value) for name, value in figures_of(first).terms(first).items()}
    contents = Contents(
        f"The {runs.study} study, compared",
        [],
        [verdicts_section(runs), _curves_section(runs)],
        method,
        key=[member.series for member in runs.compared],
        question="Does the finding hold across models?",
        key_note="Each run keeps one colour and shape. Ribbons around curves are 95% intervals.",
        files_note="Every verdict and effect is in comparison.csv, beside this page.",
    )
    return render(contents, summary(runs), [], {})
