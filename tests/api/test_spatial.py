import json
import shutil
from types import SimpleNamespace

import pandas as pd
import pytest
import torch

import worldprobe as wp
from tests.marks import thorough
from tests.tiny import save_tiny, tiny_model
from worldprobe.core import loop


def smoke(model, out, **options):
    return wp.spatial(model, out=out, **{"preset": "smoke", "experiments": "inverse"} | options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("experiments", ["decode", thorough("paper")])
@pytest.mark.thorough
def test_the_study_runs_on_a_real_model(experiments, tmp_path):
    results = smoke("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "run", experiments=experiments, controls=False)
    record = json.loads((results.path / "run.json").read_text())
    assert results.settings["layers"] == [9, 17, 26]
    assert len(record["model"]["revision"]) == 40
    decoded = results.measurements.query("experiment == 'decode' and variant == 'layers' and item == 'all'")
    accuracy = decoded.set_index(decoded["site"].astype(int))["value"]
    # The embedding of the last noun cannot hold the relation. Later layers do.
    assert accuracy[0] == pytest.approx(1 / 6, abs=1e-4)
    assert accuracy.max() > 0.7
    assert results.report.stat().st_size > 100_000


def test_a_run_folder_holds_what_is_promised(smoke_run):
    results = wp.load_run(smoke_run)
    table = results.measurements
    assert list(table)[:6] == ["experiment", "variant", "condition", "site", "item", "metric"]
    assert not table.drop(columns=["value", "low", "high", "n"]).duplicated().any()
    claims = ["decodable", "geometric", "learned", "beyond_inputs", "specific", "bound", "relational", "causal"]
    assert list(results.verdicts) == claims
    assert results.directions["decode/ridge_weights/2"].shape == (6, 32)
    stored = wp.load_activations(next((smoke_run / "activations").glob("model-statements-*")))
    assert stored[2].shape == (len(stored.rows), 32)


def test_a_notebook_shows_the_report_and_a_terminal_the_summary(smoke_run):
    results = wp.load_run(smoke_run)
    assert repr(results) == f"{results.summary}\n\nReport: {results.report}"


@pytest.mark.thorough
def test_an_interrupted_run_resumes_to_the_result_of_an_unbroken_one(tiny_folder, tmp_path, monkeypatch):
    experiments, begun, run_experiment = ["inverse", "binding"], [], loop.run_experiment
    unbroken = smoke(tiny_folder, tmp_path / "unbroken", experiments=experiments, layers=1)

    def stops_once(study, context, name):
        begun.append(name)
        if begun == experiments:
            raise KeyboardInterrupt
        return run_experiment(study, context, name)

    monkeypatch.setattr(loop, "run_experiment", stops_once)
    with pytest.raises(KeyboardInterrupt):
        smoke(tiny_folder, tmp_path / "broken", experiments=experiments, layers=1)
    so_far = wp.load_run(tmp_path / "broken").verdicts
    assert so_far["geometric"] == unbroken.verdicts["geometric"] and so_far["bound"]["verdict"] == "not run"
    resumed = smoke(tiny_folder, tmp_path / "broken", experiments=experiments, layers=1)
    assert begun == ["inverse", "binding", "binding"]
    pd.testing.assert_frame_equal(resumed.measurements, unbroken.measurements)
    assert resumed.verdicts["bound"] == unbroken.verdicts["bound"]


@pytest.mark.thorough
def test_further_experiments_join_a_run(tiny_folder, tmp_path):
    first = smoke(tiny_folder, tmp_path / "run", layers=1)
    assert first.verdicts["bound"]["verdict"] == "not run"
    both = smoke(tiny_folder, tmp_path / "run", experiments="binding", layers=1)
    assert set(both.measurements["experiment"]) == {"inverse", "binding", "claims"}
    assert both.verdicts["geometric"] == first.verdicts["geometric"]
    assert both.verdicts["bound"]["verdict"] == "inconclusive"


def test_without_controls_the_claims_that_need_them_are_not_run(tiny_folder, tmp_path):
    results = smoke(tiny_folder, tmp_path / "run", controls=False)
    assert set(results.measurements["condition"]) == {"model"}
    assert results.verdicts["learned"]["verdict"] == results.verdicts["beyond_inputs"]["verdict"] == "not run"
    assert "--no-controls" not in results.verdicts["learned"]["command"]
    assert results.verdicts["geometric"]["verdict"] == "inconclusive"


def test_another_run_is_never_overwritten(smoke_run, tiny_folder, tmp_path):
    folder = shutil.copytree(smoke_run, tmp_path / "run")
    before = contents(folder)
    with pytest.raises(wp.InputError, match=r"holds another run \(seed is 0, not 1\)"):
        smoke(tiny_folder, folder, seed=1)
    assert contents(folder) == before


def test_new_weights_under_an_old_name_are_another_run(tmp_path):
    smoke(save_tiny(tmp_path / "model"), tmp_path / "run", controls=False)
    with pytest.raises(wp.InputError, match=r"holds another run \(weights is"):
        smoke(save_tiny(tmp_path / "model", seed=1), tmp_path / "run", controls=False)


def test_someone_elses_files_are_left_alone(tiny_folder, tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(wp.InputError, match="such as thesis"):
        smoke(tiny_folder, tmp_path)
    assert contents(tmp_path) == {tmp_path / "thesis.tex": b"mine"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": [2, 9]}, "no layer 9.* to 4"),
        ({"layers": []}, "no layers"),
        ({"experiments": "bindng"}, "Did you mean binding"),
        ({"preset": "fast"}, "smoke, quick, paper"),
        ({"seed": -1}, "whole number"),
        ({"dtype": "int8"}, "float32, bfloat16"),
        ({"device": "abacus"}, "abacus"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(tiny_folder, tmp_path, options, message):
    with pytest.raises(wp.InputError, match=message):
        smoke(tiny_folder, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_a_short_context_is_refused_before_the_first_experiment(tmp_path):
    lm = tiny_model("gpt2", max_position_embeddings=40)
    with pytest.raises(wp.InputError, match="too short for the prompts of: binding"):
        smoke(lm, tmp_path / "run", experiments=["inverse", "binding"])
    assert not list(tmp_path.rglob("*.safetensors"))
    assert len(smoke(lm, tmp_path / "run", layers=1).measurements)


def test_too_little_memory_or_disk_is_refused_before_the_weights_load(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "worldprobe.subjects.language.subject.load_source", lambda *_, **__: pytest.fail("The weights were loaded.")
    )
    with monkeypatch.context() as patch:
        patch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=2**20))
        with pytest.raises(wp.InputError, match=r"The study of .* needs about .* GiB"):
            smoke(tiny_folder, tmp_path / "run", device="cpu")
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(wp.InputError, match="smaller `preset`"):
        smoke(tiny_folder, tmp_path / "run")


def test_a_model_that_is_being_steered_is_refused(tmp_path):
    lm = tiny_model()
    with wp.steer(lm, layer=1, vector=torch.ones(32)), pytest.raises(wp.InputError, match="being steered"):
        smoke(lm, tmp_path / "run")


def test_a_run_from_a_later_version_says_so(smoke_run, tmp_path):
    folder = shutil.copytree(smoke_run, tmp_path / "run")
    record = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(record | {"format": 99}))
    with pytest.raises(wp.InputError, match="99"):
        wp.load_run(folder)
