import logging
import runpy
from pathlib import Path

import torch

import worldprobe as wp

WEEKDAYS = Path(__file__).parents[1] / "examples" / "weekdays.py"


def test_the_weekday_study_is_swept_compared_and_resumed(tiny_folder, tmp_path, caplog):
    assert len(WEEKDAYS.read_text().splitlines()) <= 80
    (tmp_path / "sweep.toml").write_text(f"study = '{WEEKDAYS}'\nmodels = ['{tiny_folder}']\nseeds = [0]")
    wp.sweep(tmp_path / "sweep.toml", out=tmp_path / "sweep")
    (folder,) = {path.parent for path in tmp_path.glob("sweep/*/run.json")}
    with caplog.at_level(logging.INFO, "worldprobe"):
        results = wp.run(runpy.run_path(WEEKDAYS)["study"], tiny_folder, out=folder)
    assert caplog.text.count("kept from before") == 2
    assert set(results.measurements["condition"]) >= {"model", "untrained", "embeddings", "shuffled"}
    # Random weights tell the days apart, and hold no week.
    assert results.verdicts["day_decodable"]["verdict"] == "supported"
    assert results.verdicts["day_learned"]["verdict"] != "supported"
    assert {row["experiment"] for row in results.verdicts["ordered"]["measurements"]} == {"circle"}
    assert "The week" in results.report.read_text(encoding="utf-8")
    assert set(wp.compare({"random": folder}, out=tmp_path / "compared").table["label"]) == {"random"}


def test_the_weekday_study_tells_a_circle_from_seven_unrelated_words(tmp_path):
    study = runpy.run_path(WEEKDAYS)["study"]
    on_a_circle, noise = (
        study.dataset().truth["day"].encoded,
        torch.randn(840, 7, generator=torch.Generator().manual_seed(0)),
    )
    planted = {"supported": torch.nn.functional.pad(on_a_circle, (0, 5)), "not supported": torch.eye(7).repeat(120, 1)}
    for verdict, states in planted.items():
        assert wp.run(study, states + noise / 10, out=tmp_path / verdict).verdicts["ordered"]["verdict"] == verdict
