"""What a probe is to read: numbers, dates, classes or places."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from worldprobe.core.targets import MOST_CLASSES
from worldprobe.errors import InputError, require_known
from worldprobe.tables.inputs.dates import DATE_ORDERS, has_era, read_dates, year_of
from worldprobe.tables.inputs.degrees import axis_of, degrees_of, read_degrees
from worldprobe.tables.inputs.longitudes import unwrapped
from worldprobe.tables.inputs.quantities import DECIMALS, is_missing, number_of, read_numbers
from worldprobe.tables.inputs.sheet import Sheet, folded

KINDS = ("number", "date", "class", "latitude", "longitude")
_COORDINATES = {"latitude": ("latitude", "lat"), "longitude": ("longitude", "lon", "lng", "long")}
_RANGES = {"latitude": (-90, 90), "longitude": (-180, 360)}
_SHORT_DATE = re.compile(r"\d{1,2}[-./ ](\d{1,2}|[^\W\d]{3})[-./ ]\d{2}")
_SAMPLE = 500


@dataclass(frozen=True)
class Spelling:
    """How numbers and dates are written, where the user has said."""

    decimal: str | None = None
    date_order: str | None = None

    def __post_init__(self) -> None:
        if self.decimal is not None:
            require_known("decimal mark", self.decimal, DECIMALS)
        if self.date_order is not None:
            require_known("date order", self.date_order, DATE_ORDERS)


@dataclass(frozen=True, eq=False)
class TargetColumns:
    """`values` is (rows, len(columns)), NaN where missing. A date is in years, and a class a place in `classes`.

    If it `crosses_180`, its last column holds longitudes that run on past 180° and do not jump there.
    """

    name: str
    kind: str  # "number", "date", "class" or "place"
    columns: tuple[str, ...]
    values: np.ndarray
    classes: tuple[str, ...] = ()
    crosses_180: bool = False
    axis: str | None = None  # "latitude" or "longitude", for a number that is one.

    @property
    def known(self) -> np.ndarray:
        return np.isfinite(self.values).all(axis=1)


def _with_kind(spec: str) -> tuple[str, str | None]:
    column, _, kind = spec.rpartition(":")
    return (column, kind.strip().lower()) if column else (spec, None)


def possible_columns(specs: Sequence[str]) -> set[str]:
    """Every name that the specs may stand for, since a column's own name can hold a comma or a colon."""
    parts = {*specs, *(part for spec in specs for part in spec.split(","))}
    return parts | {_with_kind(part)[0] for part in parts}


def _columns(sheet: Sheet, specs: Sequence[str]) -> dict[str, str | None]:
    """Each column, and the kind that the user gave it."""
    kinds = {}
    for spec in specs:
        for part in [spec] if sheet.has(spec) or sheet.has(_with_kind(spec)[0]) else filter(None, spec.split(",")):
            column, kind = (part, None) if sheet.has(part) else _with_kind(part)
            if kind is not None:
                require_known("kind of target", kind, KINDS)
            kinds[sheet.find(column)] = kind
    return kinds


