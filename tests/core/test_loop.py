"""Stored work is kept while it holds, and is otherwise made again or named."""

import logging
import runpy
import shutil
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from tokenizers.processors import TemplateProcessing

import worldprobe as wp
from tests.planted import INPUTS, ROWS, Network, dataset, study
from tests.tiny import END, tiny_model
from worldprobe.core import loop
from worldprobe.core.fingerprints import code_key


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return wp.run(study(), Network(), out=tmp_path_factory.mktemp("runs") / "heights")


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished.path, tmp_path / "run")


def measuring(value):
    return lambda context, log: log.add_value("constant", value, 1, tried="often", temperature=0.5)


def test_a_second_call_reads_only_a_sample(finished, folder):
    again = wp.run(study(), network := Network(), out=folder)
    assert 0 < sum(network.batches_read) < ROWS / 10
    pd.testing.assert_frame_equal(again.measurements, finished.measurements)


def test_any_label_is_kept(tmp_path):
    results = wp.run(study(experiments={"own": measuring(2.0)}), Network(), out=tmp_path)
    assert results.measurements[["tried", "temperature", "value"]].to_numpy().tolist() == [["often", 0.5, 2.0]]
    assert "often" in results.report.read_text(encoding="utf-8")


def test_a_changed_experiment_is_measured_afresh_though_only_another_was_asked_for(tmp_path, caplog):
    wp.run(
        study(experiments={"old": measuring(1.0), "new": measuring(5.0)}), Network(), out=tmp_path, experiments="old"
    )
    with caplog.at_level(logging.INFO, "worldprobe"):
        changed = study(experiments={"old": measuring(2.0), "new": measuring(5.0)})
        results = wp.run(changed, Network(), out=tmp_path, experiments="new")
    assert results.measurements["value"].tolist() == [2, 5]
    assert "old runs code of your own" in caplog.text


def test_parts_from_another_version_of_worldprobe_are_measured_afresh(folder, monkeypatch, caplog):
    monkeypatch.setattr(loop, "package_key", lambda: "a later version")
    with caplog.at_level(logging.INFO, "worldprobe"):
        wp.run(study(), Network(), out=folder)
    assert "decode came from other code" in caplog.text


def test_a_comment_changes_no_key_and_a_helper_does(tmp_path):
    def key(source):
        path = tmp_path / f"study{len(list(tmp_path.iterdir()))}.py"
        path.write_text(source)
        return code_key(runpy.run_path(path)["run"])

    source = "def helper(): return 2\ndef run(): return helper()"
    assert key(source) == key(f"# A comment.\n\n{source}  # Another.")
    assert key(source) != key(source.replace("2", "3"))


def test_an_experiment_of_ones_own_is_run_again_and_the_standard_one_is_kept(tmp_path, caplog):
    def from_a_file(context, log):
        log.add_value("read", float((tmp_path / "number.txt").read_text()), 1)

    for number in (1, 2):
        (tmp_path / "number.txt").write_text(str(number))
        with caplog.at_level(logging.INFO, "worldprobe"):
            results = wp.run(
                study(experiments={"decode": wp.decode, "own": from_a_file}), Network(), out=tmp_path / "run"
            )
        assert results.measurements.query("metric == 'read'")["value"].item() == number
    assert "decode: kept from before" in caplog.text


def test_a_claim_of_ones_own_is_judged_again_on_the_stored_activations(tmp_path):
    floors = {"height": 0.0}

    def above(context):
        return wp.Evidence([wp.Contrast("a floor", context.model.scan().score(), floors["height"], 0.01)], "It is read")

    def verdict(network):
        return wp.run(study(claims={"it": wp.Claim("It holds.", above)}), network, out=tmp_path).verdicts["it"][
            "verdict"
        ]

    assert verdict(Network()) == "supported"
    written = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("shard-*")}
    floors["height"] = 2.0
    assert verdict(Network()) == "not supported"
    assert written and written == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("shard-*")}


