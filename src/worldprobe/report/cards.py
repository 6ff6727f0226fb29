"""The record of how each verdict was reached. Its card, its evidence, the summary and the methods all read this."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

from worldprobe.report.blocks import Cell, Line, Table
from worldprobe.report.earlier_verdicts import upgraded
from worldprobe.report.metrics import metric_of, noun_of
from worldprobe.report.rows import Mark
from worldprobe.report.styles import Scale

NOT_LABELS = ("value", "low", "high", "n", "row")
VERDICTS = ("supported", "not supported", "inconclusive", "not run")
SET_ASIDE = "set aside"
_ERROR_RATE = 0.01
_IDENTIFYING = ("comparator", "effect", "smallest")


class Gauge(NamedTuple):
    """The places of the marks on a card's bar, each from 0 to 100."""

    zero: float
    threshold: float
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Criterion:
    """A number that a verdict holds against a `threshold`: a lead over the control that `name` says, or a check.

    Its `standing` is the verdict that it gives alone, or `SET_ASIDE` where an obstacle has overruled it. It is
    `presumed` if it belongs to what the claim takes for granted, such as that the target can be read at all.
    """

    name: str
    metric: str | None
    mark: Mark | None
    threshold: float
    standing: str
    must: str = "exceed"
    presumed: bool = False

    @property
    def noun(self) -> str:
        return noun_of(self.metric)

    @property
    def scale(self) -> Scale:
        own = metric_of(self.metric)[1]
        return Scale(own.digits, None, own.factor, own.unit)

    @property
    def value_text(self) -> str:
        return self.scale.value(self.mark) if self.mark else "unknown"

    @property
    def bounds_text(self) -> str:
        return self.scale.interval(self.mark, with_unit=True) if self.mark else ""

    @property
    def threshold_text(self) -> str:
        return f"{self.threshold * self.scale.factor:.3g}{self.scale.unit}".replace("-", "\N{MINUS SIGN}")

    @property
    def is_behind(self) -> bool:
        """Whether the control leads the model by as much as the model had to lead it."""
        return self.mark is not None and self.mark.value < -abs(self.threshold)

    @property
    def gauge(self) -> Gauge | None:
        if self.mark is None:
            return None
        ends = [self.mark.value if end is None else end for end in (self.mark.low, self.mark.high)]
        places = [0, self.threshold, self.mark.value, *ends]
        width = max(places) - min(places) or 1
        return Gauge(*(round(4 + 92 * (place - min(places)) / width, 1) for place in places))


class Quoted(NamedTuple):
    """A number that a verdict gives."""

    name: str
    value: float
    low: float | None
    high: float | None
    metric: str | None
    condition: str | None
    site: int | str | None
    probe: str | None

    @property
    def is_picked(self) -> bool:
        """Whether validation rows chose it among several untrained networks or random edits."""
        return bool(re.search(r"\b\w+st (of \d+ )?(untrained networks|random (edit|subspace))", self.name))


def _standing_by_bounds(comparison: Mapping[str, Any]) -> str:
    low, high, smallest = (comparison[name] for name in ("low", "high", "smallest"))
    if low is not None and low > smallest:
        return "supported"
    return "not supported" if high is not None and high < smallest else "inconclusive"


