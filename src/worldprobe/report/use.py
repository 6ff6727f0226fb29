"""Where each target is used: what erasing it costs, and whether the outputs follow a swap."""

from functools import partial

from worldprobe.report.blocks import Panel, Section, View
from worldprobe.report.charts import curves, dots
from worldprobe.report.facets import table
from worldprobe.report.legend import Legend
from worldprobe.report.metrics import metric_of
from worldprobe.report.positions import held_rows, position_after, position_name
from worldprobe.report.rows import Rows
from worldprobe.report.styles import SHARE
from worldprobe.report.view import RunView, ScanRows, site_name

_AT_THE_CHOSEN_SITE = (
    "share_lost",
    "share_followed",
    "donor_preference",
    "interchange_accuracy",
    "loss",
    "state_distance",
)
_SWAPPED_LOSS = "The loss against the donor's truth"
_CHOSEN_FOR_A_SWAP = "the place, and the best random edit"
_CHOSEN_FOR_A_SUBSPACE = "the site, the rank, and the best random subspace"


def _at_each_position(run: RunView, scan: ScanRows, legend: Legend) -> list[View]:
    """Returns a view for each position of the texts. The position at which the target is judged comes first."""
    held = run.newest(scan.rows).where(item=scan.item, metric=scan.metric, condition="model", probe="ridge")
    used = run.newest(run.rows).where(variant="by site", item=scan.item)
    if not held.distinct("position"):
        return [_by_site(run, scan, legend, held, used)] if used else []
    elsewhere = held_rows(run, scan).where(condition="model")
    return [
        _by_site(
            run, scan, legend, held.where(position=at) or elsewhere.where(position=at), used.where(position=at)
        ).at(choice=f"At {position_name(at)}")
        for at in dict.fromkeys([*held.distinct("position"), *used.distinct("position")])
        if used.where(position=at)
    ]


def _by_site(run: RunView, scan: ScanRows, legend: Legend, held: Rows, used: Rows) -> View:
    title, scale = metric_of(scan.metric)
    parts = [(f"Held: the probe's {title if title == 'R²' else title.lower()}", scale, held)]
    parts.append((*metric_of("share_lost"), used.where(metric="share_lost")))
    # An erasure can lose many times the lead, and on one axis with it a swap's share could not be read.
    parts.append((metric_of("share_followed")[0], SHARE, used.where(metric="share_followed")))
    sites = (held + used).distinct("site")
    facets = [
        legend.facet(title, scale, {site: rows.where(site=site) for site in sites}) for title, scale, rows in parts
    ]
    numbered = all(isinstance(site, int) for site in sites)
    records = run.newest(run.exhibit("judged", target=scan.item))
    judged = dict.fromkeys(site_name(site) for record in records for site in record["sites"])
    note = "Each site is edited alone here, and the random controls are typical ones."
    if 0 < len(judged) < len(sites):
        note += f" Only sites that read it at least half as well as the best count for a verdict: {', '.join(judged)}."
    shown = curves(facets, "Layer", layers=True) if numbered else dots(facets)
    return View(shown, [table("The numbers", facets, "Layer" if numbered else "Site")], note)


def _chosen(legend: Legend, loss_title: str, chosen: str, rows: Rows) -> View:
    model = rows.where(condition="model").records[0]
    step = "" if model.get("steps") is None else f", step {model['steps']}"
    position = position_after(model["site"], ", at", model.get("position"))
    place = f"{site_name(model['site'])}{step}{position}, rank {model['dimensions']}"
    titles = {metric: metric_of(metric) for metric in _AT_THE_CHOSEN_SITE}
    titles["loss"] = (loss_title, titles["loss"][1])
    facets = [
        legend.facet(title, scale, {place: rows.where(metric=metric)}) for metric, (title, scale) in titles.items()
    ]
    note = f"Validation examples chose {chosen}."
    if rows.where(metric="state_distance"):
        note += " A random edit pushes as hard, but the states move further where the network carries a push on."
    return View(dots(facets, 2), [table("The numbers", facets)], note)


def use_section(run: RunView, legend: Legend) -> Section:
    panels = []
    for number, scan in enumerate(run.scans(), start=1):
        erased, swapped = (run.measured(name, variant="chosen", item=scan.item) for name in ("erase", "swap"))
        learned = run.measured("swap", variant="learned", item=scan.item)
        # The search goes from position to position, and ends at the one where it succeeds.
        learned = learned.where(position=learned.distinct("position")[-1]) if learned.distinct("position") else learned
        panels += [
            Panel(
                f"use-{number}",
                f"Where {scan.title} is held, and where it is used",
                "A site can hold a target that nothing downstream reads.",
                _at_each_position(run, scan, legend),
            ),
            Panel(
                f"erase-{number}",
                f"Erasing {scan.title}",
                "The states lose what goes with the target, while any other targets are held fixed.",
                run.by_step(erased, partial(_chosen, legend, "The loss", "the place, and the worst random edit")),
            ),
            Panel(
                f"swap-{number}",
                f"Swapping {scan.title}",
                "The state of one example is moved as far as its target differs from that of another, its donor.",
                run.by_step(swapped, partial(_chosen, legend, _SWAPPED_LOSS, _CHOSEN_FOR_A_SWAP)),
            ),
            Panel(
                f"subspace-{number}",
                f"Swapping {scan.title} in a learned subspace",
                "The outputs did not clearly follow the plain swap, and may follow a site's whole state.",
                run.by_step(learned, partial(_chosen, legend, _SWAPPED_LOSS, _CHOSEN_FOR_A_SUBSPACE)),
            ),
        ]
    opening = "The activations are changed while the network runs, and a loss says what that does to its outputs."
    return Section(["use", "erase", "swap"], "Whether it is used", opening, panels)
