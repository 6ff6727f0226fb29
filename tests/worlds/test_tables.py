"""A table gives the same dataset however it is saved, or an error that names the cause."""

import json
from datetime import date

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tables import AWKWARD, towns
from worldprobe import InputError
from worldprobe.tables.inputs import sheet as sheets
from worldprobe.tables.inputs.dates import date_text, year_of
from worldprobe.tables.inputs.prepared import prepare_table
from worldprobe.tables.inputs.prompts import Prompting, read_answers
from worldprobe.tables.inputs.sources import open_sheet
from worldprobe.tables.inputs.splits import Splitting
from worldprobe.tables.inputs.targets import Spelling, read_targets

TOWNS = towns(60)
TARGETS = ["lat", "lon", "founded", "=zone", "size"]
CSV = TOWNS.to_csv(index=False)


def dataset(table, targets=TARGETS, text="name", template=None, seed=0, sheet=None, encoding=None, **split):
    cells = open_sheet(table, {text, *targets}, sheet, encoding)
    return prepare_table(cells, targets, Prompting(text, template), Splitting(**split), Spelling(), None, seed)


def column(tmp_path, cells, delimiter=",", spec="v", **spelling):
    path = tmp_path / "column.csv"
    pd.DataFrame({"name": range(len(cells)), "v": cells}).to_csv(path, sep=delimiter, index=False)
    return read_targets(open_sheet(path, {"v"}, None, None), [spec], Spelling(**spelling))[0]


def workbook(path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"About": ["Some towns"]}).to_excel(book, sheet_name="Notes", index=False)
        typed = TOWNS.assign(
            founded=pd.to_datetime(TOWNS["founded"]), name=TOWNS["name"].astype(object).replace("1984", 1984)
        )
        typed.to_excel(book, sheet_name="Towns", index=False, startrow=3, startcol=1)
        book.sheets["Towns"]["A1"] = "Towns of the world"
        for row in book.sheets["Towns"].iter_rows():
            for cell in row:
                cell.data_type = "s" if cell.data_type == "f" else cell.data_type


def text_file(content, encoding="utf-8"):
    return lambda path: path.write_bytes(content.encode(encoding))


