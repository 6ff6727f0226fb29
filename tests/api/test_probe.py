"""The table study on planted truth beside nulls, and on a model beside plain transformers and scikit-learn."""

import csv
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file as load_numpy
from safetensors.torch import save_file
from scipy.stats import spearmanr
from sklearn.linear_model import RidgeCV
from sklearn.metrics import mean_absolute_error, r2_score
from sklearn.metrics.pairwise import haversine_distances

import worldprobe as wp
from tests.awkward import drifting
from tests.language.reference import forward
from tests.marks import thorough
from tests.tables import AWKWARD, holding, noise, towns
from tests.tiny import tiny_model

TOWNS = towns(1200)
SIZE = holding(TOWNS["size"])


def verdicts(results, target="size"):
    return [results.verdicts[f"{target}_{claim}"]["verdict"] for claim in ("decodable", "linear", "learned")]


def figure(results, **labels):
    labels = {"experiment": "decode", "condition": "model", "probe": "ridge"} | labels
    (value,) = results.measurements.query(" and ".join(f"{name} == {one!r}" for name, one in labels.items()))["value"]
    return value


@pytest.fixture
def probe(tmp_path_factory):
    def run(activations, table=TOWNS, target="size", **options):
        return wp.probe(table, activations=activations, target=target, out=tmp_path_factory.mktemp("run"), **options)

    return run


def test_a_recording_is_judged_only_once_it_is_split_by_time(probe):
    subject, y, _ = drifting(np.random.default_rng(0), memory=0.9, noise=0.5, is_held=True, rows=1_000)
    table = pd.DataFrame({"size": y, "day": pd.date_range("2001-01-01", periods=len(y))})
    results = probe(subject.states, table, time="day")
    assert verdicts(results)[0] == "supported"
    assert set(results.predictions["split"][750:]) == {"test"}
    unrelated, y, _ = drifting(np.random.default_rng(0), rows=1_000)
    found = probe(unrelated.states, table.assign(size=y)).verdicts["size_decodable"]
    assert found["verdict"] == "inconclusive" and "--time" in found["sentence"]


def test_a_planted_code_is_found_at_its_layer_and_unit(probe):
    results = probe(np.stack([noise(1200, 1), SIZE, noise(1200, 2)], axis=1), untrained=[noise(1200, 3)] * 3)
    assert verdicts(results) == ["supported"] * 3
    assert results.verdicts["size_decodable"]["site"] == 1
    assert figure(results, site=1, metric="r2") == pytest.approx(4 / 5, abs=0.06)
    assert figure(results, site=1, metric="r2", condition="shuffled") < 0.15
    neurons = results.measurements.query("experiment == 'neurons' and condition == 'model'")
    assert neurons["source"].tolist()[:2] == ["unit 3"] * 2
    assert (neurons["value"][:2] > 0.8).all()


def test_noise_earns_nothing(probe):
    assert verdicts(probe(noise(1200, 1), untrained=noise(1200, 2))) == ["not supported"] * 3


def test_what_an_untrained_network_also_holds_is_not_learned(probe):
    assert verdicts(probe(SIZE, untrained=holding(TOWNS["size"], 1, 3.0))) == [
        "supported",
        "supported",
        "not supported",
    ]


def test_a_bent_code_is_not_linear_even_beside_a_few_huge_rows(probe):
    states = noise(1200, 1, 6)
    table = TOWNS.assign(size=states[:, 0] + 2 * np.abs(states[:, 1]))
    states[::100, 5] = 1e5
    assert verdicts(probe(states, table)) == ["supported", "not supported", "not run"]


@pytest.mark.thorough
def test_a_code_for_the_group_alone_fails_a_split_by_group(probe):
    country = pd.factorize(TOWNS["country"])[0] * 4 + np.arange(1200) % 4
    table = TOWNS.assign(country=country, size=noise(120, 1, 1)[country])
    states = noise(120, 2, 200)[country] + noise(1200, 3, 200) / 10
    by_row = probe(states, table).verdicts["size_decodable"]
    assert by_row["verdict"] == "inconclusive" and by_row["low"] > 0.9 and "--group" in by_row["sentence"]
    assert verdicts(probe(states, table, group="country"))[0] != "supported"


def test_a_block_is_judged_against_the_training_mean(probe):
    years = pd.to_datetime(TOWNS["founded"]).dt.year
    results = probe(holding(years, strength=5), target="founded", hold_out="founded=1990..1999")
    assert figure(results, metric="r2") < 0 < 0.9 < figure(results, metric="skill")
    assert verdicts(results, "founded")[0] == "supported"


