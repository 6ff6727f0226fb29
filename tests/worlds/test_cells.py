"""Cells as historians and geographers type them give the right value, or an error with their row."""

import json
import math
from datetime import date, datetime, time

import numpy as np
import openpyxl
import pandas as pd
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from worldprobe import InputError
from worldprobe.tables.inputs.dates import date_text, year_of
from worldprobe.tables.inputs.degrees import degrees_of
from worldprobe.tables.inputs.longitudes import unwrapped
from worldprobe.tables.inputs.prompts import Prompting
from worldprobe.tables.inputs.sources import open_sheet
from worldprobe.tables.inputs.splits import Splitting
from worldprobe.tables.inputs.targets import Spelling, read_targets
from worldprobe.tables.inputs.workbooks import restore_early_dates


def sheet_of(table):
    return open_sheet(pd.DataFrame(table), (), None, None)


def target(cells, name="v", kind=""):
    return read_targets(sheet_of({name: cells}), [name + kind], Spelling())[0]


def days(read):
    assert read.kind == "date"
    return [date_text(year) for year in read.values[:, 0]]


DATES = {
    "-0479-09-22": "-0479-09-22",
    "-0479-09-22T00:00:00Z": "-0479-09-22",
    "\N{MINUS SIGN}479-09-22": "-0479-09-22",
    "-000479-09-22": "-0479-09-22",
    "-0479-01-01T00:30:00+01:00": "-0480-12-31",
    "+1879-03-14T00:00:00Z": "1879-03-14",
    "-1273": "-1273-01-01",
    "-44": "-0044-01-01",
    "0000-02-29": "0000-02-29",
    "1274 BC": "-1273-01-01",
    "1 BC": "0000-01-01",
    "44 BCE": "-0043-01-01",
    "44bc": "-0043-01-01",
    "B.C. 44": "-0043-01-01",
    "10,000 B.C.E.": "-9999-01-01",
    "12000 BC": "-11999-01-01",
    "15 March 44 BC": "-0043-03-15",
    "March 15th, 44 B.C.": "-0043-03-15",
    "March 44 BC": "-0043-03-01",
    "15/03/44 BC": "-0043-03-15",
    "0044-03-15 BC": "-0043-03-15",
    "AD 79": "0079-01-01",
    "79 CE": "0079-01-01",
    "24 August AD 79": "0079-08-24",
    "24 Aug 0079": "0079-08-24",
    "0079/08/24": "0079-08-24",
    "0079-08-24 13:00": "0079-08-24",
    "4 September 476": "0476-09-04",
    "476": "0476-01-01",
    "1879-00-00": "1879-01-01",
    "+1879-03-00T00:00:00Z": "1879-03-01",
    "1879-XX-XX": "1879-01-01",
    "00.00.1879": "1879-01-01",
    "1879-03": "1879-03-01",
    "03/1879": "1879-03-01",
    "Dec 1879": "1879-12-01",
    "14-Mar-1879": "1879-03-14",
    "Fri, 14 Mar 1879 11:30:00 -0500": "1879-03-14",
    "Fri Mar 14 11:30:00 -0500 1879": "1879-03-14",
    "1879-03-14 01:00 UTC+3": "1879-03-13",
}


def test_dates_of_every_age_and_precision():
    assert dict(zip(DATES, days(target(list(DATES))), strict=True)) == DATES


def test_one_year_with_an_era_makes_a_column_of_years_dates():
    assert target(["44 BC", *map(str, range(1000, 3000))]).values[:2, 0].tolist() == [-43, 1000]
    assert target(["-44", "1066"]).kind == "number"
    assert math.isnan(target(["0000-00-00", "1879-03-14", "1880-03-14"]).values[0, 0])