SAVED = {
    "plain.csv": text_file(CSV),
    "mark and windows.csv": text_file(CSV.replace("\n", "\r\n"), "utf-8-sig"),
    "tabs.tsv": text_file(TOWNS.to_csv(index=False, sep="\t")),
    "german.csv": text_file(
        TOWNS.assign(founded=pd.to_datetime(TOWNS["founded"]).dt.strftime("%d.%m.%Y")).to_csv(
            index=False, sep=";", decimal=","
        )
    ),
    "title.csv": text_file("Towns, by name; 2024\n,,,\n\n" + CSV),
    "empty rows.csv": text_file(CSV.replace("\n", "\n\n,,,,,,,\n", 5) + "\n\n"),
    "capitals.csv": text_file(TOWNS.rename(columns=lambda name: f" {name.upper()} ").to_csv(index=False)),
    "joined.csv": text_file(TOWNS[:30].to_csv(index=False) + TOWNS[30:].to_csv(index=False)),
    "pasted.csv": text_file(CSV.replace(" ", "\N{NO-BREAK SPACE}")),
    "indexed.csv": text_file(TOWNS.to_csv()),
    "thousands.csv": text_file(TOWNS.assign(size=TOWNS["size"].map("{:,.2f}".format)).to_csv(index=False)),
    "book.xlsx": workbook,
    "columns.parquet": lambda path: TOWNS.set_index("name").to_parquet(path),
    "lines.jsonl": text_file("\n".join(map(json.dumps, TOWNS.to_dict("records"))) + "\n\n"),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_rows(name, tmp_path):
    SAVED[name](tmp_path / name)
    found, clean = dataset(tmp_path / name), dataset(TOWNS)
    assert found.rows["name"].tolist()[: len(AWKWARD)] == AWKWARD
    pd.testing.assert_frame_equal(found.rows, clean.rows)
    assert [target.kind for target in found.targets] == ["place", "date", "class", "number"]
    np.testing.assert_allclose(found.targets[0].values, TOWNS[["lat", "lon"]])
    for one, other in zip(found.targets, clean.targets, strict=True):
        np.testing.assert_allclose(one.values, other.values, rtol=1e-12)
        assert one.classes == other.classes
    assert found.notes == []


@pytest.mark.parametrize(
    ("cells", "delimiter", "wanted"),
    [
        (["1.234", "5.678"], ",", [1.234, 5.678]),
        (["1,234", "0,5"], ";", [1.234, 0.5]),
        (["1,234", "1,234,567"], ",", [1234, 1234567]),
        (["1.234,5", "\N{MINUS SIGN}2"], ";", [1234.5, -2]),
        (["1\N{NO-BREAK SPACE}234", "$5", "12%", "(3)", "1e3", ".5"], ",", [1234, 5, 12, -3, 1000, 0.5]),
        (["1", "N/A", "", "2"], ",", [1, np.nan, np.nan, 2]),
        (["1986", "2001"], ",", [1986, 2001]),
        (
            ["2001-07-02 12:00", "2 July 2001", "Jan 1, 1850", "0079-01-01", "1999"],
            ",",
            [2001.5, 2001 + 182 / 365, 1850, 79, 1999],
        ),
        (["01/02/2001", "13/01/2001"], ",", [2001 + 31 / 365, 2001 + 12 / 365]),
        (["01/02/2001", "1/13/2001"], ",", [2001 + 1 / 365, 2001 + 12 / 365]),
        (["20010102", "19990101"], ",", [2001 + 1 / 365, 1999]),
    ],
)
def test_numbers_and_dates_as_people_write_them(tmp_path, cells, delimiter, wanted):
    np.testing.assert_allclose(column(tmp_path, cells, delimiter).values[:, 0], wanted, rtol=1e-12)


@pytest.mark.parametrize(
    ("cells", "delimiter", "message"),
    [
        (["1,234", "12"], ",", "line 2: v is '1,234', which may be 1234 or 1.234. Give decimal='.' or decimal=','"),
        (["1.234", "5.678"], ";", "may be 1.234 or 1234"),
        (["1.5", "2,5", "3.5"], ";", "line 3: v is '2,5', which is not a number"),
        (["1", "2", "three", "4"], ",", "line 4: v is 'three'"),
        (["12 km", "5 km", "12 km"], ",", "give v:class"),
        (["1", "inf", "2"], ",", "line 3"),
        (["01/02/2001", "03/04/2001"], ",", "may be 2001-02-01 or 2001-01-02. Give date_order='dmy' or mdy"),
        (["13/02/2001", "02/13/2001"], ",", "not a date"),
        (["1/2/01", "13/2/01"], ",", "year of four digits"),
        (["2001-02-30", "2001-02-03", "2001-02-04"], ",", "line 2"),
        ([f"word{letter}" for letter in "abcdefgh"], ",", "8 different"),
    ],
)
def test_a_doubt_is_an_error_with_its_place(tmp_path, cells, delimiter, message):
    with pytest.raises(InputError, match=message):
        column(tmp_path, cells, delimiter)


def test_options_settle_a_doubt(tmp_path):
    assert column(tmp_path, ["1,234", "12"], decimal=",").values[0] == 1.234
    assert date_text(column(tmp_path, ["01/02/2001"], date_order="mdy").values[0, 0]) == "2001-01-02"
    assert column(tmp_path, ["1", "2", "1", "2"], spec="v:class").classes == ("1", "2")


@given(st.dates(date(1, 1, 1), date(9998, 12, 31)))
@settings(max_examples=200, derandomize=True, deadline=None)
def test_a_date_comes_back_from_its_year(day):
    assert date_text(year_of(day.isoformat(), "dmy")) == day.isoformat()


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CSV.encode(), {"targets": ["sise"]}, "no column 'sise' in t.csv. Did you mean size?"),
        (CSV.encode(), {"template": "{knd} {name}"}, "Did you mean kind?"),
        (CSV.encode(), {"template": "{kind}"}, "does not hold the text"),
        (CSV.encode(), {"template": "{name"}, "braces"),
        (CSV.encode(), {"hold_out": "country=Lnd 3"}, "Did you mean Land 3?"),
        (CSV.encode(), {"split": "kind"}, "line 2: kind is .* names no side"),
        (CSV.encode(), {"targets": ["lon:latitude", "lat:longitude"]}, "no latitude"),
        (CSV.encode("cp1252"), {}, "`encoding`"),
        (CSV.encode("utf-16-le"), {}, "`encoding`"),
        (b"", {}, "no rows"),
        (CSV.replace("kind", "size", 1).encode(), {}, "2 columns named 'size'"),
        (CSV.replace("1984", "Leeds, Yorkshire", 1).encode(), {}, "line 6: there are 9 cells"),
        (CSV.replace("1984", '"Leeds', 1).encode(), {}, "line 6: the quotes"),
        (CSV.replace("1984", "long" * 6000, 1).encode(), {}, "line 6.* The limit is 20,000"),
        (f"{CSV}Total,,,,,,{TOWNS['size'].sum()},\n".encode(), {}, "line 62: this is the total"),
        (f"{CSV}Gesamt,,,,,,{TOWNS['size'].sum()},\n".encode(), {}, "line 62: this is the total"),
        (TOWNS[:5].to_csv(index=False).encode(), {"targets": ["size"]}, "too few rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_table_is_refused_with_the_cause(tmp_path, content, options, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        dataset(tmp_path / "t.csv", **options)


@pytest.mark.parametrize("name", ["plain.csv", "book.xlsx", "columns.parquet", "lines.jsonl"])
def test_too_many_rows_and_damaged_files_are_refused(name, tmp_path, monkeypatch):
    SAVED[name](tmp_path / name)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="more than 59 rows"):
        patch.setattr(sheets, "MOST_ROWS", 59)
        dataset(tmp_path / name)
    (tmp_path / name).write_bytes(b'"PK broken')
    with pytest.raises(InputError, match=name):
        dataset(tmp_path / name)


