"""The comparison's page."""

from collections import defaultdict
from dataclasses import replace
from itertools import product
from pathlib import Path

from worldprobe.report.blocks import Contents, Overview, Panel, Section, View
from worldprobe.report.charts import curves
from worldprobe.report.compare.runs import ComparedRun, RunSet
from worldprobe.report.compare.verdicts import effects_table, summary, verdicts_section
from worldprobe.report.facets import Facet, table
from worldprobe.report.figures import figures_of
from worldprobe.report.metrics import metric_of
from worldprobe.report.page import render
from worldprobe.report.rows import Mark, Rows
from worldprobe.report.styles import Scale, Series
from worldprobe.report.view import Controls, RunView, at_step
from worldprobe.store.folder import CONTROLS
from worldprobe.store.spreadsheets import csv_bytes


def _followed(member: ComparedRun, by_training: bool) -> dict[str, dict[float, Rows]]:
    """For each scan, the ridge probes' rows by training step at the chosen site, or else by relative depth."""
    view = RunView(member.run)
    followed = dict[str, dict[float, Rows]]()
    for scan in view.scans():
        title = f"{metric_of(scan.metric)[0]} for {scan.title}"
        rows = Rows(
            [row for row in scan.rows.where(item=scan.item, metric=scan.metric) if row["probe"] in ("ridge", None)]
        )
        if len(view.steps) > 1 and by_training:
            chosen = scan.chosen.where(condition="model", probe="ridge", checkpoint=view.steps[-1]).distinct("site")
            own = Rows([row for row in rows if str(row["site"]) in chosen])
            followed[title] = {step: at_step(own, step) for step in view.steps}
        elif by_training and member.step is not None:
            followed[title] = {member.step: replace(scan, rows=rows).at_chosen_sites}
        elif not by_training and len(view.steps) < 2 and all(isinstance(site, int) for site in rows.distinct("site")):
            depth = member.run.record["model"].get("depth") or max(rows.distinct("site")) or 1
            followed[title] = {round(site / depth, 4): own for site, own in rows.along("site").items()}
    return followed


def _curves_section(runs: RunSet, by_training: bool) -> Section:
    across = "Training step" if by_training else "Relative depth"
    views = []
    every = {member: _followed(member, by_training) for member in runs.compared}
    looks = runs.over_training() if by_training else {member: member.series for member in runs.compared}
    models = {member: ["model"] for member in runs.compared}
    twins = {member: Controls(member.run.record[CONTROLS]).with_role("twin")[:1] for member in runs.compared}
    for choice, dash, conditions in [("The models", "solid", models), ("The same, untrained", "dash", twins)]:
        lines: dict[str, dict[float, dict[Series, Mark]]] = defaultdict(lambda: defaultdict(dict))
        for member, followed in every.items():
            series = replace(looks[member], dash=dash)
            for condition, (title, curve) in product(conditions[member], followed.items()):
                for at, rows in curve.items():
                    if mark := rows.where(condition=condition).mark():
                        lines[title][at][series] = mark
        facets = [Facet(title, Scale(3), dict(sorted(own.items()))) for title, own in lines.items()]
        views.append(View(curves(facets, across), [table("The numbers", facets, across)], choice=choice))
    if by_training:
        opening = "These are ridge probes, at the site that each run, or its newest checkpoint, chose."
        return Section(
            ["training"], "By training step", opening, [Panel("trained", "Scores", "Each is on test rows.", views)]
        )
    opening = "Relative depth is a layer's number over the model's depth: 0 is the embeddings, and 1 the last block."
    reading = "Each curve is one run, on its own test rows."
    return Section(["curves"], "By relative depth", opening, [Panel("scores", "Scores", reading, views)])


def comparison_page(runs: RunSet, folder: Path) -> str:
    first = runs.compared[0].run
    method = {name.capitalize(): str(value) for name, value in figures_of(first).terms(first).items()}
    has_steps = first.measurements["checkpoint"].notna().any() or len({one.step for one in runs.compared} - {None}) > 1
    contents = Contents(
        f"The {runs.study} study, compared",
        [],
        [
            verdicts_section(runs, folder),
            *([_curves_section(runs, True)] if has_steps else []),
            _curves_section(runs, False),
        ],
        method,
        key=[member.series for member in runs.compared],
        question="Does the finding hold across models?",
        key_note="Each run keeps one colour and shape. Ribbons around curves are 95% intervals.",
        files={"comparison.csv": csv_bytes(effects_table(runs))},
    )
    return render(contents, Overview(summary(runs)))
