"""Whether the network moves as its world does: after an edit, after two histories, and along routes."""

from collections.abc import Mapping

from worldprobe.report.blocks import Panel, Section, View
from worldprobe.report.charts import curves
from worldprobe.report.facets import Facet, table
from worldprobe.report.legend import usual
from worldprobe.report.maps import map_view
from worldprobe.report.metrics import metric_of
from worldprobe.report.rows import Rows
from worldprobe.report.styles import BLUE, GREEN, INK, RED, SKY, Series
from worldprobe.report.view import RunView

Curves = Mapping[tuple[str, str], Series]
"""The look of each condition and variant."""

_AFTER_AN_EDIT: Curves = {
    ("model", "chosen"): usual("model", name="After the edit"),
    ("model", "own directions"): Series("After an edit of its own directions alone", SKY, "circle-open", "dot"),
    ("random", "chosen"): usual("random", name="After the best random edit"),
    ("unedited", "chosen"): usual("unedited", name="With no edit"),
}
_AFTER_TWO_HISTORIES: Curves = {
    ("model", "same truth"): Series("Histories that end with the same truth", BLUE, "circle"),
    ("model", "at random"): Series("Histories at random", RED, "cross", "dash"),
}
_ALONG_ROUTES: Curves = {
    ("model", "detours"): Series("On detours", BLUE, "circle"),
    ("model", "imagined"): Series("In open loop", BLUE, "circle"),
    ("model", "recorded"): Series("On recorded routes", GREEN, "diamond", "dot"),
    ("model", "nothing moves"): Series("If nothing moved", INK, "star", "dash"),
}


def _by_horizon(rows: Rows, looks: Curves, across: str, guide: float | None = None) -> View:
    if not (by_horizon := rows.along("horizon")):
        return View()
    lines = {
        horizon: {
            series: mark
            for (condition, variant), series in looks.items()
            if (mark := own.where(condition=condition, variant=variant).mark())
        }
        for horizon, own in by_horizon.items()
    }
    facets = [Facet(*metric_of(next(iter(by_horizon.values())).records[0]["metric"]), lines, guide)]
    shown = curves(facets, across)
    for plot in shown["plots"] if shown else ():
        plot["xaxis"] |= {"tick0": 0, "dtick": 1}
    return View(shown, [table("The numbers", facets, across, aside=True)])


def dynamics_section(run: RunView) -> Section:
    spliced, matched, driven = (run.newest(run.measured(experiment)) for experiment in ("splice", "match", "drive"))
    panels = []
    for target in (spliced + matched + driven).distinct("item"):
        panels += [
            Panel(
                f"map-{target}",
                f"The map of {target} that the network implies",
                "Each arrow is a move from one place. In the network's map it ends where the probe most often reads "
                "after that move. A move is missing there if the probe never read its start rightly.",
                map(map_view, run.newest(run.exhibit("maps", target=target))),
            ),
            Panel(
                f"splice-{target}",
                f"How long an edit of {target} lasts",
                "One example gets the value that another, its donor, has at one step, and then the donor's later "
                "inputs. At 100% its outputs fit the donor's truth as well as the donor's, and at 0% by chance.",
                [_by_horizon(spliced.where(item=target), _AFTER_AN_EDIT, "Steps after the edit", 1)],
            ),
            Panel(
                f"match-{target}",
                f"Whether {target} decides how a history goes on",
                "Two histories get the same later inputs. If they ended with one truth, their outputs should agree.",
                [_by_horizon(matched.where(item=target), _AFTER_TWO_HISTORIES, "Steps after the two histories")],
            ),
            Panel(
                f"drive-{target}",
                f"Following {target} along routes",
                "The frozen probe reads each step, and is scored against where the world would be.",
                [_by_horizon(driven.where(item=target), _ALONG_ROUTES, "Steps along the route")],
            ),
        ]
    opening = "A world model is a state, and a rule by which that state changes. These tests are about the rule."
    return Section(["dynamics", "splice", "match", "drive"], "Whether it moves with the world", opening, panels)
