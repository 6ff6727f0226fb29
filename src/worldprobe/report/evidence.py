"""A figure for each claim, of the very numbers that its verdict gives."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from worldprobe.report.blocks import Panel, Section, View
from worldprobe.report.cards import SET_ASIDE, Card, Criterion, Quoted
from worldprobe.report.charts import curves, labelled_dots
from worldprobe.report.facets import Facet, series_of, word_table
from worldprobe.report.legend import Legend
from worldprobe.report.metrics import metric_of
from worldprobe.report.prose import sentence_case
from worldprobe.report.rows import Mark
from worldprobe.report.styles import BLUE, GREEN, GREY, INDIGO, RED, SLATE, THRESHOLD, Series
from worldprobe.report.view import Controls, site_name

STANDINGS = {
    "supported": Series("Clears it", GREEN, "circle"),
    "not supported": Series("Falls short", RED, "x"),
    "inconclusive": Series("Leaves it open", INDIGO, "diamond"),
    SET_ASIDE: Series("Set aside", GREY, "circle-open"),
}
_LEAD = Series("Lead over the control that decides", BLUE, "circle")
_OTHER = Series("A control", SLATE, "diamond")
_PROBES = {"mlp": "by an MLP", "nonlinear": "with non-linear parts"}

Lines = dict[str, dict[Series, Mark]]


def _add(lines: Lines, label: str, series: Series, mark: Mark) -> None:
    """Adds a line. If its label is taken, invisible spaces set the two apart."""
    while label in lines:
        label += "\N{NO-BREAK SPACE}"
    lines[label] = {series: mark}


def _label(card: Card, number: Quoted, controls: Controls) -> str:
    name = card.in_full(number.name)
    if drawn := re.fullmatch(r"twin (\d+)", name):
        name = f"{'untrained network' if controls.role(number.condition) == 'twin' else 'draw'} {drawn[1]}"
    elif number.is_picked:
        name += " (chosen on validation rows)"
    has_site = number.site is not None and number.condition != "constant" and controls.has_sites(number.condition)
    place = [f"at {site_name(number.site or 0)}"] if has_site else []
    probe = [words for kind, words in _PROBES.items() if kind == number.probe and "linear" not in name]
    return sentence_case(", ".join([name, *place, *probe]))


def _scores(card: Card, legend: Legend, controls: Controls) -> list[Facet]:
    by_metric: dict[str | None, Lines] = {}
    for number in card.numbers:
        condition = number.condition or ""
        series = legend.probes.get((condition, number.probe or "")) or legend.conditions.get(condition, _OTHER)
        mark = Mark(number.value, number.low, number.high, row=0)
        _add(by_metric.setdefault(number.metric, {}), _label(card, number, controls), series, mark)
    return [Facet(*metric_of(metric), lines) for metric, lines in by_metric.items()]


def _against_threshold(title: str, labelled: Sequence[tuple[str, Criterion]]) -> Facet:
    """Draws criteria that share a metric and a threshold, each under its label."""
    lines: Lines = {}
    for label, criterion in labelled:
        if criterion.mark:
            _add(lines, label, STANDINGS[criterion.standing], criterion.mark)
    first = labelled[0][1]
    title = f"{title} must {first.must} {first.threshold_text}"
    return Facet(title, first.scale, lines, first.threshold, THRESHOLD)


def _decision(card: Card) -> list[Facet]:
    """Returns a facet for each threshold. The facet that has decided the verdict comes first."""
    groups: dict[tuple[bool, str | None, float], list[tuple[str, Criterion]]] = {}
    for lead in filter(None, [card.deciding, *card.others]):
        decides = lead is card.deciding and card.others and not card.obstacle and card.verdict != "supported"
        label = f"Over {lead.name}{' (this decides)' if decides else ''}"
        groups.setdefault((lead.presumed, lead.metric, lead.threshold), []).append((label, lead))
    facets = [
        _against_threshold(f"{'Presumed: the' if is_presumed else 'The'} lead in {leads[0][1].noun}", leads)
        for (is_presumed, *_), leads in groups.items()
    ]
    if card.check:
        facets.insert(0, _against_threshold("This check", [(sentence_case(card.check.name), card.check)]))
    facets = [facet for facet in facets if facet.lines]
    if card.obstacle and facets:
        facets[0] = replace(facets[0], title=f"Inconclusive, since {card.obstacle}. {facets[0].title}")
    return facets


def _over_training(card: Card, points: Sequence[Mapping[str, Any]]) -> View:
    points = [one for one in points if one["effect"] is not None]
    lines = {
        one["checkpoint"]: {
            _LEAD: Mark(one["effect"], one["low"], one["high"], row=0),
            THRESHOLD: Mark(one["smallest"], row=0),
        }
        for one in points
    }
    # Another comparator, with another metric, may decide at an earlier checkpoint. So the lead has no unit here.
    scale = metric_of(None)[1]
    shown = curves([Facet("The model's lead, with 99% bounds", scale, lines)], "Training step")
    for plot in shown["plots"] if shown else ():
        steps = [one["checkpoint"] for one in points]
        ticks = [f"{one['checkpoint']:,}\n{one['verdict']}" for one in points]
        plot["xaxis"] |= {"tickvals": steps, "ticktext": ticks, "tickangle": 0}
    rows = [
        [f"{one['checkpoint']:,}", one["verdict"], card.in_full(one["comparator"]), scale.number(one["effect"])]
        for one in points
    ]
    return View(
        shown,
        [word_table("The verdict at each checkpoint", ["Step", "Verdict", "Decided against", "Lead"], rows)],
        "Each checkpoint sees the same frames, chooses its own site, and is judged by the same rule. A verdict is "
        "inconclusive, whatever its lead, where a check has failed.",
        choice="Over training",
    )


def evidence_name(card: Card) -> str:
    return f"evidence-{card.name}"


def _panel(card: Card, legend: Legend, controls: Controls) -> Panel:
    decision = _decision(card)
    key = [series for series in STANDINGS.values() if series in series_of(decision)]
    shown = labelled_dots([*decision, *_scores(card, legend, controls)], 1, key=key)
    note = "Leads have one-sided 99% bounds, and scores have 95% intervals."
    views = [View(shown, [card.table], note, choice="The verdict")]
    if curve := card.record.get("over_training"):
        views.append(_over_training(card, curve))
    title = f"{card.statement} {card.verdict.capitalize()}."
    return Panel(evidence_name(card), title, card.sentence, views)


def evidence_section(cards: Sequence[Card], legend: Legend, controls: Controls) -> Section:
    opening = (
        "Each figure starts with what decided one verdict, against its threshold. Below that are the scores that it "
        "rests on, at the site and by the probe that gave them."
    )
    panels = [_panel(card, legend, controls) for card in cards if card.deciding or card.numbers]
    return Section(["evidence"], "The evidence", opening, panels)