@pytest.mark.parametrize(
    "cell",
    [
        *("79", "0 BC", "-44 BC", "12-11 BC", "1274-1270 BC", "5 or 4 BC", "5th century BC", "44 BC - AD 14"),
        *("c. 1200 BC", "1879?", "1850s", "1879-80", "1879-00-14", "14 March -0044", "Monday 1879", "02 07 2001"),
    ],
)
def test_a_doubtful_date_is_refused_with_its_row(cell):
    with pytest.raises(InputError, match="row 3: v is"):
        target(["1879-03-14", "44 BC", cell, "1066-10-14"])


@given(st.integers(-5_000_000, 4_000_000))
@settings(max_examples=200, derandomize=True, deadline=None)
def test_a_day_comes_back_as_numpy_numbers_it(count):
    day = np.datetime64(count, "D")
    year, _, rest = str(day)[1:].partition("-")
    number = int(str(day)[0] + year)
    text = f"{number:04}-{rest}" if 0 <= number <= 9999 else f"{number:+05}-{rest}"
    assert date_text(year_of(text, "dmy")) == text
    assert np.datetime64(text) == day


@pytest.mark.parametrize("epoch", [datetime(1899, 12, 30), datetime(1904, 1, 1)])
def test_a_workbook_keeps_its_dates_from_before_1900(tmp_path, epoch):
    book, born = openpyxl.Workbook(), [date(1879, 3, 14), date(1950, 1, 2), datetime(1066, 10, 14, 9), date(1902, 5, 6)]
    book.epoch = epoch
    for row in [[], ["Births"], [None, "born", "hour"], *([None, day, time(6)] for day in born)]:
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    sheet = open_sheet(tmp_path / "t.xlsx", {"born", "hour"}, None, None)
    assert days(read_targets(sheet, ["born"], Spelling())[0]) == [
        "1879-03-14",
        "1950-01-02",
        "1066-10-14",
        "1902-05-06",
    ]
    assert sheet.texts("hour") == ["06:00:00"] * 4


def test_a_binary_workbooks_time_may_be_an_early_date(tmp_path):
    cells = pd.DataFrame({"born": [date(1950, 1, 2), time(0)]}, index=[2, 3])
    with pytest.raises(InputError, match=r"row 3: born .* before 1900\. Save the workbook as \.xlsx"):
        restore_early_dates(tmp_path / "t.xls", "Sheet", cells, {"born"})


@pytest.mark.parametrize("unit", ["D", "ms"])
def test_parquet_keeps_its_dates_from_before_the_year_1(tmp_path, unit):
    written = ["-0479-09-22", "0079-08-24", "1879-03-14"]
    parquet.write_table(pyarrow.table({"v": np.array(written, f"datetime64[{unit}]")}), tmp_path / "t.parquet")
    assert days(read_targets(open_sheet(tmp_path / "t.parquet", {"v"}, None, None), ["v"], Spelling())[0]) == written


@pytest.mark.parametrize(
    "cell",
    [
        *(
            "10°30'36\"S",
            "10° 30\u2032 36\u2033 S",
            "10º30\u201936\u201dS",
            "10˚30\u00b436\u00b4\u00b4 s",
            "S 10°30'36''",
        ),
        *("10 30 36 S", "10:30:36S", "10-30-36S", "10d30m36sS", "-10d30m36s", "10 deg 30' 36.00\" S", "S10°30.6'"),
        *("10°30,6' South", "10.51°S", "10,51 S", "-10°30'36\"", "\N{MINUS SIGN}10 30 36", "-10.51°", "-1.051e1"),
    ],
)
def test_degrees_minutes_and_seconds(cell):
    assert degrees_of(cell, "latitude") == pytest.approx(-10.51, abs=1e-12)


def test_hemispheres_show_which_columns_are_a_place():
    sheet = sheet_of({"x": ["0°30'W", "179°E", "-0°15'"], "y": ["10°00'10\"N", "0°30'S", "45°N"]})
    (place,) = read_targets(sheet, ["x", "y"], Spelling())
    assert (place.kind, place.columns) == ("place", ("y", "x"))
    np.testing.assert_allclose(place.values, [[10 + 10 / 3600, -0.5], [-0.5, 179], [45, -0.25]])
    assert target(["10°30", "11°15"], "lat").values[:, 0].tolist() == [10.5, 11.25]
    assert target([100, 350], "long jump").values[:, 0].tolist() == [100, 350]