def test_every_score_is_that_of_the_saved_predictions(probe):
    table = TOWNS.assign(size=1.7e9 + TOWNS["size"] / 100)
    table.loc[:99, "size"] = np.nan
    states = holding(np.c_[TOWNS[["lat", "lon", "size"]], pd.get_dummies(TOWNS["=zone"])])
    results = probe(states, table, ["lat", "lon", "size", "=zone"], text="name")
    assert results.predictions["text"].tolist() == TOWNS["name"].tolist()
    assert results.predictions["predicted_size"].notna().all()
    test = results.predictions.query("split == 'test'")
    for name in ("lat", "lon", "size"):
        true, predicted = test[[f"true_{name}", f"predicted_{name}"]].dropna().to_numpy().T
        wanted = {"r2": r2_score, "mae": mean_absolute_error, "spearman": lambda *pair: spearmanr(*pair)[0]}
        for metric, score in wanted.items():
            assert figure(results, item=name, metric=metric) == pytest.approx(score(true, predicted), rel=1e-4)
        assert r2_score(true, predicted) > 0.7
    places = (
        np.radians(test[[f"{side}_lat", f"{side}_lon"]].clip([-90, -999], [90, 999], axis=1))
        for side in ("true", "predicted")
    )
    assert figure(results, metric="km") == pytest.approx(
        6371 * haversine_distances(*places).diagonal().mean(), rel=1e-4
    )
    right = (test["true_=zone"] == test["predicted_=zone"]).mean()
    assert figure(results, item="=zone", metric="accuracy") == pytest.approx(right, abs=1e-5)
    assert right > 0.9


