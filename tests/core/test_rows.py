"""Which rows count, and which depend on each other. The rates of the verdicts are measured on `tests/awkward.py`."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import r2_score
from torch import nn

import worldprobe as wp
from tests import awkward
from worldprobe.core.scan import fit_at


def scan_of(states, y):
    return wp.scan(torch.as_tensor(states), wp.Dataset(None, {"y": y}))["y"]


def test_a_sparse_code_keeps_its_rows_and_loses_only_the_corrupt_ones():
    subject, y, _ = awkward.sparse_code(np.random.default_rng(0), corrupt=9)
    left_out = fit_at(scan_of(subject.states, y)).left_out
    assert torch.equal(left_out, subject.states.norm(dim=1) > 1e3)


def test_rows_with_a_huge_unit_stay_if_a_probe_can_read_them():
    """As the names of one token do, in a model that adds no start token."""
    subject, y, _ = awkward.linear(np.random.default_rng(0))
    subject.states[::40, 3] += 2_000
    scan = scan_of(subject.states, y)
    assert scan.score().rows == 500 and scan.score().value > 0.8


def test_extreme_targets_stay_where_the_states_show_their_cause():
    subject, y, _ = awkward.rare_jump(np.random.default_rng(0))
    y[:5] = -999
    assert fit_at(scan_of(subject.states, y)).left_out.nonzero()[:, 0].tolist() == [0, 1, 2, 3, 4]


def test_a_jump_in_a_few_rows_is_not_linear():
    assert awkward.verdicts_of("a rare jump", seed=0)["linear"]["verdict"] == "not supported"


def test_a_twin_is_scored_on_the_extreme_rows_that_only_the_network_reads(tmp_path):
    draw = np.random.default_rng(0)
    usual, event = awkward.normal(draw, 2_000), 30.0 * (draw.random(2_000) < 0.03)

    def twin(own):
        return awkward.Arrays(np.column_stack([usual, awkward.normal(own, 2_000)]))

    study = wp.Study("events", wp.Dataset(None, {"y": usual + event}), experiments={"decode": wp.decode})
    results = wp.run(study, awkward.Arrays(np.column_stack([usual, event]), twin), out=tmp_path)
    assert results.verdicts["y_learned"]["verdict"] == "supported"


def test_a_headline_follows_from_the_saved_predictions(tmp_path):
    subject, y, _ = awkward.linear(np.random.default_rng(0), 400, 8)
    y[:8], subject.states[8:16] = -999, 1_000 * subject.states[8:16]
    results = wp.probe(pd.DataFrame({"y": y}), target="y", activations=subject.states, out=tmp_path)
    assert np.flatnonzero(results.predictions["left_out_y"]).tolist() == list(range(16))
    scored = results.predictions.query("split == 'test' and not left_out_y")
    headline = results.verdicts["y_decodable"]["figures"][0]["value"]
    assert headline == pytest.approx(r2_score(scored["true_y"], scored["predicted_y"]), abs=1e-5)
    assert results.verdicts["y_linear"]["verdict"] == "inconclusive"
    assert "rows that were left out" in results.verdicts["y_linear"]["sentence"]


def test_controls_may_each_leave_out_other_rows(tmp_path):
    subject, y, _ = awkward.with_controls(np.random.default_rng(0), 400, 8)
    draw_twin = subject.twin

    def spoiled_twin(own):
        twin = draw_twin(own)
        twin.states[own.choice(400, 12)] *= 1_000
        return twin

    subject.twin = spoiled_twin
    subject.shown[::30] *= 1_000
    study = wp.Study("spoiled", wp.Dataset(None, {"y": y}), experiments={"decode": wp.decode})
    results = wp.run(study, subject, out=tmp_path)
    assert results.verdicts["y_beyond_output"]["verdict"] == "supported"
    assert results.measurements.query("condition == 'model'")["source"].str.contains("outlying").sum() == 2


@pytest.mark.parametrize("name", ["unrelated walks", "shuffled walks", "copied inputs"])
def test_the_advice_to_declare_rows_independent_can_be_followed(name):
    found = awkward.verdicts_of(name, seed=0)["decodable"]
    assert found["verdict"] == "inconclusive"
    assert "groups=range(n)" in found["sentence"] and "shuffle them" not in found["sentence"]
    rows = 400 if name == "unrelated walks" else 1_000
    assert awkward.verdicts_of(name, seed=0, groups=range(rows))["decodable"]["verdict"] == "supported"


def test_a_table_declares_its_rows_independent_only_with_a_group(tmp_path):
    subject, y, _ = awkward.copies(np.random.default_rng(0))
    table, verdicts = pd.DataFrame({"y": y, "id": range(400)}), []
    for group in (None, "id"):
        results = wp.probe(table, target="y", activations=subject.states, group=group, out=tmp_path / str(group))
        verdicts.append(results.verdicts["y_decodable"]["verdict"])
    assert verdicts == ["inconclusive", "supported"]


def test_a_rare_class_that_fills_one_region_is_no_set_of_copies():
    assert awkward.verdicts_of("a class of 2%", seed=11)["decodable"]["verdict"] == "supported"


class Summing(nn.Module):
    def __init__(self):
        super().__init__()
        self.places, self.head = nn.Sequential(nn.Linear(2, 64), nn.Tanh()), nn.Linear(64, 2)

    def forward(self, moves):
        return self.head(self.places(moves.cumsum(dim=1)))


def test_independent_walks_raise_no_alarm_although_they_start_alike(tmp_path, caplog):
    moves = torch.tensor([[1.0, 0], [-1, 0], [0, 1], [0, -1]])[torch.randint(4, (300, 8))]
    truth = {"position": wp.Target(moves.cumsum(dim=1), per_step=True)}
    results = wp.examine(Summing(), moves, truth, sites="places", twins=1, experiments="decode", out=tmp_path)
    assert results.verdicts["position_decodable"]["verdict"] == "supported"
    assert "groups=" not in caplog.text