def _sample(texts: list[str]) -> list[str]:
    present = [text for text in texts if not is_missing(text)]
    return present[:: len(present) // _SAMPLE + 1]


def _written_axis(sheet: Sheet, column: str) -> str | None:
    """Which of latitude and longitude most cells are, by their hemispheres."""
    axes = [axis_of(text) for text in _sample(sheet.texts(column))]
    return next((axis for axis in _COORDINATES if 2 * axes.count(axis) > len(axes)), None)


def _is_named(column: str, axis: str) -> bool:
    return bool({*re.findall(r"\w+", folded(column))} & {*_COORDINATES[axis]})


def _lone_axis(sheet: Sheet, column: str, sample: list[str]) -> str | None:
    """With no partner to bear it out, a name such as "long jump" does not make a coordinate."""
    for axis, (low, high) in _RANGES.items():
        if axis in folded(column).split() or folded(column) in {*_COORDINATES[axis]} - {"long"}:
            angles = [degrees_of(text, axis) for text in sample]
            read = [angle for angle in angles if angle is not None]
            if 2 * len(read) > len(sample) and all(low <= angle <= high for angle in read):
                return axis
    return _written_axis(sheet, column)


def kind_of(sheet: Sheet, column: str) -> str:
    """Infers the column's kind from most of its cells, so that one slip does not turn numbers into classes."""
    texts = [text for text in sheet.texts(column) if not is_missing(text)]
    if not texts:
        raise InputError(f"The column {column} of {sheet.name} is empty. Choose another target.")
    sample = _sample(texts)
    if axis := _lone_axis(sheet, column, sample):
        return axis
    numbers = [text for text in sample if any(number_of(text, mark) is not None for mark in DECIMALS)]
    dates = [
        text
        for text in sample
        if _SHORT_DATE.fullmatch(text) or any(year_of(text, order) is not None for order in DATE_ORDERS)
    ]
    compact = all(re.fullmatch(r"(1\d|20)\d{6}", text) for text in texts) and len(dates) == len(sample)
    if compact or (set(dates) - set(numbers) and len(dates) >= len(numbers) and 2 * len(dates) > len(sample)):
        return "date"
    readable = {*numbers, *dates}
    mostly_years = 2 * sum(text in readable for text in sample) > len(sample)
    if mostly_years and any(has_era(text) and year_of(text, DATE_ORDERS[0]) is not None for text in texts):
        return "date"
    with_units = sum(bool(re.match(r"\W{0,3}\d", text)) for text in sample)
    return "number" if 2 * max(len(numbers), with_units) > len(sample) else "class"


def _classes(sheet: Sheet, column: str) -> TargetColumns:
    texts = sheet.texts(column)
    counts = Counter(filter(None, texts))
    if len(counts) > MOST_CLASSES or 2 * len(counts) > max(counts.total(), 4):
        raise sheet.fault(
            column,
            texts.index(next(iter(counts))),
            f"so it is read as classes, but {counts.total():,} rows have {len(counts):,} different ones. "
            f"Give numbers, dates, or up to {MOST_CLASSES:,} classes that come up again.",
        )
    codes = {name: code for code, name in enumerate(sorted(counts))}
    return TargetColumns(
        column, "class", (column,), np.array([[codes.get(text, np.nan)] for text in texts]), tuple(codes)
    )


def read_column(sheet: Sheet, column: str, kind: str, spelling: Spelling) -> TargetColumns:
    if kind == "class":
        return _classes(sheet, column)
    if kind == "date":
        return TargetColumns(column, kind, (column,), read_dates(sheet, column, spelling.date_order)[:, None])
    if kind == "number":
        return TargetColumns(column, kind, (column,), read_numbers(sheet, column, spelling.decimal)[:, None])
    values = read_degrees(sheet, column, kind, spelling.decimal)
    low, high = _RANGES[kind]
    if (outside := (values < low) | (values > high)).any():
        problem = f"which is no {kind}. Check the columns' order, or give {column}:number if these are not degrees."
        raise sheet.fault(column, int(outside.argmax()), problem)
    if kind == "longitude":
        values = unwrapped(values)
    crosses_180 = bool((np.abs(values) > 180).any())
    return TargetColumns(column, "number", (column,), values[:, None], crosses_180=crosses_180, axis=kind)


def read_targets(sheet: Sheet, specs: Sequence[str], spelling: Spelling) -> list[TargetColumns]:
    """Each spec is COLUMN or COLUMN:KIND. A latitude and a longitude together make one target, "place"."""
    kinds = _columns(sheet, specs)
    pair = {}
    if not kinds:
        raise InputError(f"No target is given. Name one or more with --target, from: {', '.join(sheet.columns)}.")
    unsaid = [column for column in kinds if not kinds[column]]
    for axis in _COORDINATES:
        candidates = (
            [column for column in kinds if kinds[column] == axis]
            or [column for column in unsaid if _is_named(column, axis)]
            or [column for column in unsaid if _written_axis(sheet, column) == axis]
        )
        if len(candidates) == 1:
            pair[axis] = candidates[0]
    targets = []
    if len({*pair.values()}) == 2:
        latitude, longitude = (read_column(sheet, column, axis, spelling) for axis, column in pair.items())
        values = np.hstack([latitude.values, longitude.values])
        name = "place" if "place" not in kinds else " and ".join(pair.values())
        targets.append(TargetColumns(name, "place", tuple(pair.values()), values, crosses_180=longitude.crosses_180))
        kinds = {column: kind for column, kind in kinds.items() if column not in pair.values()}
    return targets + [read_column(sheet, name, kind or kind_of(sheet, name), spelling) for name, kind in kinds.items()]
