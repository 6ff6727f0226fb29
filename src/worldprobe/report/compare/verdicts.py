"""The runs' verdicts and effects: as one table, in words, and against size and training."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import pandas as pd

from worldprobe.report.blocks import Cell, Figure, Line, Panel, Section, Table, View
from worldprobe.report.cards import Card
from worldprobe.report.charts import curves, labelled_dots
from worldprobe.report.compare.runs import ComparedRun, RunSet
from worldprobe.report.evidence import STANDINGS
from worldprobe.report.facets import Facet, series_of, table, word_table
from worldprobe.report.links import REPORT, link_to
from worldprobe.report.rows import Mark
from worldprobe.report.styles import THRESHOLD, Series
from worldprobe.store.files import readable

_ABOUT = ("run", "label", "model", "revision", "seed", "parameters", "step", "claim", "verdict", "site")
_FIGURES = ["comparator", "effect", "low", "high", "smallest"]


def _claims(runs: RunSet) -> dict[str, str]:
    return {name: one["claim"] for member in runs.compared for name, one in member.run.record["verdicts"].items()}


def _verdict(member: ComparedRun, claim: str) -> dict[str, Any]:
    return member.run.record["verdicts"].get(claim, {"verdict": "not run"})


def effects_table(runs: RunSet) -> pd.DataFrame:
    rows = []
    for member in runs.compared:
        record = member.run.record
        subject: dict[str, Any] = {"run": readable(str(member.run.path)), "label": member.label}
        subject |= {"model": record["model"]["name"] and readable(record["model"]["name"])}
        subject |= {"revision": record["model"].get("revision"), "seed": record["seed"]}
        subject |= {"parameters": member.parameters, "step": member.step}
        for claim in _claims(runs):
            verdict = _verdict(member, claim)
            judged = {"claim": claim, "verdict": verdict["verdict"], "site": str(verdict.get("site", ""))}
            rows += [
                subject | judged | {name: one.get(name) for name in _FIGURES}
                for one in verdict.get("comparisons", [{}])
            ]
    table = pd.DataFrame(rows, columns=[*_ABOUT, *_FIGURES])
    return table.astype({"parameters": "Int64", "step": "Int64"} | dict.fromkeys(_FIGURES[1:], float))


def summary(runs: RunSet) -> list[str]:
    count = len(runs.compared)
    groups = defaultdict(list)
    for claim in _claims(runs):
        verdicts = {_verdict(member, claim)["verdict"] for member in runs.compared}
        if len(verdicts) == 1:
            groups[f"Always {verdicts.pop()}"].append(claim)
        elif len(judged := verdicts - {"not run"}) == 1:
            groups[f"{judged.pop().capitalize()} wherever it was run"].append(claim)
        else:
            groups["The runs differ on"].append(claim)
    agreement = (f"{opening}: {', '.join(names)}." for opening, names in groups.items())
    lead = " ".join([f"{count} runs of the {runs.study} study are compared.", *agreement])
    paragraphs = [lead if count > 1 else "There is only one run to show, so nothing is compared."]
    for claim in _claims(runs):
        rules = {card.rule for member in runs.compared if (card := _card(member, claim)).leads}
        if len(rules) > 1:
            versions = " and ".join(map(str, sorted(rules)))
            paragraphs.append(f"{claim} was judged by versions {versions} of its rule. Run the older runs again.")
    return paragraphs + [f"Not compared: {path}. {reason}" for path, reason in runs.left_out.items()]


def comparison_text(runs: RunSet) -> str:
    grid = {one.label: {claim: _verdict(one, claim)["verdict"] for claim in _claims(runs)} for one in runs.compared}
    return "\n\n".join([*summary(runs), pd.DataFrame(grid).to_string()])


def _card(member: ComparedRun, claim: str) -> Card:
    return Card.of(claim, _verdict(member, claim))


def _facets(
    runs: RunSet, claim: str, place: Callable[[ComparedRun], Any], looks: Mapping[ComparedRun, Series]
) -> list[Facet]:
    """One for each comparator. `place` gives a run's line. A run with none of the `looks` shows its lead's standing."""
    lines: dict[str, dict[Any, dict[Series, Mark]]] = defaultdict(lambda: defaultdict(dict))
    facets: dict[str, Facet] = {}
    for member in runs.compared:
        for lead in _card(member, claim).leads:
            if lead.mark and (at := place(member)) is not None:
                title = f"The lead over {lead.name}, in {lead.noun}, must exceed {lead.threshold_text}"
                facets.setdefault(title, Facet(title, lead.scale, {}, lead.threshold, THRESHOLD))
                lines[title][at][looks.get(member, STANDINGS[lead.standing])] = lead.mark
    return [replace(facet, lines=dict(sorted(lines[title].items()))) for title, facet in facets.items()]


def _obstacles(runs: RunSet, claim: str) -> str:
    """A bar says nothing of a verdict that a failed check has left open."""
    found = {member.label: _card(member, claim).obstacle for member in runs.compared}
    return " ".join(f"{label} is inconclusive whatever its lead, since {why}." for label, why in found.items() if why)


def verdicts_table(runs: RunSet, folder: Path) -> Table:
    """Each run links to its report, from `folder`. A verdict is marked unless most runs share it."""
    claims = _claims(runs)
    lines = []
    counts = {claim: Counter(_verdict(one, claim)["verdict"] for one in runs.compared) for claim in claims}
    for member in runs.compared:
        verdicts = {claim: _verdict(member, claim)["verdict"] for claim in claims}
        cells = [Cell(one, differs=2 * counts[claim][one] <= len(runs.compared)) for claim, one in verdicts.items()]
        report = member.run.path / REPORT
        lines.append(Line(member.label, cells, link_to(report, folder) if report.exists() else ""))
    return Table("Verdicts", [claim.replace("_", " ") for claim in claims], {"": lines}, "Run", words=True)


def verdicts_section(runs: RunSet, folder: Path) -> Section:
    claims = _claims(runs)
    compared = runs.compared
    tables = [
        verdicts_table(runs, folder),
        word_table("The claims", ["Claim", "What it says"], list(claims.items())),
    ]
    bars = "Each bar ends at one-sided 99% bounds, and must lie beyond the threshold for the claim to be supported."

    def view(claim: str, shown: Figure | None, facets: list[Facet], corner: str) -> View:
        return View(shown, [table("The numbers", facets, corner)], _obstacles(runs, claim), choice=claim)

    def effects(claim: str) -> View:
        facets = _facets(runs, claim, lambda one: f"{one.label}: {_card(one, claim).verdict}", {})
        return view(claim, labelled_dots(facets, key=series_of(facets)), facets, "Run")

    reading = "A run's name opens its own report. A verdict is marked ≠ unless most of the runs share it."
    panels = [
        Panel("verdicts", "Verdicts by model", reading, [View(tables=tables)]),
        Panel("effects", "Effects", bars, map(effects, claims)),
    ]
    trends: list[tuple[str, str, Callable[[ComparedRun], Any], bool]] = [
        ("size", "Millions of parameters", lambda one: one.parameters and float(f"{one.parameters / 1e6:.3g}"), True),
        ("training", "Training step", attrgetter("step"), False),
    ]
    for name, across, place, log in trends:
        if len({place(member) for member in compared} - {None}) > 1:
            looks = runs.over_training() if name == "training" else {member: member.series for member in compared}
            by_claim = {claim: _facets(runs, claim, place, looks) for claim in claims}
            shown = [view(claim, curves(own, across, logarithmic=log), own, across) for claim, own in by_claim.items()]
            panels.append(Panel(f"by-{name}", f"Effects against {name}", bars, shown))
    opening = "An effect is a model's score less that of a comparator, such as the same network untrained."
    return Section(["claims-by-model"], "Verdicts and effects", opening, panels)
