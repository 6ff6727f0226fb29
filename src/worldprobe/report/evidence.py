"""A figure for each claim, of the very numbers that its verdict gives."""

from collections.abc import Mapping, Sequence
from typing import Any

from worldprobe.report.blocks import Panel, Section, View
from worldprobe.report.cards import Card, Quoted
from worldprobe.report.charts import curves, labelled_dots
from worldprobe.report.facets import Facet, word_table
from worldprobe.report.legend import Legend
from worldprobe.report.metrics import FINE, metric_of
from worldprobe.report.rows import Mark
from worldprobe.report.styles import BLUE, INK, SLATE, Series
from worldprobe.report.view import Controls, site_name

_LEAD = Series("Lead over the control that decides", BLUE, "circle")
_NEEDED = Series("Smallest lead that counts", INK, "diamond-open", "dash")
_OTHER = Series("A control", SLATE, "diamond")
_PROBES = {"mlp": "by an MLP", "nonlinear": "with non-linear parts"}


def sentence_case(text: str) -> str:
    return text[:1].upper() + text[1:]


def _label(number: Quoted, controls: Controls) -> str:
    has_site = number.site is not None and number.condition != "constant" and controls.has_sites(number.condition)
    place = [f"at {site_name(number.site or 0)}"] if has_site else []
    probe = [words for name, words in _PROBES.items() if name == number.probe and "linear" not in number.name]
    return sentence_case(", ".join([number.name, *place, *probe]))


def _scores(card: Card, legend: Legend, controls: Controls) -> list[Facet]:
    by_metric: dict[str | None, dict[str, dict[Series, Mark]]] = {}
    for number in card.numbers:
        lines, label = by_metric.setdefault(number.metric, {}), _label(number, controls)
        while label in lines:
            label += "\N{NO-BREAK SPACE}"
        condition = number.condition or ""
        series = legend.probes.get((condition, number.probe or "")) or legend.conditions.get(condition, _OTHER)
        lines[label] = {series: Mark(number.value, number.low, number.high, row=0)}
    return [Facet(*metric_of(metric), lines) for metric, lines in by_metric.items()]


def _leads(comparisons: Sequence[Mapping[str, Any]]) -> Facet:
    lines: dict[str, dict[Series, Mark]] = {}
    for one in comparisons:
        if one["effect"] is not None:
            label = f"Over {one['comparator']} (must exceed {FINE.number(one['smallest'], 2)})"
            while label in lines:
                label += "\N{NO-BREAK SPACE}"
            lines[label] = {_LEAD: Mark(one["effect"], one["low"], one["high"], row=0)}
    return Facet("The model's lead, with 99% bounds", FINE, lines, 0)


def _over_training(points: Sequence[Mapping[str, Any]]) -> View:
    points = [one for one in points if one["effect"] is not None]
    lines = {
        one["checkpoint"]: {
            _LEAD: Mark(one["effect"], one["low"], one["high"], row=0),
            _NEEDED: Mark(one["smallest"], row=0),
        }
        for one in points
    }
    rows = [[f"{one['checkpoint']:,}", one["verdict"], one["comparator"], FINE.number(one["effect"])] for one in points]
    return View(
        curves([Facet("The model's lead, with 99% bounds", FINE, lines)], "Training step"),
        [word_table("The verdict at each checkpoint", ["Step", "Verdict", "Decided against", "Lead"], rows)],
        "Each checkpoint sees the same frames, chooses its own site, and is judged by the same rule.",
        choice="Over training",
    )


def evidence_name(card: Card) -> str:
    return f"evidence-{card.name}"


def _panel(card: Card, legend: Legend, controls: Controls) -> Panel:
    facets = [*_scores(card, legend, controls), _leads(card.record.get("comparisons", ()))]
    views = [View(labelled_dots(facets), [card.table], choice="The verdict")]
    if curve := card.record.get("over_training"):
        views.append(_over_training(curve))
    title = f"{card.statement} {card.verdict.capitalize()}."
    return Panel(evidence_name(card), title, card.sentence, views)


def evidence_section(cards: Sequence[Card], legend: Legend, controls: Controls) -> Section:
    opening = (
        "Each figure has the numbers of one verdict, at the site and by the probe that gave them. Scores have 95% "
        "intervals. The leads have stricter bounds, of 99% on each side, because the verdict rests on them."
    )
    panels = [_panel(card, legend, controls) for card in cards if card.deciding]
    return Section(["evidence"], "The evidence", opening, panels)