def test_other_data_or_another_subject_is_another_run(folder):
    changed = Network()
    changed.gain = 1.01
    other_truth = wp.Study("heights", wp.Dataset(INPUTS, {"height": INPUTS[:, 1]}))
    for given, subject, message in [
        (study(), changed, "computed other activations"),
        (study(), Network(2.0), "strength is 3.0, not 2.0"),
        (other_truth, Network(), "data is"),
    ]:
        with pytest.raises(wp.InputError, match=f"holds another run .*{message}"):
            wp.run(given, subject, out=folder)


def add_a_hook(lm):
    lm.model.base_model.layers[1].register_forward_hook(lambda module, inputs, output: output + 1)


def add_a_start_token(lm):
    lm.tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{END} $A", special_tokens=[(END, 0)])


@pytest.mark.parametrize("change", [add_a_hook, add_a_start_token])
def test_stored_rows_are_not_reused_for_a_model_that_no_longer_computes_them(change, tmp_path):
    lm, texts = tiny_model(), [f"It is number {number}" for number in range(40)]
    numbers = wp.Study("numbers", wp.Dataset(texts, {"number": range(40)}), controls={})
    wp.run(numbers, lm, out=tmp_path / "run")
    before = wp.capture(lm, texts, out=tmp_path / "store")[4]
    change(lm)
    assert not torch.allclose(wp.capture(lm, texts)[4], before)
    for again in (
        lambda: wp.run(numbers, lm, out=tmp_path / "run"),
        lambda: wp.capture(lm, texts, out=tmp_path / "store"),
    ):
        with pytest.raises(wp.InputError, match=r"holds another|computed other"):
            again()


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])]
)
@pytest.mark.parametrize(
    "name",
    [
        "measurements.csv",
        "exhibits.json",
        "directions.safetensors",
        "experiments/decode.safetensors",
        "sample.safetensors",
        "activations/model-*/shard-*",
        "activations/model-*/rows.parquet",
        "activations/model-*/activations.json",
    ],
)
def test_a_damaged_file_is_named_and_then_made_again(name, damage, finished, folder):
    damage(next(folder.glob(name)))
    if "/" not in name and name != "sample.safetensors":
        with pytest.raises(wp.InputError, match=f"{name} is (damaged|missing)"):
            assert wp.load_run(folder).directions
    if name.startswith("activations"):
        (folder / "experiments" / "decode.safetensors").unlink()
    again = wp.run(study(), Network(), out=folder)
    pd.testing.assert_frame_equal(again.measurements, finished.measurements)
    assert again.directions.keys() == finished.directions.keys()


def test_a_damaged_record_is_named(folder):
    (folder / "run.json").write_text('{"format": 2, "stu')
    for call in (lambda: wp.load_run(folder), lambda: wp.run(study(), Network(), out=folder)):
        with pytest.raises(wp.InputError, match=r"run\.json"):
            call()


def test_a_study_is_told_its_costs_and_refused_if_the_disk_is_too_small(tmp_path):
    huge = wp.Experiment(measuring(1.0), costs=wp.Costs(disk=2**60))
    with pytest.raises(wp.InputError, match="read fewer rows or sites"):
        wp.run(study(experiments={"huge": huge}), Network(), out=tmp_path)


