"""The neurons that lie closest to each probe's direction."""

from worldprobe.report.blocks import Panel, Section, View
from worldprobe.report.charts import dots
from worldprobe.report.facets import table
from worldprobe.report.legend import Legend
from worldprobe.report.styles import Scale
from worldprobe.report.view import RunView, site_name


def neurons_section(source: RunView) -> Section:
    rows = source.rows.where(experiment="neurons", probe=None)
    views = []
    for item in rows.distinct("item"):
        own = rows.where(item=item)
        null = own.where(
            condition="shuffled", source=next(iter(own.where(condition="shuffled").distinct("source")), None)
        )
        lines = {
            name: own.where(condition="model", source=name) for name in own.where(condition="model").distinct("source")
        }
        lines["The closest, for shuffled labels"] = null
        legend = Legend.of(own, source.controls)
        facets = [
            legend.facet(title, Scale(3), {name: each.where(metric=metric) for name, each in lines.items()}, 0)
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
