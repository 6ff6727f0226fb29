import math

import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression
from torch import nn

import worldprobe as wp
from tests.geometry.test_shape import examined
from tests.marks import thorough, thorough_except

EXPERIMENTS = ("decode", "transfer")


def test_transfer_is_that_of_a_plain_script_and_each_failure_is_named(tmp_path):
    room, values = torch.arange(2_000) % 2, torch.randn(4, 2_000)
    shared, turned, shifted, absent = values
    states = [shared, turned * room, turned * (1 - room), shifted + 2 * room, absent * room]
    states = torch.stack(states, dim=1) + 0.2 * torch.randn(2_000, 5)
    truth = dict(zip(["shared", "turned", "shifted", "absent"], values, strict=True)) | {
        "room": wp.Target(room, kind="class")
    }
    split = pd.Series(["train", "train", "validation", "test"]).repeat(500).to_numpy()
    results = examined(states, truth, tmp_path, EXPERIMENTS, across="room", split=split)

    found = {name: results.verdicts[f"{name}_general"] for name in truth}
    assert [one["verdict"] for one in found.values()] == ["supported", *["not supported"] * 3, "not run"]
    assert "another direction" in found["turned"]["sentence"]
    assert "The failure is only a shift" in found["shifted"]["sentence"]
    assert "not shown to read it either" in found["absent"]["sentence"]

    is_test = torch.from_numpy(split == "test")
    fitted, tested = (room == 0) & ~is_test, (room == 1) & is_test
    plain = LinearRegression().fit(states[fitted], shared[fitted]).score(states[tested], shared[tested])
    ours = results.measurements.query("item == 'shared' and source == 'others' and across == 'room 1'").value.item()
    assert ours == pytest.approx(plain, abs=0.02)
    assert results.plot("conditions-turned").axes


class Turning(nn.Module):
    def __init__(self, degrees, drift):
        super().__init__()
        self.radians, self.drift = math.radians(degrees), drift
        self.code, self.gain = nn.Identity(), nn.Parameter(torch.ones(()))

    def forward(self, inputs):
        steps = torch.arange(inputs.shape[1])
        axes = torch.stack([(self.radians * steps).cos(), (self.radians * steps).sin()], dim=1)
        return self.gain * self.code(inputs[:, :1, :1] * axes + self.drift * steps[:, None] + 0.1 * inputs[..., 1:])


COURSES = {"is stable": (0, 0), "moves": (30, 0), "keeps its directions, but shifts": (0, 1)}


@pytest.mark.parametrize("course", thorough_except(list(COURSES), "moves"))
@pytest.mark.parametrize("per_step", thorough_except([True, False], False))
def test_a_code_is_stable_or_moves(course, per_step, tmp_path):
    inputs = torch.randn(300, 6, 3)
    truth = {"cue": wp.Target(inputs[:, :1, 0].expand(-1, 6), per_step=True) if per_step else inputs[:, 0, 0]}
    options = {"sites": ["code"], "controls": False, "experiments": EXPERIMENTS, "mask": torch.ones(300, 6)}
    results = wp.examine(Turning(*COURSES[course]), inputs, truth, out=tmp_path, **options)
    assert f"The code {course}" in results.report.read_text()
    assert len(results.measurements.query("variant == 'steps'")) == 36
    assert results.plot("steps-cue").axes


def _over_steps(states, values, out):
    truth = {"x": wp.Target(values, per_step=True)}
    results = examined(states + 0.1 * torch.randn_like(states), truth, out, EXPERIMENTS)
    return results.report.read_text()


def test_a_code_does_not_move_because_its_target_does(tmp_path):
    values = 0.3 * torch.randn(300, 6) + 2 * torch.arange(6)
    assert "the target itself moves too far" in _over_steps(values[..., None].expand(-1, -1, 2) / 2, values, tmp_path)


@thorough
def test_a_code_that_grows_keeps_its_direction(tmp_path):
    values = torch.randn(300, 6)
    states = (values * 2 ** torch.arange(6))[..., None].expand(-1, -1, 2)
    assert "changes in size or in noise" in _over_steps(states, values, tmp_path)


@thorough
def test_a_code_that_turns_a_right_angle_is_not_called_stable(tmp_path):
    values, radians = torch.randn(300, 6), torch.linspace(0, math.pi / 2, 6)
    states = values[..., None] * torch.stack([radians.cos(), radians.sin()], dim=1)
    assert "only partly stable" in _over_steps(states, values, tmp_path)


@thorough
def test_a_failure_is_not_blamed_on_the_code_where_the_code_is_the_same(tmp_path):
    room, (near, noisy, local, noise) = torch.arange(2_000) % 2, torch.randn(4, 2_000)
    truth = {"far": near + 20 * room, "noisy": noisy, "local": local + 20 * room}
    states = {"far": truth["far"] + 0.5 * noise, "noisy": noisy + 1.5 * room * noise, "local": local + 3 * room}
    expected = {
        "far": ("inconclusive", "may fall short too"),
        "noisy": ("not supported", "much the same direction"),
        "local": ("not supported", "only a shift"),
    }
    for name, (verdict, words) in expected.items():
        site = states[name][:, None] + 0.05 * torch.randn(2_000, 2)
        results = examined(site, {"x": truth[name]}, tmp_path / name, EXPERIMENTS, across={"room": room})
        assert results.verdicts["x_general"]["verdict"] == verdict
        assert words in results.verdicts["x_general"]["sentence"]


def test_one_column_that_does_not_carry_over_is_named(tmp_path):
    room, place = torch.arange(600)[:, None] % 2, torch.randn(600, 3)
    states = torch.cat([place[:, :2], place[:, 2:] * room, place[:, 2:] * (1 - room)], dim=1)
    truth = {"place": wp.Target(place, columns=["x", "y", "z"])}
    results = examined(states + 0.1 * torch.randn(600, 4), truth, tmp_path, EXPERIMENTS, across={"room": room[:, 0]})
    assert results.verdicts["place_general"]["verdict"] == "not supported"
    assert "Column z alone" in results.verdicts["place_general"]["sentence"]


def test_a_table_takes_a_column_of_conditions(tmp_path):
    x, north = torch.randn(400), torch.arange(400) % 2
    table = pd.DataFrame({"x": x, "Region": ["south", "north"] * 200})
    states = torch.stack([x * north, x * (1 - north)], dim=1) + 0.1 * torch.randn(400, 2)
    options = {"target": "x", "activations": states, "across": "region", "experiments": EXPERIMENTS, "out": tmp_path}
    found = wp.probe(table, **options).verdicts["x_general"]
    assert found["verdict"] == "not supported"
    assert "Region" in found["sentence"]
    table.loc[3, "Region"] = ""
    with pytest.raises(wp.InputError, match="row 4: region is '', so the row has no condition"):
        wp.probe(table, **options)


@pytest.mark.parametrize(
    ("across", "message"),
    [
        ({"room": [0, 1]}, "a label for each of the 100 examples"),
        ({"room": [7] * 100}, "at least two conditions"),
        ({"room": ["a", None] * 50}, "50 labels are missing"),
        ({"room": torch.zeros(100, 3)}, r"Give the shape \(100,\)"),
        ("room", "which is no target"),
        (torch.arange(100) % 2, "by name"),
    ],
)
def test_bad_conditions_are_refused(across, message, tmp_path):
    with pytest.raises(wp.InputError, match=message):
        examined(torch.randn(100, 3), {"x": torch.randn(100)}, tmp_path, across=across)
