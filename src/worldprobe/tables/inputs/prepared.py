"""A table made ready for probing, with a note on every row that is left out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from worldprobe.core.splits import SPLITS
from worldprobe.errors import InputError
from worldprobe.keys import digest
from worldprobe.tables.inputs.prompts import Prompting
from worldprobe.tables.inputs.sheet import Sheet, folded
from worldprobe.tables.inputs.splits import Splitting, same_numbers
from worldprobe.tables.inputs.targets import Spelling, TargetColumns, read_targets
from worldprobe.timeline import time_blocks

_REPEATED = "repeats a held-out text"
_FEWEST_ROWS = {"train": 4, "validation": 1, "test": 2}
_TOTALS = ("total", "totals", "grand total", "sum")


@dataclass(frozen=True, eq=False)
class PreparedTable:
    """`rows` has `row` (from 1, in the table), `split`, `unit` and, given text, `name`, `text`, `start` and `end`.

    `split` is one of SPLITS, or says why the row is in none. `notes` are for the user.
    """

    name: str
    rows: pd.DataFrame
    targets: list[TargetColumns]
    notes: list[str]
    leaks: int
    credit: str
    splitting: Splitting
    spelling: Spelling

    def in_split(self, split: str, target: TargetColumns) -> np.ndarray:
        return (self.rows["split"] == split).to_numpy() & target.known

    def take(self, chosen: np.ndarray) -> "PreparedTable":
        targets = [replace(target, values=target.values[chosen]) for target in self.targets]
        return replace(self, rows=self.rows[chosen].reset_index(drop=True), targets=targets)

    @property
    def readable(self) -> np.ndarray:
        """The rows to read from the subject. One without a target still gets a prediction."""
        return ~self.rows["split"].isin(["no text", "not sampled"]).to_numpy()

    @property
    def identity(self) -> dict[str, str]:
        """Two hashes: `content` of the prompts and the targets, and `sides` of the split, which a seed may change."""
        content = [self.rows.filter(["text", "start", "end"]).to_numpy().tolist()]
        content += [[target.name, target.kind, target.classes, target.values.tolist()] for target in self.targets]
        return {"content": digest(content), "sides": digest(self.rows[["split", "unit"]].to_numpy().tolist())}


def counted(count: int, one: str, several: str) -> str:
    return f"{count:,} {one if count == 1 else several}"


def _note(sheet: Sheet, chosen: np.ndarray, one: str, several: str) -> list[str]:
    """A sentence on the `chosen` rows, if there are any."""
    if not chosen.any():
        return []
    places = ", ".join(sheet.place(int(position)) for position in np.flatnonzero(chosen)[:3])
    return [f"{counted(int(chosen.sum()), one, several)} ({places}{', ...' if chosen.sum() > 3 else ''})."]


def _seen_later(texts: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Marks the training rows whose text is also held out, and the validation rows whose text is also tested."""
    tested, validated = (np.isin(texts, texts[sides == side]) for side in ("test", "validation"))
    return ((sides == "train") & (tested | validated)) | ((sides == "validation") & tested)


def count_leaks(texts: np.ndarray, sides: np.ndarray) -> int:
    """Counts the test rows whose text is also in a training or validation row. Each text is given as a number."""
    return int(np.isin(texts[sides == "test"], texts[np.isin(sides, SPLITS[:2])]).sum())


def prepare_table(
    sheet: Sheet,
    specs: Sequence[str],
    prompting: Prompting,
    splitting: Splitting,
    spelling: Spelling,
    most_rows: int | None,
    seed: int,
) -> PreparedTable:
    named = bool(prompting.text or prompting.template)
    rows = prompting.prompts(sheet) if named else pd.DataFrame(index=range(len(sheet)))
    targets = read_targets(sheet, specs, spelling)
    _refuse_total(sheet, targets)
    has_text = (rows["text"] != "").to_numpy() if named else np.ones(len(sheet), dtype=bool)
    labelled = np.any([target.known for target in targets], axis=0)

    notes = _note(sheet, ~has_text, "row has no text and is left out", "rows have no text and are left out")
    for target in targets:
        lack = f"no {target.name}, and cannot train or test its probe"
        notes += _note(sheet, has_text & ~target.known, f"row has {lack}", f"rows have {lack}")
    usable = has_text & labelled
    sampled = usable
    others = "no target"
    if most_rows is not None and usable.sum() > most_rows:
        others = "not sampled"
        drawn = np.random.default_rng([seed, 1]).choice(np.flatnonzero(usable), most_rows, replace=False)
        sampled = np.isin(np.arange(len(sheet)), drawn)
        notes.append(f"Only a random {most_rows:,} of the {usable.sum():,} usable rows are studied.")

    names = rows["name"].tolist() if named else None
    units = splitting.units(sheet, names)
    if splitting.time:
        rows["time"] = times = splitting.times(sheet, sampled, spelling)
        blocks = time_blocks(times[sampled], units[sampled] if splitting.group else None)
        units = np.zeros_like(units)
        units[sampled] = blocks
    sides = splitting.sides(sheet, units, sampled, spelling, seed)
    leaks = 0
    if names and splitting.split:
        if leaks := count_leaks(same_numbers(rows["text"].tolist()), sides):
            repeat = counted(leaks, "test row has", "test rows have")
            notes.append(f"Your split leaks: {repeat} the same text as a row that the probe is fitted on.")
    elif names:
        repeated = _seen_later(same_numbers(names), sides)
        sides[repeated] = _REPEATED
        why = "left out, whose text is also held out"
        notes += _note(sheet, repeated, f"row is {why}", f"rows are {why}")
    sides[~sampled] = others
    sides[~has_text] = "no text"

    rows = rows.assign(row=np.arange(1, len(sheet) + 1), split=sides, unit=units)
    if named:
        notes += _white_space_notes(sheet, prompting, rows)
    notes += _warnings(sheet, targets, prompting, splitting)
    table = PreparedTable(sheet.name, rows, targets, notes, leaks, sheet.credit, splitting, spelling)
    for target in targets:
        _require_enough(table, target, splitting.describe(named))
    return table


