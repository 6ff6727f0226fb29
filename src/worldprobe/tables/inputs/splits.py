"""Which rows train a probe, which choose its settings, and which test it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from worldprobe.errors import InputError, require_known
from worldprobe.tables.inputs.dates import DATE_ORDERS, year_of
from worldprobe.tables.inputs.degrees import degrees_of, read_degrees
from worldprobe.tables.inputs.longitudes import degrees_east
from worldprobe.tables.inputs.quantities import DECIMALS, number_of
from worldprobe.tables.inputs.sheet import Sheet, folded
from worldprobe.tables.inputs.targets import Spelling, kind_of, read_column
from worldprobe.timeline import split_of_blocks

_TEST_SHARE = 0.2
_VALIDATION_SHARE = 0.15
_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing"),
    "yes": ("true", "t", "yes", "y", "1", "1.0"),
    "no": ("false", "f", "no", "n", "0", "0.0"),
}


@dataclass(frozen=True)
class Splitting:
    """How the rows are split: by the user's own `split` column, by a block to `hold_out`, or by blocks of `time`.

    Otherwise they are drawn at random, with the rows of one `group`, or of one name, kept together.
    """

    split: str | None = None
    group: str | None = None
    hold_out: str | None = None
    time: str | None = None

    def __post_init__(self) -> None:
        if self.split and self.hold_out:
            raise InputError("--split and --hold-out both choose the test rows. Give one of them.")
        if self.time and (self.split or self.hold_out):
            raise InputError("--time chooses the test rows itself. Leave out --split and --hold-out.")
        if self.hold_out and "=" not in self.hold_out:
            raise InputError(f"--hold-out is {self.hold_out!r}. Give COLUMN=VALUE, or a range such as year=1990..1999.")

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.split, self.group, self.time, (self.hold_out or "").partition("=")[0]) if name]

    def describe(self, named: bool) -> str:
        if self.time:
            return f"by blocks of {self.time}, with the last quarter as the test"
        if self.split or self.hold_out:
            return f"by the column {self.split}" if self.split else f"by holding out {self.hold_out}"
        return f"at random, by {self.group or ('text' if named else 'row')}"

    def units(self, sheet: Sheet, names: Sequence[str] | None) -> np.ndarray:
        """Returns a number for each row, (rows,). Rows that are not independent of each other share their number."""
        if not self.group:
            return np.arange(len(sheet)) if names is None else same_numbers(names)
        return same_numbers(sheet.texts(self.group))

    def times(self, sheet: Sheet, usable: np.ndarray, spelling: Spelling) -> np.ndarray:
        """Returns each row's time, (rows,). A row that is not `usable` may lack one, and then gets the earliest."""
        column = sheet.find(str(self.time))
        kind = "date" if kind_of(sheet, column) == "date" else "number"
        times = read_column(sheet, column, kind, spelling).values[:, 0]
        if (lacking := usable & np.isnan(times)).any():
            raise sheet.fault(column, int(lacking.argmax()), "so the row has no time. Give it one.")
        return np.nan_to_num(times, nan=np.nanmin(times))

    def sides(self, sheet: Sheet, units: np.ndarray, usable: np.ndarray, spelling: Spelling, seed: int) -> np.ndarray:
        """Returns each row's split, (rows,). It is "unused" between blocks of time, and "" if it is not `usable`."""
        draw = np.random.default_rng(seed)
        sides = np.full(len(sheet), "train", dtype=object)
        if self.group and (lacking := usable & (np.array(sheet.texts(self.group), dtype=object) == "")).any():
            raise sheet.fault(sheet.find(self.group), int(lacking.argmax()), "so the row has no group. Give it one.")
        if self.split:
            sides = _given(sheet, sheet.find(self.split), usable)
        elif self.time:
            sides = split_of_blocks(units)
        elif self.hold_out:
            sides[_block(sheet, self.hold_out, spelling)] = "test"
        else:
            sides[_drawn(units, usable, _TEST_SHARE, draw)] = "test"
        sides[~usable] = ""
        if "validation" not in sides:
            sides[_drawn(units, sides == "train", _VALIDATION_SHARE, draw)] = "validation"
        return sides


