"""What a released worldprobe stored must open in every later one. Never make these files again: add new ones."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import worldprobe as wp

STORED = Path(__file__).parent / "format1"


@pytest.mark.parametrize("kind", ["spatial", "table", "agent"])
def test_a_stored_run_opens_whole_and_gets_a_report(kind, tmp_path):
    folder = shutil.copytree(STORED / kind, tmp_path / kind)
    results, written = wp.write_report(folder), pd.read_csv(folder / "measurements.csv")
    assert results.measurements["value"].tolist() == pytest.approx(written["value"].tolist(), nan_ok=True)
    assert results.verdicts == json.loads((STORED / kind / "run.json").read_text())["verdicts"]
    assert results.directions
    page = results.report.read_text(encoding="utf-8")
    assert [name for name in results.verdicts if f'id="claim-{name}"' not in page] == []
    assert set(wp.compare(folder, out=tmp_path / "compared").table["claim"]) == set(results.verdicts)


def test_a_stored_probe_repeats_its_predictions_from_the_stored_activations():
    (store,) = (STORED / "table" / "activations").glob("model-*")
    found = wp.load_probe(STORED / "table").predict_activations(wp.load_activations(store))
    pd.testing.assert_frame_equal(found, wp.load_run(STORED / "table").predictions[list(found)], rtol=1e-4)


def test_a_stored_training_run_is_evaluated_and_extended(tmp_path):
    shutil.unpack_archive(STORED / "training.zip", tmp_path)
    folder = tmp_path / "training"
    before = (folder / "metrics.jsonl").read_text()
    assert wp.evaluate_dreamer(folder, episodes=4).query("metric == 'return'")["n"].tolist()[0] == 4
    wp.train_dreamer(out=folder, preset="smoke", environment="recall", steps=140)
    after = (folder / "metrics.jsonl").read_text()
    assert after.startswith(before)
    assert json.loads(after.splitlines()[-1])["updates"] > json.loads(before.splitlines()[-1])["updates"]
