"""Verdicts, ready to be shown as cards."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from worldprobe.report.blocks import Cell, Line, Table
from worldprobe.report.styles import NUMBER, Scale

_NOT_LABELS = ("experiment", "value", "low", "high", "n", "row")
VERDICTS = ("supported", "not supported", "inconclusive", "not run")
_ERROR_RATE = 0.01
_FINE = 0.05  # a threshold below this gets another digit


class Gauge(NamedTuple):
    """Places along a bar, from 0 to 100."""

    zero: float
    smallest: float
    effect: float
    low: float
    high: float


@dataclass(frozen=True)
class Effect:
    comparator: str
    effect: str
    bounds: str
    smallest: str
    gauge: Gauge | None

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> "Effect":
        effect, low, high, smallest = (record.get(name) for name in ("effect", "low", "high", "smallest"))
        bounds, gauge = "", None
        scale = Scale(3) if smallest is not None and abs(smallest) < _FINE else NUMBER
        if low is not None and high is not None:
            bounds = f"{scale.number(low)} to {scale.number(high)}"
        if effect is not None and smallest is not None:
            places: list[Any] = [0, smallest, effect, *((low, high) if bounds else (effect, effect))]
            least, width = min(places), max(places) - min(places) or 1
            gauge = Gauge(*(round(4 + 92 * (place - least) / width, 1) for place in places))
        text, threshold = ("unknown" if value is None else scale.number(value) for value in (effect, smallest))
        return cls(record["comparator"], text, bounds, threshold, gauge)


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


@dataclass(frozen=True)
class Card:
    """`deciding` is the comparison that gave the verdict, and `others` had to hold too."""

    name: str
    verdict: str
    statement: str
    sentence: str
    experiment: str
    site: int | str | None
    checkpoint: int | None
    command: str | None
    deciding: Effect | None
    others: list[Effect]
    record: Mapping[str, Any]

    @property
    def measurements(self) -> Sequence[Mapping[str, Any]]:
        """The rows of the table that it rests on. Format 1 has none."""
        return self.record.get("measurements", ())

    @property
    def numbers(self) -> list[Quoted]:
        """The model's score comes first, and then its control. An earlier run has only its rows to go by."""
        rows = (
            {"name": "the model" if row["condition"] == "model" else row["condition"], **row}
            for row in self.measurements
        )
        every = (Quoted(*map(one.get, Quoted._fields)) for one in self.record.get("figures", rows))
        return [one for one in every if one.value is not None]

    @property
    def table(self) -> Table:
        lines = [Line(labels_text(row), [value_cell(row)]) for row in self.measurements]
        return Table("Its rows of measurements.csv", ["Value"], {"": lines}, aside=True)


def labels_text(row: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {label}" for name, label in row.items() if name not in _NOT_LABELS and label is not None)


def value_cell(row: Mapping[str, Any]) -> Cell:
    value, low, high = ("" if row[name] is None else f"{row[name]:z.4g}" for name in ("value", "low", "high"))
    return Cell(value, f"{low} to {high}" if low and high else "", row["n"])


def chance_of_error(cards: Sequence[Card]) -> str:
    """In words, for a run's verdicts as a whole."""
    reached = sum(card.verdict in VERDICTS[:2] for card in cards)
    if not reached:
        return ""
    return (
        f"Each verdict is built to be wrong at most 1 time in 100, so of the {reached:,} reached here, expect at most "
        f"{reached * _ERROR_RATE:.2f} to be false. Validation rows choose the site, so scanning many sites adds "
        "nothing to that. Of the single scores in the figures, about 1 in 20 lies outside its interval."
    )


def read_cards(verdicts: Mapping[str, Mapping[str, Any]]) -> list[Card]:
    return [
        Card(
            name,
            record["verdict"],
            record["claim"],
            record["sentence"],
            record["experiment"],
            record.get("site"),
            record.get("checkpoint"),
            record.get("command"),
            Effect.of(record) if "comparator" in record else None,
            [Effect.of(one) for one in record.get("comparisons", ()) if one["comparator"] != record.get("comparator")],
            record,
        )
        for name, record in verdicts.items()
    ]
