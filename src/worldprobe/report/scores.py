"""Each scan's scores by site, beside the controls."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial

from worldprobe.report.blocks import Panel, Section, View
from worldprobe.report.charts import curves, dots
from worldprobe.report.facets import Facet, series_of, table
from worldprobe.report.legend import Legend
from worldprobe.report.metrics import OF_PROBES, metric_of
from worldprobe.report.rows import Rows
from worldprobe.report.styles import CHANCE, Scale, Series, distinct_series
from worldprobe.report.view import Controls, RunView, ScanRows, site_name

_MOST_PLOTS = 4


def _metrics(scan: ScanRows, rows: Rows) -> Iterator[tuple[str, Scale, Rows, float | None]]:
    """Yields each metric's title, scale, rows and level of chance. The metric that the claims rest on is first."""
    for metric in dict.fromkeys([scan.metric, *OF_PROBES]):
        if own := rows.where(metric=metric):
            title, scale = metric_of(metric)
            if metric == "mae":
                largest = max(row["value"] or 0 for row in own) or 1
                scale = Scale(max(0, 2 - math.floor(math.log10(largest))))
            yield title, scale, own, scan.chance if metric == scan.metric else None


def _spanning(facet: Facet, layered: Collection[Series]) -> Facet:
    """Draws a control that has no layers, such as the embeddings, as a level line across all the layers."""
    ends = (min(facet.lines), max(facet.lines))
    level = {one: mark for one in series_of([facet]) if one not in layered for mark in facet.marks(one).values()}
    lines = {at: {one: mark for one, mark in marks.items() if one not in level} for at, marks in facet.lines.items()}
    return replace(facet, lines={at: marks | level if at in ends else marks for at, marks in lines.items()})


def every_site(scan: ScanRows, legend: Legend, rows: Rows, most_plots: int = _MOST_PLOTS) -> View:
    sites = rows.distinct("site")
    numbered = all(isinstance(site, int) for site in sites)
    sites = sorted(sites) if numbered else sites
    facets = [
        legend.facet(title, scale, {at: own.where(site=at) for at in sites}, guide, CHANCE)
        for title, scale, own, guide in _metrics(scan, rows.where(item=scan.item))
    ]
    drawn = [facet for facet in facets if facet.lines][:most_plots]
    of_layers = [
        row
        for name in rows.distinct("condition")
        if len((own := rows.where(condition=name)).distinct("site")) > 1
        for row in own
    ]
    layered = legend.key(Rows(of_layers))
    figure = (
        curves([_spanning(facet, layered) for facet in drawn], "Layer", layers=True) if numbered else dots(drawn, 2)
    )
    return View(figure, [table("The numbers", facets, "Layer" if numbered else "Site")], "Each score is on test rows.")


def _chosen_sites(scan: ScanRows, legend: Legend, controls: Controls, rows: Rows) -> View:
    items = {scan.item: scan.title.capitalize() if scan.item == "all" else scan.item} | {at: at for at in scan.columns}
    facets = [
        legend.facet(title, scale, own.each("item", items), guide, CHANCE)
        for title, scale, own, guide in _metrics(scan, Rows([row for row in rows if row["item"] in items]))
    ]
    chosen = [
        f"{series.name}: {site_name(rows.records[0]['site'])}"
        for series, rows in legend.grouped(rows.where(item=scan.item)).items()
        if controls.has_sites(rows.records[0]["condition"])
    ]
    return View(dots(facets, 2), [table("The numbers", facets)], f"Chosen on validation rows. {'. '.join(chosen)}.")


def _across_training(scan: ScanRows) -> View:
    rows = scan.rows.where(item=scan.item, condition="model", probe="ridge")
    sites = rows.distinct("site")
    legend = Legend(dict(zip(sites, distinct_series(map(site_name, sites)), strict=True)), {})
    by_site = Rows([row | {"condition": row["site"]} for row in rows])
    facets = [legend.facet(title, scale, own.along("checkpoint")) for title, scale, own, _ in _metrics(scan, by_site)]
    return View(curves(facets, "Training step"), [table("The numbers", facets, "Training step")], choice="In training")


def scores_section(run: RunView, legend: Legend) -> Section:
    panels = []
    for number, scan in enumerate(run.scans(), start=1):
        views = run.by_step(scan.rows, partial(every_site, scan, legend), "At every site")
        views += run.by_step(
            scan.at_chosen_sites, partial(_chosen_sites, scan, legend, run.controls), "At the chosen site"
        )
        views += [_across_training(scan)] if len(run.steps) > 1 else []
        reading = "A score means little where a control matches it."
        panels.append(Panel(f"scores-{number}", f"Reading {scan.title}", reading, views))
    opening = (
        "At each site, a probe learns the target from the activations of the training rows. Validation rows choose "
        "its penalty and the best site, and it is scored on rows that it never saw."
    )
    return Section(["scores"], "Scores by site", opening, panels)
