"""Where the answer comes from: activation patching, by token and layer."""

from itertools import product

from worldprobe.papers.spatial.figures.view import SpatialView, facet
from worldprobe.report.blocks import Panel, Section, View
from worldprobe.report.charts import heatmaps
from worldprobe.report.facets import table
from worldprobe.report.rows import Rows
from worldprobe.report.styles import NUMBER, Scale

_CORRUPTIONS = {"relation": "Opposite relation", "roles": "Objects swapped"}


def _view(rows: Rows) -> View:
    effects = rows.where(metric="effect")
    gap = rows.where(metric="gap").mark()
    by_token = {name.capitalize(): effects.where(tokens=name).along("site") for name in effects.distinct("tokens")}
    grid = {name: {layer: own.mark() for layer, own in layers.items()} for name, layers in by_token.items()}
    facets = [facet(name, NUMBER, layers) for name, layers in by_token.items()]
    whole = facet("", NUMBER, {"Clean less corrupt, in nats": rows.where(metric="gap")})
    note = gap and (
        f"In all, the clean prompt makes its answer {NUMBER.value(gap)} nats likelier ({NUMBER.interval(gap)}). "
        "Where that is near 0, the model ignores this change, and there is nothing to trace."
    )
    values = [0, 1, *(row["value"] or 0 for row in effects)]
    scale = Scale(2, (min(values), max(values)))
    return View(
        heatmaps({"Nats regained": grid}, scale),
        [table("Nats regained", facets, "Layer"), table("The gap", [whole], aside=True)],
        note or "",
    )


def tracing_section(source: SpatialView) -> Section:
    views = [
        _view(own).at(choice=f"{change}: {role} object")
        for (variant, change), role in product(_CORRUPTIONS.items(), ("first", "second"))
        if (own := source.measured("trace", variant=variant, item=role))
    ]
    reading = "Choose the change, and the object that is asked about. A bright cell restores the answer."
    opening = (
        "The statement is changed so that the right answer turns into its opposite. Then one token's state at one "
        "layer is put back as it was, and the log-probability of the first answer is measured."
    )
    return Section(["trace"], "Where the answer comes from", opening, [Panel("trace", "Patching", reading, views)])
