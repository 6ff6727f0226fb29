"""What a released worldprobe stored must open in every later one. Never make these files again: add new ones."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import worldprobe as wp

HERE = Path(__file__).parent
STORED = HERE / "format1"
RUNS = [f"format{version}/{kind}" for version in (1, 2) for kind in ("spatial", "table", "agent")] + ["format2/own"]


@pytest.mark.parametrize("kind", RUNS)
def test_a_stored_run_opens_whole_and_gets_a_report(kind, tmp_path):
    folder = shutil.copytree(HERE / kind, tmp_path / kind)
    results, written = wp.write_report(folder), pd.read_csv(folder / "measurements.csv")
    assert results.measurements["value"].tolist() == pytest.approx(written["value"].tolist(), nan_ok=True)
    assert results.verdicts == json.loads((HERE / kind / "run.json").read_text())["verdicts"]
    assert results.directions
    page = results.report.read_text(encoding="utf-8")
    assert [name for name in results.verdicts if f'id="claim-{name}"' not in page] == []
    assert 'id="scores-1"' in page
    assert (folder / "run.json").read_bytes() == (HERE / kind / "run.json").read_bytes()
    assert set(wp.compare(folder, out=tmp_path / "compared").table["claim"]) == set(results.verdicts)


def test_a_cut_table_of_format_1_is_named(tmp_path):
    file = shutil.copytree(STORED / "table", tmp_path / "run") / "measurements.csv"
    file.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[:-3]))
    with pytest.raises(wp.InputError, match=r"measurements\.csv is damaged"):
        wp.load_run(file.parent)


def test_a_studys_own_labels_keep_their_types():
    own = wp.load_run(HERE / "format2" / "own").measurements.query("experiment == 'own'")
    assert own[["tried", "temperature"]].to_numpy().tolist() == [["often", 0.5]]


@pytest.mark.parametrize("version", ["format1", "format2"])
def test_a_stored_probe_repeats_its_predictions_from_the_stored_activations(version):
    run = HERE / version / "table"
    (store,) = (run / "activations").glob("model-*")
    found = wp.load_probe(run).predict_activations(wp.load_activations(store))
    pd.testing.assert_frame_equal(found, wp.load_run(run).predictions[list(found)], rtol=1e-4)


def test_a_stored_training_run_is_evaluated_and_extended(tmp_path):
    shutil.unpack_archive(STORED / "training.zip", tmp_path)
    folder = tmp_path / "training"
    before = (folder / "metrics.jsonl").read_text()
    assert wp.evaluate_dreamer(folder, episodes=4).query("metric == 'return'")["n"].tolist()[0] == 4
    wp.train_dreamer(out=folder, preset="smoke", environment="recall", steps=140)
    after = (folder / "metrics.jsonl").read_text()
    assert after.startswith(before)
    assert json.loads(after.splitlines()[-1])["updates"] > json.loads(before.splitlines()[-1])["updates"]