def with_equal_activations(table: PreparedTable, keys: np.ndarray) -> PreparedTable:
    """Adds a note if test rows repeat the activations of others. `keys` (rows,) are equal where those are."""
    if "text" in table.rows or not (leaks := count_leaks(keys, table.rows["split"].to_numpy())):
        return table
    note = (
        f"{counted(leaks, 'test row has', 'test rows have')} the same activations as a row that the probe is "
        f"fitted on. {_leak_advice(table.splitting)}"
    )
    return replace(table, leaks=leaks, notes=[*table.notes, note])


def _leak_advice(splitting: Splitting) -> str:
    if splitting.split:
        return f"Give equal rows the same {splitting.split}, or drop the repeats."
    if splitting.hold_out or splitting.time:
        return "They lie both inside and outside the block. Name the rows with --text, or drop the repeats."
    if splitting.group:
        return f"They differ in {splitting.group}. Give equal rows the same {splitting.group}, or drop the repeats."
    return "To keep equal rows on one side, give --text or --group."


def _refuse_total(sheet: Sheet, targets: Sequence[TargetColumns]) -> None:
    """A spreadsheet's last row is often the sum of the others, which would be by far the largest target."""
    is_named = any(folded(str(cell)) in _TOTALS for cell in sheet.cells.iloc[-1])
    for values in (target.values[:, 0] for target in targets if target.kind != "class"):
        others = values[:-1]
        # Its label may be in any language. Among values of both signs, a small one can be the sum by chance.
        is_largest = abs(values[-1]) > np.nanmax(np.abs(others), initial=0)
        if (is_named or is_largest) and np.isclose(values[-1], np.nansum(others), rtol=1e-3):
            raise InputError(
                f"{sheet.name}, {sheet.place(len(sheet) - 1)}: this is the total of the rows. Remove it, or if it is "
                "an example like the others, move it up."
            )


def _white_space_notes(sheet: Sheet, prompting: Prompting, rows: pd.DataFrame) -> list[str]:
    """White space at a text's end is a token of its own, so the user is told both where it stays and where it goes."""
    kept = np.array([name[-1:].isspace() for name in rows["name"]])
    read = "in white space, which is read as part of it"
    notes = _note(sheet, kept, f"row has a text that ends {read}", f"rows have a text that ends {read}")
    if sheet.padded:
        columns = [sheet.values(slot) for slot in prompting.shown(sheet)]
        trimmed = np.any([[str(cell) != str(cell).strip(" ") for cell in cells] for cells in columns], axis=0)
        trimmed &= (rows["text"] != "").to_numpy()
        lost = "the spaces around a text trimmed, which Parquet and JSON Lines would keep"
        notes += _note(sheet, trimmed, f"row has {lost}", f"rows have {lost}")
    return notes


def _warnings(sheet: Sheet, targets: Sequence[TargetColumns], prompting: Prompting, splitting: Splitting) -> list[str]:
    shown = prompting.shown(sheet) if prompting.text or prompting.template else ()
    notes = []
    for target in targets:
        if {*shown} & {*target.columns}:
            notes.append(f"The prompt holds {target.name} itself, so a probe may only be copying it.")
        if target.crosses_180:
            west = np.nanmin(target.values[:, -1])
            east = np.nanmax(target.values[:, -1])
            notes.append(f"The places lie across 180°, so their longitudes are probed as {west:.0f}° to {east:.0f}°.")
        spellings = Counter(map(folded, target.classes))
        if alike := [name for name in target.classes if spellings[folded(name)] > 1]:
            notes.append(f"These count as different classes of {target.name}: {', '.join(map(repr, alike[:6]))}.")
    if not splitting.columns:
        notes += [
            f"The column {column} is not used. To split by it, give --split={column!r}."
            for column in sheet.columns
            if folded(column) in ("is test", "is train", "split")
        ]
    return notes


def _require_enough(table: PreparedTable, target: TargetColumns, how: str) -> None:
    counts = {side: int(table.in_split(side, target).sum()) for side in SPLITS}
    if any(counts[side] < _FEWEST_ROWS[side] for side in SPLITS):
        found, needed = (", ".join(f"{one[side]} {side}" for side in SPLITS) for one in (counts, _FEWEST_ROWS))
        fix = "Give more rows, or split another way."
        if repeated := int((table.rows["split"] == _REPEATED).sum()):
            fix = (
                f"{counted(repeated, 'row is', 'rows are')} left out, whose text is also held out. Split another way, "
                "or give --template without --text, so that the whole prompt is the text."
            )
        raise InputError(
            f"Split {how}, {table.name} has too few rows with {target.name}: {found}, where the least is {needed}. "
            f"{fix}"
        )
    if not np.ptp(target.values[table.in_split("train", target)], axis=0).all():
        raise InputError(
            f"{target.name} is the same in every training row, so there is nothing to learn. Choose another."
        )
