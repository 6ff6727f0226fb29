"""Whole table runs on awkward places, dates, labels and file names, and the advice that their messages give."""

import os
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import save

import worldprobe as wp
from tests.marks import thorough
from tests.tables import holding, noise
from tests.tiny import tiny_model

ROWS = 120
TABLE = pd.DataFrame({"y": noise(ROWS, 0, 1)[:, 0].astype(float).round(4)})
STATES = holding(TABLE["y"], 1, strength=20)


@pytest.fixture
def probe(tmp_path_factory):
    def run(table=TABLE, activations=STATES, target="y", **options):
        return wp.probe(table, activations=activations, target=target, out=tmp_path_factory.mktemp("run"), **options)

    return run


def test_places_across_180_give_one_result_in_either_convention(probe, tmp_path):
    north, east = np.random.default_rng(0).uniform([-22, 172], [-12, 188], (ROWS, 2)).T
    states, signed = holding(np.c_[north, east], strength=100), (east + 180) % 360 - 180
    one, other = (probe(pd.DataFrame({"lat": north, "lon": lon}), states, ["lat", "lon"]) for lon in (east, signed))
    pd.testing.assert_frame_equal(one.measurements, other.measurements)
    pd.testing.assert_frame_equal(one.predictions, other.predictions)
    assert one.report.read_bytes() == other.report.read_bytes()
    assert one.predictions["error_place"].mean() < 15
    np.testing.assert_allclose(one.predictions["true_lon"], signed)
    saved = wp.load_probe(one.path).predict_activations(states)["predicted_lon"]
    np.testing.assert_allclose(saved, one.predictions["predicted_lon"])
    assert saved.abs().max() <= 180
    assert wp.compare([one.path, other.path], out=tmp_path).left_out == {}


def test_years_before_1_are_predicted_as_dates(probe):
    years = np.arange(ROWS) * 10 + 101
    table = pd.DataFrame({"y": [f"15 March {year} BC" for year in years]})
    predictions = probe(table, holding(-years, strength=1000)).predictions
    assert predictions["true_y"].tolist() == [f"-{year - 1:04}-03-15" for year in years]
    true, predicted = (np.array(predictions[name].tolist(), "datetime64[D]") for name in ("true_y", "predicted_y"))
    np.testing.assert_allclose(np.abs(true - predicted).astype(int) / 365.25, predictions["error_y"], atol=0.01)
    assert predictions["error_y"].max() < 3


def test_a_texts_last_line_break_is_the_token_that_is_read(tmp_path):
    lm, texts = tiny_model(), [f"cup {number}" + "\n" * (number % 2) for number in range(40)]
    options = {"text": "text", "target": "y", "layers": 1, "controls": False}
    results = wp.probe(TABLE[:40].assign(text=texts), model=lm, out=tmp_path, **options)
    (store,) = tmp_path.glob("activations/model-*")
    torch.testing.assert_close(wp.load_activations(store)[1], wp.capture(lm, texts, layers=1)[1])
    assert "20 rows have a text that ends in white space" in results.summary.replace("\n", " ")


@pytest.mark.parametrize("sites", [["1.1", "1.10"], ["007", "07"], ["1e3", "inf"], ["False", "True"], ["NA", "nan"]])
def test_labels_stay_text(probe, tmp_path, sites):
    results = probe(
        TABLE.set_axis([sites[0]], axis=1), dict(zip(sites, [noise(ROWS, 2), STATES], strict=True)), sites[0]
    )
    assert set(results.measurements["site"].dropna()) == set(sites)
    assert set(results.measurements["item"]) == {sites[0]}
    assert f"Model: {sites[1]}." in results.report.read_text(encoding="utf-8")
    assert set(wp.compare(results.path, out=tmp_path).table["site"]) == {sites[1], ""}


def test_layers_stay_integers(probe):
    assert probe(activations=[STATES]).measurements["site"].dtype == np.int64