@dataclass(frozen=True)
class Card:
    """One verdict, as the report reads it. Make one with `of`."""

    name: str
    record: Mapping[str, Any]

    @classmethod
    def of(cls, name: str, stored: Mapping[str, Any]) -> Self:
        """`stored` is the verdict's entry in a `run.json` of any release."""
        return cls(name, upgraded(stored))

    @property
    def verdict(self) -> str:
        return self.record["verdict"]

    @property
    def statement(self) -> str:
        return self.record["claim"]

    @property
    def sentence(self) -> str:
        return self.record["sentence"]

    @property
    def experiment(self) -> str:
        return self.record["experiment"]

    @property
    def site(self) -> int | str | None:
        return self.record.get("site")

    @property
    def checkpoint(self) -> int | None:
        return self.record.get("checkpoint")

    @property
    def command(self) -> str | None:
        return self.record.get("command")

    @property
    def rule(self) -> int:
        """The version of the claim's rule. Format 1 records none, and its rules are each claim's first."""
        return self.record.get("rule", 1)

    @property
    def obstacle(self) -> str | None:
        """Why the leads do not decide the verdict, as a clause. Any advice that follows the reason is dropped."""
        if words := self.record.get("obstacle"):
            return words.partition(". ")[0].rstrip(".")
        is_open = self.verdict == "inconclusive" and "comparator" in self.record
        if is_open and _standing_by_bounds(self.record) != "inconclusive":
            return "its positive control has not passed"
        return None

    def _has_meaning(self, metric: str | None) -> bool:
        """A share of a stake that may be 0 could be any number, so the report gives none."""
        return self.record.get("has_stake", True) or not str(metric).startswith("share_")

    @property
    def check(self) -> Criterion | None:
        """The number that has decided the obstacle, if a number has."""
        if not (check := self.record.get("check")):
            return None
        mark = None if check["value"] is None else Mark(check["value"], row=0)
        return Criterion(check["name"], check["metric"], mark, check["limit"], "inconclusive", check["must"])

    @cached_property
    def leads(self) -> list[Criterion]:
        """The model's lead over each comparator, in the order of the record. One with no number has no `mark`."""
        return list(map(self._lead, self.record.get("comparisons", ())))

    @property
    def deciding(self) -> Criterion | None:
        """The lead that gave the verdict, or that would have given it but for an obstacle, if it has a number."""
        for comparison, lead in zip(self.record.get("comparisons", ()), self.leads, strict=True):
            if lead.mark and all(comparison[name] == self.record[name] for name in _IDENTIFYING):
                return lead
        return None

    @property
    def others(self) -> list[Criterion]:
        """The other leads that have a number."""
        return [lead for lead in self.leads if lead.mark and lead is not self.deciding]

    def _lead(self, comparison: Mapping[str, Any]) -> Criterion:
        name = comparison["comparator"]
        standing = _standing_by_bounds(comparison)
        if self.obstacle or comparison.get("verdict", standing) != standing:
            standing = SET_ASIDE
        # An earlier run names no metric. It is that of the control's own number, or else of the model's.
        known = [number.metric for number in [*(one for one in self.numbers if one.name == name), *self.numbers]]
        metric = comparison.get("metric", next(iter(known), None))
        has_number = comparison["effect"] is not None and self._has_meaning(metric)
        return Criterion(
            self.in_full(name),
            metric,
            Mark(comparison["effect"], comparison["low"], comparison["high"], row=0) if has_number else None,
            comparison["smallest"],
            standing,
            presumed=comparison.get("presumed", False),
        )

    def in_full(self, control: str) -> str:
        """Turns a name such as "the best random edit" into "the best of 20 random edits"."""
        count = self.record.get("random_controls")
        return re.sub(r"\b(\w+st) random (\w+)", rf"\1 of {count} random \2s", control) if count else control

    @property
    def measurements(self) -> Sequence[Mapping[str, Any]]:
        """The rows of `measurements.csv` that the verdict rests on. Format 1 lists none."""
        return self.record.get("measurements", ())

    @cached_property
    def numbers(self) -> list[Quoted]:
        """The numbers that the verdict quotes: the model's score first, and then its control.

        A run of 0.1.0 does not list them, so they are taken from its measurements.
        """
        rows = (
            {"name": "the model" if row["condition"] == "model" else row["condition"], **row}
            for row in self.measurements
        )
        every = (Quoted(*map(one.get, Quoted._fields)) for one in self.record.get("figures", rows))
        return [one for one in every if one.value is not None and self._has_meaning(one.metric)]

    @property
    def left_out(self) -> str | None:
        """A sentence, with no full stop, that names the rows which were neither fitted nor scored."""
        return self.record.get("left_out")

    @property
    def table(self) -> Table:
        lines = [Line(labels_text(row), [value_cell(row)]) for row in self.measurements]
        return Table("Its rows of measurements.csv", ["Value"], {"": lines}, aside=True)


def labels_text(row: Mapping[str, Any]) -> str:
    labels = {name: label for name, label in row.items() if name not in ("experiment", *NOT_LABELS)}
    return ", ".join(f"{name} {label}" for name, label in labels.items() if label is not None)


def value_cell(row: Mapping[str, Any]) -> Cell:
    value, low, high = (
        "" if row[name] is None else f"{row[name]:z.4g}".replace("-", "\N{MINUS SIGN}")
        for name in ("value", "low", "high")
    )
    return Cell(value, f"{low} to {high}" if low and high else "", row["n"])


def chance_of_error(cards: Sequence[Card]) -> str:
    """Says how many of a run's verdicts may be false by chance."""
    reached = sum(card.verdict in VERDICTS[:2] for card in cards)
    if not reached:
        return ""
    return (
        f"Each verdict is built to be wrong at most 1 time in 100, so of the {reached:,} reached here, expect at most "
        f"{reached * _ERROR_RATE:.2f} to be false. Validation rows choose the site, so scanning many sites adds "
        "nothing to that. Of the single scores in the figures, about 1 in 20 lies outside its interval."
    )


def read_cards(verdicts: Mapping[str, Mapping[str, Any]]) -> list[Card]:
    return [Card.of(name, record) for name, record in verdicts.items()]