@pytest.mark.parametrize(
    "cell", ["-10°S", "N10°S", "10°E", "10°75'N", "10.5°30'N", '10°30"N', "10-30", "103036N", "10°O", "91°N"]
)
def test_a_doubtful_angle_is_refused_with_its_row(cell):
    with pytest.raises(InputError, match=r"row 2: v is .* no latitude"):
        target(["10°N", cell, "12°N"], kind=":latitude")


@pytest.mark.parametrize(
    ("cells", "message"),
    [(["10", "10°30", "11"], "not a number"), (["$5", "€5"], "one currency"), (["12%", "0.12"], r"0\.12% or 12%")],
)
def test_a_symbol_that_means_something_is_not_dropped(cells, message):
    with pytest.raises(InputError, match=f"row 2: .*{message}"):
        target(cells)


@pytest.mark.parametrize(("west", "east"), [(172, 188), (-10, 30), (-125, -65), (100, 300), (30, 330), (-180, 180)])
def test_longitudes_lie_on_one_line_in_either_convention(west, east):
    true = np.random.default_rng(0).uniform(west, east, 500).round(5)
    for written in (true % 360, (true + 180) % 360 - 180):
        np.testing.assert_allclose(unwrapped(written), true, atol=1e-9)
    assert unwrapped(true % 360).tolist() == unwrapped((true + 180) % 360 - 180).tolist()


def test_one_island_beyond_180_joins_its_neighbours_and_the_world_keeps_its_cut():
    assert unwrapped(np.r_[np.linspace(-170, -65, 50_000), 173]).max() == 295
    world = open_sheet("cities", (), None, None, 4000).cells["longitude"].to_numpy()
    assert unwrapped(world).tolist() == world.tolist()


@pytest.mark.parametrize(
    ("block", "cells", "wanted"),
    [
        ("v=100 BC..44 BC", ["101 BC", "100 BC", "-0043-12-31", "43 BC"], [1, 2]),
        ("v=1879-02..1879-03", ["1879-01-31", "1879-02-01", "1879-03-31 18:00", "1879-04-01"], [1, 2]),
        ("lon=170..190", [169, 170, -170, -169], [1, 2]),
        ("lon=170..-170", [169, 170, 190, 191], [1, 2]),
        ("lat=10°S..0°", ["11°S", "9°30'S", "0°30'S", "0°30'N"], [1, 2]),
    ],
)
def test_a_block_takes_the_same_spellings(block, cells, wanted):
    sheet = sheet_of({block.partition("=")[0]: cells})
    sides = Splitting(hold_out=block).sides(sheet, np.arange(4), np.ones(4, dtype=bool), Spelling(), 0)
    assert np.flatnonzero(sides == "test").tolist() == wanted


@pytest.mark.parametrize("prompting", [Prompting("v", None), Prompting(None, "{v}")])
def test_a_text_keeps_its_white_space(tmp_path, prompting):
    texts = ["a:\n", "\tb", " c ", "d\N{NO-BREAK SPACE}e\u0301", " \n"]
    (tmp_path / "t.jsonl").write_text("\n".join(json.dumps({"v": text}) for text in texts))
    pd.DataFrame({"v": texts, "n": 1}).to_csv(tmp_path / "t.csv", index=False)
    wanted = {"t.jsonl": [*texts[:4], ""], "t.csv": ["a:\n", "\tb", "c", "d é", ""]}
    for name, kept in wanted.items():
        rows = prompting.prompts(open_sheet(tmp_path / name, {"v"}, None, None))
        assert rows["text"].tolist() == kept
        assert rows["end"].tolist() == list(map(len, kept))