def test_a_named_encoding_is_read(tmp_path):
    (tmp_path / "t.txt").write_bytes(TOWNS.to_csv(index=False, sep="\t").encode("utf-16"))
    assert dataset(tmp_path / "t.txt", encoding="utf-16").rows["name"].tolist() == TOWNS["name"].tolist()


def test_rows_with_no_target_or_text_are_counted():
    table = TOWNS.copy()
    table.loc[[2, 9], "size"], table.loc[4, "name"] = np.nan, None
    found = dataset(table, ["size"])
    assert found.rows["split"][[2, 9, 4]].tolist() == ["no target", "no target", "no text"]
    assert found.notes == [
        "1 row has no text and is left out (row 5).",
        "2 rows have no size, and cannot train or test its probe (row 3, row 10).",
    ]


def test_a_slot_takes_a_format_as_in_examine(tmp_path):
    path = tmp_path / "wars.csv"
    path.write_text("year,share,a:2\n5,0.25,x\n32,1,y\n,1,z\n")
    prompting = Prompting("year", "{a:2} had {share:.0%} in 17{Year:02}")
    sheet = open_sheet(path, prompting.columns, None, None)
    prompts = prompting.prompts(sheet)
    assert prompts["text"].tolist() == ["x had 25% in 1705", "y had 100% in 1732", ""]
    assert prompts.loc[0, ["name", "start", "end"]].tolist() == ["05", 15, 17]
    assert read_answers(sheet, "{year:03}", prompts[:2].assign(row=[1, 2], split="train")) == ("005", "032")


def test_a_split_that_repeated_names_empty_says_so():
    table = TOWNS.assign(name=["Alba", "Brno"] * 30, region=[f"region {row // 6}" for row in range(60)])
    with pytest.raises(InputError, match="rows are left out, whose text is also held out"):
        dataset(table, group="region")


def test_the_span_is_the_names_own_slot():
    table = TOWNS.assign(kind=TOWNS["name"])
    for row in dataset(table, template="{Kind}'s {name} {{is}}").rows.itertuples():
        assert row.text == f"{row.name}'s {row.name} {{is}}"
        assert (row.start, row.end) == (len(row.name) + 3, 2 * len(row.name) + 3)


@given(st.integers(0, 2**31 - 1), st.sampled_from([{}, {"group": "country"}, {"hold_out": "founded=1950..1969"}]))
@settings(max_examples=20, derandomize=True, deadline=None)
def test_equal_texts_never_fall_on_two_sides_of_our_split(seed, split):
    table = towns(300, seed)
    table.loc[200:, "name"] = table["name"][:100].str.upper().to_numpy()
    rows = dataset(table, seed=seed, **split).rows.assign(country=table["country"], founded=table["founded"])
    used = rows[rows["split"].isin(["train", "validation", "test"])]
    assert used.groupby(used["name"].str.lower())["split"].nunique().max() == 1
    assert (len(used) == 300) == (not split)
    if "group" in split:
        assert used.groupby("country")["split"].nunique().max() == 1
    if "hold_out" in split:
        assert (rows["split"] == "test").equals(rows["founded"].between("1950", "1970"))
    else:
        assert (rows["split"] == "test").mean() == pytest.approx(0.2, abs=0.04)


@pytest.mark.parametrize(
    ("name", "test", "train"), [("is_test", True, False), ("is_train", 0, 1), ("part", "Test", "train")]
)
def test_a_users_split_is_kept_and_its_leaks_are_counted(name, test, train):
    table = TOWNS.assign(**{name: [train] * 45 + [test] * 15})
    table.loc[[50, 51], "name"] = table["name"][10]
    found = dataset(table, split=name)
    assert (found.rows["split"] == "test").tolist() == [False] * 45 + [True] * 15
    assert set(found.rows["split"][:45]) == {"train", "validation"}
    assert found.leaks == 2
    assert "2 test rows have the same text" in found.notes[0]


def test_the_cities_need_no_file():
    sheet = open_sheet("cities", (), None, None, 500)
    paris = sheet.cells.query("name == 'Paris'").iloc[0]
    assert (round(paris["latitude"]), round(paris["longitude"]), paris["country"]) == (49, 2, "France")
    assert len(sheet) == 500
    assert "GeoNames" in sheet.credit
