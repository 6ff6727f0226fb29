"""One picture of what a run found: each target's score from site to site, beside the controls."""

from worldprobe.report.answers import RunFacts
from worldprobe.report.blocks import Figure, Panel, View
from worldprobe.report.charts import labelled_dots
from worldprobe.report.facets import Facet
from worldprobe.report.legend import Legend
from worldprobe.report.metrics import metric_of
from worldprobe.report.prose import sentence_case
from worldprobe.report.rows import Rows
from worldprobe.report.scores import every_site
from worldprobe.report.styles import CHANCE
from worldprobe.report.view import RunView, ScanRows

_MOST_SITES = 6


def _named_sites(view: RunView, scan: ScanRows, legend: Legend, rows: Rows) -> View:
    own = [row for row in rows.where(condition="model") if row["value"] is not None]
    chosen = scan.chosen.where(condition="model").distinct("site")
    best = sorted(own, key=lambda row: (str(row["site"]) not in chosen, -row["value"]))[:_MOST_SITES]
    lines = {f"At {row['site']}": Rows([row]) for row in own if row in best}
    for row in sorted(RunFacts(view).chosen(scan), key=lambda row: row["value"]):
        if name := view.controls.rival(row["condition"]):
            lines[sentence_case(name)] = Rows([row])
    facet: Facet = legend.facet(*metric_of(scan.metric), lines, scan.chance, CHANCE)
    note = f"These are the best {_MOST_SITES} of {len(own)} sites. " if len(own) > _MOST_SITES else ""
    return View(
        labelled_dots([facet], 1, with_intervals=False), note=f"{note}Validation rows chose the site of each control."
    )


def scores_picture(view: RunView, scan: ScanRows, legend: Legend) -> View:
    rows = view.newest(scan.rows).where(item=scan.item, metric=scan.metric)
    rows = Rows([row for row in rows if row["probe"] in ("ridge", None)])
    if not all(isinstance(site, int) for site in rows.distinct("site")):
        return _named_sites(view, scan, legend, rows)
    rivals = [row for row in rows if row["condition"] == "model" or view.controls.rival(row["condition"])]
    figure: Figure | None = every_site(scan, legend, Rows(rivals), 1).figure
    # No layer is chosen for it, so none is ruled.
    return View(figure and figure | {"plots": [plot | {"layers": False} for plot in figure["plots"]]})


def finding_panel(view: RunView, legend: Legend, own: dict[str, View]) -> Panel:
    """`own` has the pictures that the study draws itself, by target, and these come first."""
    views = own | {scan.title: scores_picture(view, scan, legend) for scan in view.scans() if scan.title not in own}
    reading = "A result means little where a control matches it."
    return Panel("finding", "What the probe reads", reading, [one.at(choice=name) for name, one in views.items()])