def same_numbers(texts: Sequence[str]) -> np.ndarray:
    """A number for each text, by its place in the alphabet, so that the order of the rows does not change a draw."""
    return pd.factorize(np.array([folded(text) for text in texts], dtype=object), sort=True)[0]


def _drawn(units: np.ndarray, among: np.ndarray, share: float, draw: np.random.Generator) -> np.ndarray:
    """A mask of whole units that hold about `share` of the rows `among`. It leaves at least one unit."""
    members, sizes = np.unique(units[among], return_counts=True)
    order = draw.permutation(len(members))
    # A unit that would overshoot by far goes last, or one large country could be the whole test set.
    order = order[np.argsort(sizes[order] > 1.5 * share * sizes.sum(), kind="stable")]
    count = int((sizes[order].cumsum() - sizes[order] / 2 <= share * sizes.sum()).sum())
    return among & np.isin(units, members[order[: min(max(count, 1), len(members) - 1)]])


def _given(sheet: Sheet, column: str, usable: np.ndarray) -> np.ndarray:
    marked = "train" if "train" in folded(column) else "test"
    answers = {"yes": marked, "no": "test" if marked == "train" else "train"}
    meaning = {word: answers.get(side, side) for side, words in _WORDS.items() for word in words}
    sides = np.array([meaning.get(folded(text), "") for text in sheet.texts(column)], dtype=object)
    if (unknown := usable & (sides == "")).any():
        problem = f"which names no side. Write train, validation or test, or true for {marked} rows and false for the"
        raise sheet.fault(column, int(unknown.argmax()), f"{problem} rest; or give --hold-out='{column}=VALUE'.")
    return sides


def _block(sheet: Sheet, hold_out: str, spelling: Spelling) -> np.ndarray:
    name, _, wanted = hold_out.partition("=")
    column = sheet.find(name)
    texts = sheet.texts(column)
    spellings = {folded(text): text for text in texts}
    if folded(wanted) in spellings or ".." not in wanted:
        values = [wanted] if folded(wanted) in spellings else wanted.split(",")
        for value in values:
            if folded(value) not in spellings:
                require_known("value", value, sorted(filter(None, spellings.values())), f" in the column {column}")
        chosen = set(map(folded, values))
        return np.array([folded(text) in chosen for text in texts])

    kind = kind_of(sheet, column)
    if kind in ("latitude", "longitude"):
        numbers = read_degrees(sheet, column, kind, spelling.decimal)
    else:
        kind = "date" if kind == "date" else "number"
        numbers = read_column(sheet, column, kind, spelling).values[:, 0]
    first, _, final = (end.strip() for end in wanted.partition(".."))
    low = _end(first, kind, spelling, last=False)
    high = _end(final, kind, spelling, last=True)
    if kind == "longitude" and first and final and high - low < 360:
        # The block runs east from its first end, whichever way the longitudes are written.
        return degrees_east(numbers, low) <= degrees_east(np.array(high), low)
    return (numbers >= low) & (numbers <= high)


def _end(text: str, kind: str, spelling: Spelling, last: bool) -> float:
    if not text:
        return math.inf if last else -math.inf
    if kind == "date":
        return _date_end(text, spelling.date_order, last)
    value = number_of(text, DECIMALS[0]) if kind == "number" else degrees_of(text, kind)
    if value is None:
        raise InputError(f"{text!r} in --hold-out is not a {kind}. Give a range such as 10..20, ..10 or 20..")
    return value


def _date_end(text: str, order: str | None, last: bool) -> float:
    """A year, a month or a day stands for all of it."""
    whole = text.zfill(4) if text.isdigit() else text
    values = {year_of(whole, one, last) for one in ([order] if order else DATE_ORDERS)}
    readings = [value for value in values if value is not None]
    if not readings:
        raise InputError(f"{text!r} in --hold-out is not a date. Give a range such as 1990..1999, ..44 BC or 2000..")
    if len(readings) > 1:
        raise InputError(f"{text!r} in --hold-out may have its day or its month first. Give --date-order=dmy or mdy.")
    return readings[0]