@pytest.mark.parametrize(
    ("stem", "suffix"),
    [
        thorough(os.fsdecode(b"caf\xe9"), ".xlsx"),
        (os.fsdecode(b"caf\xe9"), ".parquet"),
        thorough("w" * 245, ".csv"),
        ("é" * 124, ".csv"),
    ],
    ids=["latin-1 workbook", "latin-1 parquet", "long", "long in bytes"],
)
def test_any_name_of_a_file_will_do(tmp_path, monkeypatch, stem, suffix):
    monkeypatch.chdir(tmp_path)
    write = {".xlsx": TABLE.to_excel, ".parquet": TABLE.to_parquet, ".csv": TABLE.to_csv}[suffix]
    write(f"table{suffix}", index=False)
    (tmp_path / f"table{suffix}").rename(stem + suffix)
    stem_of_states = stem[:100]
    (tmp_path / f"{stem_of_states}.safetensors").write_bytes(save({"h": STATES}))
    options = {"target": "y", "activations": f"{stem_of_states}.safetensors"}
    results = wp.probe(stem + suffix, **options)
    assert results.predictions["true_y"].tolist() == TABLE["y"].tolist()
    shown = stem.replace("\udce9", "\\xe9")
    assert f"{shown[:100]}.safetensors, on {shown}{suffix}" in results.report.read_text(encoding="utf-8")

    assert wp.probe(stem + suffix, out=stem, **options).verdicts == results.verdicts
    assert set(wp.compare(stem).table["run"]) == {shown}


def test_a_nul_is_named_with_its_line_and_utf_16_with_its_option(probe, tmp_path):
    text = TABLE.assign(note="a").to_csv(index=False)
    (tmp_path / "t.csv").write_text(text.replace("a\n", "a\0\n", 1))
    with pytest.raises(wp.InputError, match="line 2: there is a NUL"):
        probe(tmp_path / "t.csv")
    (tmp_path / "t.csv").write_text(text, "utf-16-le")
    with pytest.raises(wp.InputError, match="encoding='utf-16-le'"):
        probe(tmp_path / "t.csv")
    assert probe(tmp_path / "t.csv", encoding="utf-16-le").predictions["true_y"].tolist() == TABLE["y"].tolist()


@pytest.mark.parametrize(
    ("name", "option", "message"),
    [
        ("a.pt", "activations", "torch.save"),
        ("a.safetensors", "activations", "torch.save"),
        ("a.npy", "activations", "torch.save"),
        ("a.zip", "activations", "Unpack it"),
        ("a.pt", "table", "arrays, not a table"),
        ("a.zip", "table", "Unpack it"),
    ],
)
def test_a_sound_file_of_another_kind_is_called_what_it_is(probe, tmp_path, name, option, message):
    if name.endswith(".zip"):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("t.csv", TABLE.to_csv())
    else:
        with (tmp_path / name).open("wb") as file:
            torch.save(torch.from_numpy(STATES), file)
    with pytest.raises(wp.InputError, match=message):
        probe(**{option: tmp_path / name})


def test_too_few_test_rows_are_counted_truly(probe):
    few = probe(TABLE.assign(is_test=np.arange(ROWS) < 2), split="is_test")
    assert "2 test rows are too few" in few.verdicts["y_decodable"]["sentence"]
    is_test = np.arange(ROWS) < 30
    alike = probe(pd.DataFrame({"y": TABLE["y"].mask(is_test, 0.1), "is_test": is_test}), split="is_test")
    assert alike.verdicts["y_decodable"]["verdict"] == "inconclusive"
    assert "undefined on these 30 test rows" in alike.verdicts["y_decodable"]["sentence"]


def test_the_advice_on_equal_rows_fits_the_options_given(probe):
    table, states = pd.concat([TABLE, TABLE], ignore_index=True), np.r_[STATES, STATES]
    apart = probe(table.assign(lot=np.arange(2 * ROWS)), states, group="lot").summary.replace("\n", " ")
    assert "Give equal rows the same lot" in apart
    assert "--group" not in apart
    assert "same activations" not in probe(table.assign(lot=np.arange(2 * ROWS) % ROWS), states, group="lot").summary


def test_the_smoke_preset_samples_the_cities(probe):
    predictions = probe("cities", noise(4000, 0, 4), "population", preset="smoke").predictions
    sampled = predictions.query("split != 'not sampled'")["row"]
    assert len(sampled) == 300
    assert sampled.median() == pytest.approx(2000, abs=300)
