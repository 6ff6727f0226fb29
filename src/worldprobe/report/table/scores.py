"""How well each target is read, at every layer and at the chosen one."""

import math
from typing import Any

from worldprobe.report.blocks import Panel, Section, View
from worldprobe.report.charts import curves, dots
from worldprobe.report.facets import Facet, table
from worldprobe.report.rows import Rows
from worldprobe.report.styles import SHARE, Scale
from worldprobe.report.table.source import PROBES, Source, facet, site_name

_FINE = Scale(3)
_METRICS = {
    "accuracy": ("Accuracy", SHARE),
    "skill": ("Skill: R² about the training mean", _FINE),
    "r2": ("R²", _FINE),
    "spearman": ("Rank correlation", _FINE),
    "km": ("Mean error, in kilometres", Scale(0)),
    "median_km": ("Median error, in kilometres", Scale(0)),
    "mae": ("Mean absolute error", _FINE),
}
_UNITS = {"date": ", in years", "place": ", in degrees"}


def _metrics(target: dict[str, Any], rows: Rows) -> list[tuple[str, Scale, Rows]]:
    found = []
    for metric, (title, scale) in _METRICS.items():
        if own := rows.where(metric=metric):
            if metric == "mae":
                largest = max(one["value"] for one in own) or 1
                title, scale = (
                    title + _UNITS.get(target["kind"], ""),
                    Scale(max(0, 2 - math.floor(math.log10(largest)))),
                )
            found.append((title, scale, own))
    return found


def _by_layer(source: Source, target: dict[str, Any]) -> View:
    facets = []
    for title, scale, rows in _metrics(target, source.decoded.where(item=target["name"])):
        # The embeddings belong to no one layer, so their line spans them all.
        flat, layered = rows.where(condition="embeddings"), Rows([r for r in rows if r["condition"] != "embeddings"])
        ends = (source.sites[0], source.sites[-1])
        lines = {site: layered.where(site=str(site)) + (flat if site in ends else Rows([])) for site in source.sites}
        facets.append(facet(title, scale, lines))
    numbered = isinstance(source.sites[0], int)
    figure = curves(facets[:4], "Layer", layers=True) if numbered else dots(facets[:4], 2)
    return View(figure, [table("The numbers", facets, "Layer" if numbered else "Site")], choice=target["name"])


def _at_chosen(source: Source, target: dict[str, Any]) -> View:
    items, rows = dict.fromkeys([target["name"], *target["columns"]]), source.at_chosen_sites(target["name"])
    own = Rows([row for row in rows if row["item"] in items])
    facets: list[Facet] = [
        facet(title, scale, {item: each.where(item=item) for item in items})
        for title, scale, each in _metrics(target, own)
    ]
    chosen = [
        f"{PROBES[probe].name}: {site_name(site)}"
        for probe, site in source.chosen_sites(target["name"]).items()
        if probe[0] != "embeddings"
    ]
    note = f"Chosen on validation rows. {'. '.join(chosen)}."
    return View(dots(facets, 2), [table("The numbers", facets)], note, choice=target["name"])


def scores_section(source: Source) -> Section:
    panels = [
        Panel(
            "layers",
            "At every layer",
            "Each score is on the test rows; the gap between the model and its controls is what training added.",
            [_by_layer(source, target) for target in source.targets if len(source.sites) > 1],
        ),
        Panel(
            "chosen",
            "At each probe's best layer",
            "The verdicts rest on these scores.",
            [_at_chosen(source, target) for target in source.targets],
        ),
    ]
    opening = (
        "A probe learns each target from the activations of the training rows, and is scored on rows that it never "
        "saw. This is the method of Gurnee and Tegmark, “Language Models Represent Space and Time”."
    )
    return Section(["decode"], "Reading the targets", opening, panels)


def neurons_section(source: Source) -> Section:
    rows, views = source.rows.where(experiment="neurons", probe=None), []
    for item in rows.distinct("item"):
        own = Rows([row | {"probe": "ridge"} for row in rows.where(item=item)])
        null = own.where(
            condition="shuffled", source=next(iter(own.where(condition="shuffled").distinct("source")), None)
        )
        lines = {
            name: own.where(condition="model", source=name) for name in own.where(condition="model").distinct("source")
        }
        lines["The closest, for shuffled labels"] = null
        facets = [
            facet(title, _FINE, {name: each.where(metric=metric) for name, each in lines.items()}, 0)
            for metric, title in [("cosine", "Cosine with the direction"), ("spearman", "Rank correlation, alone")]
        ]
        note = f"The direction is the ridge probe's at {site_name(own.records[0]['site'])}."
        views.append(View(dots(facets, 2), [table("The numbers", facets)], note, choice=item))
    reading = (
        "Among many neurons some lie near any direction, so compare with the one for shuffled labels. The rank "
        "correlation is that of the test rows' states along the neuron's weights, turned to face the direction."
    )
    opening = (
        "A direction that the network itself reads or writes should lie near the weights of some of its MLP neurons."
        if source.record["settings"]["model"]
        else "Only activations were given, so the neurons are their own units, ranked by their weights in the probe."
    )
    return Section(["neurons"], "Single neurons", opening, [Panel("closest", "The closest neurons", reading, views)])