@pytest.mark.thorough
def test_every_kind_of_file_gives_the_same_measurements(probe, tmp_path):
    table, layers = TOWNS[:200], [torch.tensor(states[:200]).bfloat16() for states in (noise(1200, 1), SIZE)]
    stacked = torch.stack(layers).float().numpy()
    np.save(tmp_path / "layers first.npy", stacked.astype(">f8"))
    np.savez_compressed(tmp_path / "named.npz", **{"1": stacked[1], "0": stacked[0], "labels": np.arange(200)})
    save_file(dict(zip("01", layers, strict=True)), tmp_path / "half.safetensors")
    wanted = probe(tuple(layers), table).measurements
    for path in sorted(tmp_path.iterdir()):
        pd.testing.assert_frame_equal(probe(path, table).measurements, wanted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda states: states[:-1], "has 1,199 rows .* the table has 1,200"),
        (
            lambda states: {"h": np.where(np.arange(1200)[:, None] == 17, np.nan, states)},
            "nan in 'h', at row 17, column 0",
        ),
        (lambda states: states[:, 0], "Reshape"),
        (lambda states: states.astype(str), "real numbers"),
        (lambda states: "nowhere.npy", "no file nowhere.npy"),
    ],
)
def test_bad_activations_are_refused_with_the_place(tmp_path, change, message):
    with pytest.raises(wp.InputError, match=message):
        wp.probe(TOWNS, activations=change(SIZE), target="size", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_pickle_is_never_loaded(probe, tmp_path):
    np.save(tmp_path / "objects.npy", SIZE.astype(object))
    with pytest.raises(wp.InputError, match="Python objects"):
        probe(tmp_path / "objects.npy")


def test_equal_activations_on_two_sides_are_warned_of(probe):
    assert "the same activations" in probe(np.r_[SIZE[:100], SIZE[:100]], TOWNS[:200]).summary.replace("\n", " ")


@pytest.mark.parametrize("at", [thorough("last"), "mean"])
def test_a_model_is_read_and_scored_as_plain_transformers_and_ridge_do(at, tmp_path):
    lm, table, states = tiny_model(), TOWNS[:500].assign(is_test=np.arange(500) % 5 == 0), []
    before = len(lm.tokenizer("Here:")["input_ids"])
    for name in table["name"]:
        every = forward(lm, lm.tokenizer(f"Here: {name}")["input_ids"])[0][2]
        states.append(every[-1] if at == "last" else every[before:].mean(dim=0))
    X, test = torch.stack(states).double().numpy(), table["is_test"]
    y = X @ noise(32, 1, 1)[:, 0]
    y += y.std() * noise(500, 2, 1)[:, 0] / 2
    options = {"text": "name", "template": "Here: {name}, as ever", "target": "y", "split": "is_test", "layers": 2}
    results = wp.probe(table.assign(y=y), model=lm, at=at, out=tmp_path, **options)
    wanted = RidgeCV(np.logspace(-3, 4, 30)).fit(X[~test], y[~test]).score(X[test], y[test])
    assert figure(results, metric="r2") == pytest.approx(wanted, abs=0.01)
    controls = {"untrained", "embeddings", "inputs", "outputs", "shuffled"}
    assert set(results.measurements.query("experiment == 'decode'")["condition"]) == {"model", *controls}

    (store,) = (tmp_path / "activations").glob("model-*")
    shards = [load_numpy(path) for path in sorted(store.glob("*.safetensors"))]
    stored = pd.concat(pd.DataFrame(shard["2"], index=shard["row"]) for shard in shards).sort_index()
    assert (
        pd.read_parquet(store / "rows.parquet")["text"].str.removesuffix(", as ever").str[6:].tolist()
        == table["name"].tolist()
    )
    np.testing.assert_allclose(stored[8:], X[8:], atol=1e-4)


def test_a_text_beyond_the_context_is_named_and_leaves_the_folder_free(tmp_path):
    table, options = TOWNS[:30].copy(), {"text": "name", "target": "size", "model": tiny_model(), "layers": 1}
    table.loc[11, "name"] = "cup " * 600
    with pytest.raises(wp.InputError, match=r"row 12 .* holds 512"):
        wp.probe(table, out=tmp_path, **options)
    assert len(wp.probe(TOWNS[:30], out=tmp_path, **options).predictions) == 30


def test_a_planted_neuron_of_the_model_is_the_closest(tmp_path):
    lm = tiny_model("gpt2")
    states = wp.capture(lm, TOWNS["name"][:400], layers=1)[1]
    direction = torch.linalg.svd(states - states.mean(dim=0)).Vh[0]
    lm.model.transformer.h[2].mlp.c_fc.weight.data[:, 41] = -direction
    table = TOWNS[:400].assign(y=(states @ direction).numpy())
    found = wp.probe(table, text="name", target="y", model=lm, layers=1, controls=False, out=tmp_path).measurements
    cosine, alone = found.query("experiment == 'neurons'")[:2].itertuples()
    assert cosine.source == "block 3, mlp.c_fc, neuron 41"
    assert (cosine.value, alone.value) == pytest.approx((-1, 1), abs=0.01)


def test_a_saved_probe_repeats_its_run_from_texts_and_from_activations(table_run, tmp_path):
    saved = wp.load_probe(shutil.copy(table_run / "probe.safetensors", tmp_path))
    wanted = wp.load_run(table_run).predictions.filter(like="predicted_")
    for found in (saved.predict(towns(150)), saved.predict_activations(next(table_run.glob("activations/model-*")))):
        pd.testing.assert_frame_equal(
            found.drop(columns="predicted_founded"), wanted.drop(columns="predicted_founded"), atol=0.01
        )
        assert (
            pd.to_datetime(found["predicted_founded"]) - pd.to_datetime(wanted["predicted_founded"])
        ).abs().max().days <= 1
    with pytest.raises(wp.InputError, match="no column 'kind'"):
        saved.predict(["Leeds"])
    with pytest.raises(wp.InputError, match="other weights"):
        wp.load_probe(table_run, tiny_model(seed=1)).predict(towns(9))


def test_text_stays_text_in_every_csv(table_run):
    assert {path.name for path in table_run.glob("*.csv")} == {"measurements.csv", "predictions.csv"}
    for path in table_run.glob("*.csv"):
        cells = {cell for row in csv.reader(path.read_text(encoding="utf-8").splitlines()) for cell in row}
        assert not [cell for cell in cells if cell.startswith(("=", "@", "+"))]
        assert cells & {"'=zone", "'=1+1"}
    results = wp.load_run(table_run)
    assert "=zone" in set(results.measurements["item"])
    assert results.predictions["text"].tolist()[: len(AWKWARD)] == AWKWARD


def test_the_same_call_resumes_and_another_table_is_refused(tmp_path, monkeypatch):
    options = {"activations": SIZE[:100], "target": "size", "out": tmp_path}
    first = wp.probe(TOWNS[:100], **options)
    monkeypatch.setattr("worldprobe.core.loop.run_experiment", lambda *_: pytest.fail("It was measured again."))
    assert wp.probe(TOWNS[:100], **options).verdicts == first.verdicts
    with pytest.raises(wp.InputError, match="another run"):
        wp.probe(TOWNS[100:200], **options)
    assert json.loads((tmp_path / "run.json").read_text())["verdicts"] == first.verdicts
