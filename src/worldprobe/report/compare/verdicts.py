"""The runs' verdicts and effects: as one table, in words, and against size and training."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import pandas as pd

from worldprobe.report.blocks import Panel, Section, View
from worldprobe.report.charts import curves, dots
from worldprobe.report.compare.lineup import Entrant, Lineup
from worldprobe.report.facets import Facet, table, word_table
from worldprobe.report.rows import Mark
from worldprobe.report.styles import Scale, Series
from worldprobe.runs.files import readable

_FIGURES = ["comparator", "effect", "low", "high", "smallest"]


def _claims(lineup: Lineup) -> dict[str, str]:
    return {name: one["claim"] for entrant in lineup.entrants for name, one in entrant.run.record["verdicts"].items()}


def _verdict(entrant: Entrant, claim: str) -> dict[str, Any]:
    return entrant.run.record["verdicts"].get(claim, {"verdict": "not run"})


def effects_table(lineup: Lineup) -> pd.DataFrame:
    rows = []
    for entrant in lineup.entrants:
        record = entrant.run.record
        subject: dict[str, Any] = {"run": readable(str(entrant.run.path)), "label": entrant.label}
        subject |= {"model": record["model"]["name"] and readable(record["model"]["name"])}
        subject |= {"revision": record["model"].get("revision"), "seed": record["seed"]}
        subject |= {"parameters": entrant.parameters, "step": entrant.step}
        for claim in _claims(lineup):
            verdict = _verdict(entrant, claim)
            judged = {"claim": claim, "verdict": verdict["verdict"], "site": str(verdict.get("site", ""))}
            rows += [
                subject | judged | {name: one.get(name) for name in _FIGURES}
                for one in verdict.get("comparisons", [{}])
            ]
    return pd.DataFrame(rows).astype({"parameters": "Int64", "step": "Int64"} | dict.fromkeys(_FIGURES[1:], float))


def summary(lineup: Lineup) -> list[str]:
    count, groups = len(lineup.entrants), defaultdict(list)
    for claim in _claims(lineup):
        verdicts = {_verdict(entrant, claim)["verdict"] for entrant in lineup.entrants}
        agreed = f"Always {verdicts.pop()}" if len(verdicts) == 1 else None
        groups[agreed or "The runs differ on"].append(claim)
    lead = f"{count} runs of the {lineup.study} study are compared." if count > 1 else "Only one run can be shown."
    paragraphs = [" ".join([lead, *(f"{opening}: {', '.join(names)}." for opening, names in groups.items())])]
    return paragraphs + [f"Not compared: {path}. {reason}" for path, reason in lineup.left_out.items()]


def comparison_text(lineup: Lineup) -> str:
    grid = {one.label: {claim: _verdict(one, claim)["verdict"] for claim in _claims(lineup)} for one in lineup.entrants}
    return "\n\n".join([*summary(lineup), pd.DataFrame(grid).T.to_string()])


def _facets(lineup: Lineup, claim: str, place: Callable[[Entrant], Any]) -> list[Facet]:
    """One for each comparator. `place` gives a run's line."""
    lines: dict[tuple[str, float], dict[Any, dict[Series, Mark]]] = defaultdict(lambda: defaultdict(dict))
    for entrant in lineup.entrants:
        for one in _verdict(entrant, claim).get("comparisons", ()):
            if one["effect"] is not None and (at := place(entrant)) is not None:
                mark = Mark(round(one["effect"], 3), one["low"], one["high"])
                lines[one["comparator"], one["smallest"]][at][entrant.series] = mark
    return [Facet(f"Beyond {name}", Scale(3), dict(sorted(own.items())), least) for (name, least), own in lines.items()]


def verdicts_section(lineup: Lineup) -> Section:
    claims, entrants = _claims(lineup), lineup.entrants
    lines = [[one.label, *(_verdict(one, claim)["verdict"] for claim in claims)] for one in entrants]
    tables = [
        word_table("Verdicts", ["Run", *(claim.replace("_", " ") for claim in claims)], lines),
        word_table("The claims", ["Claim", "What it says"], list(claims.items())),
    ]
    bars = "Each bar ends at one-sided 99% bounds, and must lie beyond the dotted line for the claim to be supported."

    def views(draw: Callable[[list[Facet]], Any], place: Callable[[Entrant], Any], corner: str) -> list[View]:
        facets = {claim: _facets(lineup, claim, place) for claim in claims}
        return [View(draw(own), [table("The numbers", own, corner)], choice=claim) for claim, own in facets.items()]

    panels = [
        Panel("verdicts", "Verdicts by model", "Each run's own report has the evidence.", [View(tables=tables)]),
        Panel("effects", "Effects", bars, views(lambda facets: dots(facets, 2), lambda _: "Effect", "")),
    ]
    trends: list[tuple[str, str, Callable[[Entrant], Any], bool]] = [
        ("size", "Millions of parameters", lambda one: one.parameters and float(f"{one.parameters / 1e6:.3g}"), True),
        ("training", "Training step", attrgetter("step"), False),
    ]
    for name, across, place, log in trends:
        if len({place(entrant) for entrant in entrants} - {None}) > 1:
            shown = views(partial(curves, across=across, logarithmic=log), place, across)
            panels.append(Panel(f"by-{name}", f"Effects against {name}", bars, shown))
    opening = "An effect is a model's score less that of a comparator, such as its untrained twin."
    return Section(["claims-by-model"], "Verdicts and effects", opening, panels)
