"""A control's role decides and its name does not, and a control that misses gives no verdict."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import worldprobe as wp
from tests.planted import INPUTS, Network, study, verdicts
from worldprobe.core.controls import NoTwin
from worldprobe.core.loop import run_experiment
from worldprobe.core.subject import as_subject


class Columns(wp.Subject):
    sites = ("columns",)

    def __init__(self, first, last):
        self.key = [first, last]

    def read(self, dataset):
        return {"columns": dataset.inputs[:, slice(*self.key)]}


class Answering(Network):
    def run(self, dataset, interventions=()):
        return {"answer": torch.from_numpy(dataset.inputs[:, 4:6])}


def verdict_on(claim, subject, tmp_path, **options):
    heights = study(claims={"it": wp.standard_claims("height")[f"height_{claim}"]}, **options)
    return run_experiment(heights, wp.Context(heights, as_subject(subject), tmp_path, 0), "decode").verdicts["it"]


@pytest.mark.parametrize(
    ("control", "role"),
    [
        (lambda subject, data: (subject.untrained(7), data), "twin"),
        (lambda _, data: (Network(0.0), data), "twin"),
        (lambda _, data: (Columns(0, 3), data), "inputs"),
        (lambda _, data: (Columns(4, 6), data), "outputs"),
        (lambda subject, data: (subject, data.replace(truth={"height": INPUTS[::-1, 0].copy()})), "null"),
        (lambda subject, data: (subject, data.replace(inputs=np.roll(INPUTS, 1, axis=0))), "null"),
        (lambda subject, data: (subject, data.replace(truth={"height": 2 * INPUTS[:, 0]})), None),
        (lambda subject, data: (subject, data.replace(inputs=-data.inputs)), None),
    ],
)
def test_a_bare_function_gets_its_role_from_what_it_returns(control, role):
    names = ["untrained", "inputs", "outputs", "shuffled", "baseline mine", "mine"]
    context = wp.Context(study(controls=dict.fromkeys(names, control)), as_subject(Answering()), Path(), 0)
    assert [condition.role for condition in context.controls.values()] == [role] * len(names)


def test_another_network_is_no_twin_where_the_study_has_one():
    controls = wp.standard_controls() | {"untrained 2": lambda _, data: (Network(2.0), data)}
    context = wp.Context(study(controls=controls), as_subject(Network()), Path(), 0)
    assert [twin.name for twin in context.with_role("twin")] == ["untrained"]


def test_renamed_controls_give_the_same_verdicts_and_the_report_follows_their_roles(tmp_path):
    standard = wp.standard_controls()
    controls = {
        "inputs": standard["untrained"],
        "untrained": standard["shuffled"],
        "pixels": lambda _, data: (Columns(0, 3), data),
    }
    results = wp.run(study(controls=controls), Network(), out=tmp_path)
    assert verdicts(results)["height_decodable"] == "supported"
    assert verdicts(results)["height_learned"] == "supported"
    assert verdicts(results)["height_beyond_inputs"] == "not supported"
    assert results.verdicts["height_beyond_inputs"]["comparator"] == "the pixels"
    recorded = json.loads((tmp_path / "run.json").read_text())["control_roles"]
    assert {name: one["role"] for name, one in recorded.items()} == {
        "inputs": "twin",
        "untrained": "null",
        "pixels": "inputs",
    }
    assert "The strongest control, the pixels, has" in " ".join(results.summary.split())


def test_a_control_with_no_role_is_only_measured(tmp_path):
    pixels = wp.Control(lambda _, data: (Columns(0, 3), data), None)
    controls = {"baseline pixels": pixels, "noise": lambda _, data: (Columns(1, 3), data)}
    found = verdict_on("beyond_inputs", Network(), tmp_path, controls=controls)
    assert found["verdict"] == "supported"
    with pytest.raises(wp.InputError, match="Did you mean twin"):
        wp.Control(pixels, "twins")


def test_learned_is_not_run_without_a_twin(tmp_path):
    class Refusing(Network):
        def untrained(self, seed):
            raise NoTwin("Its codebook cannot be drawn.")

    controls = wp.standard_controls() | {"noise": lambda _, data: (Columns(1, 3), data)}
    found = verdict_on("learned", Refusing(), tmp_path, controls=controls)
    assert found["verdict"] == "not run"
    assert "Its codebook cannot be drawn." in found["sentence"]
    assert verdict_on("learned", Network(), tmp_path, controls={"noise": controls["noise"]})["verdict"] == "not run"


def test_a_twin_with_the_networks_own_states_decides_nothing(tmp_path):
    class Copying(Network):
        def untrained(self, seed):
            return Network(self.strength, seed + 1)

    found = verdict_on("learned", Copying(), tmp_path)
    assert found["verdict"] == "inconclusive"
    assert "the network's own states at late" in found["sentence"]


@pytest.mark.parametrize(("columns", "verdict"), [((1, 40), "supported"), ((5, 40), "inconclusive")])
def test_the_control_of_the_inputs_must_recover_a_planted_input(columns, verdict, tmp_path):
    class WithHistory(Network):
        def history(self):
            return Columns(*columns)

        def sample_input(self, dataset):
            return torch.from_numpy(dataset.inputs[:, 1:4])

    found = verdict_on("beyond_inputs", WithHistory(), tmp_path)
    assert found["verdict"] == verdict
    assert ("misses some of what the network is given" in found["sentence"]) == (verdict == "inconclusive")


def test_examine_judges_and_shows_a_claim_of_the_users_own(tmp_path):
    def above_a_half(context):
        return wp.Evidence([wp.Contrast("a half", context.model.scan().score(), 0.5, 0.1)], "Most of it is read")

    claims = {"most": wp.Claim("The probe explains most of it.", above_a_half)}
    network = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Linear(8, 1))
    options = {"experiments": "decode", "twins": 1, "sites": "0", "out": tmp_path}
    results = wp.examine(network, INPUTS[:, :3], {"height": INPUTS[:, 0]}, claims=claims, **options)
    assert verdicts(results)["most"] == verdicts(results)["height_decodable"] == "supported"
    assert 'id="claim-most"' in results.report.read_text(encoding="utf-8")
    with pytest.raises(wp.InputError, match="Give the claims by name"):
        wp.examine(network, INPUTS[:, :3], {"height": INPUTS[:, 0]}, claims=[claims["most"]], **options)