def test_what_cannot_work_is_refused(tmp_path):
    class Flat(Network):
        def read(self, dataset):
            return dict.fromkeys(self.sites, dataset.inputs[:, 0])

    twice = {"twice": lambda context, log: [log.add_value("score", value, 1) for value in (1, 2)]}
    for call, message in [
        (lambda: wp.run(Network(), study()), "Give a Study first"),
        (lambda: wp.run(study(), torch.nn.Linear(2, 2)), "The network fails on a batch"),
        (lambda: wp.run(study(), Flat(), out=tmp_path / "flat"), r"Read it as \(rows, features\)"),
        (lambda: wp.run(study(), Network(), experiments="decoed"), "Did you mean decode"),
        (lambda: wp.run(study(), Network(), dtype="float16"), "not one"),
        (lambda: wp.run(study(experiments=twice), Network(), out=tmp_path / "twice"), "same labels"),
        (lambda: wp.run(wp.Study("table", dataset()), Network()), "own studies"),
        (lambda: wp.Study("../up", dataset()), "cannot name a file"),
        (lambda: study(claims={"it": wp.Claim("It holds.", None, "absent")}), "no experiment"),
    ]:
        with pytest.raises(wp.InputError, match=message):
            call()


def test_given_activations_follow_the_rows_of_a_dataset_that_was_taken_from_another(tmp_path):
    rows = torch.randperm(ROWS, generator=torch.Generator().manual_seed(0))[:300]
    part = dataset().take(rows)
    results = wp.run(wp.Study("part", part), Network().read(part), out=tmp_path / "part")
    assert results.verdicts["height_decodable"]["verdict"] == "supported"
    negated = {"negated": lambda subject, data: (subject, data.replace(inputs=-data.inputs))}
    with pytest.raises(wp.InputError, match="given activations cannot follow"):
        wp.run(wp.Study("part", part, controls=negated), Network().read(part), out=tmp_path / "negated")


class Scaled:
    def __init__(self, factor):
        self.factor, self.itself = factor, self

    def __call__(self, subject, data):
        return subject, data.replace(inputs=self.factor * data.inputs)


def with_earlier(count):
    network, first = Network(), wp.Subject()
    first.key, first.sites, first.read, first.checkpoint = "first", Network.sites, Network(0.0).read, 0
    network.checkpoint, network.earlier = 9, [first][:count]
    return network


@pytest.mark.parametrize(
    "make",
    [
        lambda number: (study(controls={"scaled": Scaled(number + 1)}), Network()),
        lambda number: (study(controls={"other": partial(lambda *pair, k: pair, k=[number])}), Network()),
        lambda number: (study(controls={"other": lambda _, data: (Network(seed=number), data)}), Network()),
        lambda number: (study(shared=torch.nn.PReLU(init=number)), Network()),
        lambda number: (study(), with_earlier(number)),
    ],
)
def test_whatever_a_study_is_made_of_is_in_its_keys(make, tmp_path, caplog):
    kept = []
    for number in (0, 0, 1):
        caplog.clear()
        with caplog.at_level(logging.INFO, "worldprobe"):
            wp.run(*make(number), out=tmp_path)
        kept.append("kept from before" in caplog.text)
    assert kept == [False, True, False]


@pytest.mark.parametrize("part", ["inputs", "truth"])
def test_a_control_that_reads_a_changed_global_is_measured_afresh(part, tmp_path):
    shift = {"rows": 0}

    def shifted(subject, data):
        rows = torch.arange(ROWS).roll(shift["rows"])
        return subject, data.replace(**{part: getattr(data.take(rows), part)})

    def score():
        results = wp.run(study(controls={"shifted": wp.Control(shifted, None)}), Network(), out=tmp_path)
        return results.measurements.query("condition == 'shifted' and metric == 'r2'")["value"].max()

    assert score() > 0.5
    shift["rows"] = 1
    assert score() < 0.2


def test_runs_without_claims_are_reported_and_compared(tmp_path):
    def scans(context, log):
        for probe in ("ridge", "mlp"):
            log.add_scan(context.controls["untrained"].scan(probe=probe))
        log.under(name="again").add_scan(context.controls["untrained"].scan())

    runs = [wp.run(study(experiments={"scans": scans}), Network(seed=at), out=tmp_path / f"{at}") for at in (0, 1)]
    assert "Untrained, mlp" in runs[0].report.read_text(encoding="utf-8")
    assert not wp.compare([run.path for run in runs], out=tmp_path / "compared").left_out
