"""Planted shapes beside nulls. The zoo has more of them, and gives the rates."""

import math

import pandas as pd
import pytest
import torch
from torch import nn

import worldprobe as wp
from tests.marks import thorough, thorough_except
from tests.zoo import geometry
from tests.zoo.members import rotation
from worldprobe.core.geometry.values import FewValues


class Given(nn.Module):
    """Its states are its inputs."""

    def __init__(self):
        super().__init__()
        self.code, self.gain = nn.Identity(), nn.Parameter(torch.ones(()))

    def forward(self, states):
        return self.gain * self.code(states)


def examined(states, truth, out, experiments=("decode", "shape"), **options):
    options = {"sites": ["code"], "controls": False, "groups": range(len(states))} | options
    return wp.examine(Given(), states, truth, experiments=experiments, out=out, **options)


def test_a_circle_is_told_from_a_line_and_from_clusters(tmp_path):
    values = torch.randint(12, (3, 480))
    codes = [geometry.circle(12), torch.linspace(-1, 1, 12)[:, None], geometry.quirks(12, 2)]
    states = torch.cat([code[own] for code, own in zip(codes, values, strict=True)], dim=1) @ rotation(24)[:19]
    truth = {
        "month": wp.Target(values[0], period=12),
        "year": values[1] + 1990,
        "label": wp.Target(values[2], period=12),
    }
    results = examined(states + 0.1 * torch.randn_like(states), truth, tmp_path)

    verdicts = [results.verdicts[f"{name}_ordered"]["verdict"] for name in truth]
    assert verdicts == ["supported", "supported", "not supported"]
    assert results.verdicts["label_decodable"]["verdict"] == "supported"
    for answer in ("Month: A circle", "Year: A line", "Label: Mere clusters"):
        assert answer in results.summary
    for name, choice in (("shape-month", None), ("shape-year", "On a line"), ("shape-label", "Scrambled orders")):
        assert results.plot(name, choice).axes
    assert results.plot("harmonics-month").axes


def test_five_values_are_too_few_to_be_ordered(tmp_path):
    value = torch.arange(5).repeat(40)
    results = examined(
        geometry.circle(5)[value] + 0.1 * torch.randn(200, 2), {"x": wp.Target(value, period=5)}, tmp_path
    )
    assert results.verdicts["x_ordered"]["verdict"] == "inconclusive"
    assert "only 12 orders" in results.verdicts["x_ordered"]["sentence"]


@pytest.mark.parametrize(
    ("harmonics", "verdict", "words"),
    [
        ((3, 7), "supported", "It is read on the harmonics 3 and 7"),
        ((2, 6), "not supported", "2 different angles look the same on the harmonics 2 and 6"),
        thorough((), "not supported", "shuffled labels|a constant"),
    ],
)
def test_a_free_angle_is_read_only_on_circles_that_identify_it(harmonics, verdict, words, tmp_path):
    radians = 2 * math.pi * torch.rand(600)
    waves = [wave(harmonic * radians) for harmonic in harmonics for wave in (torch.cos, torch.sin)]
    states = torch.stack([*waves, *torch.randn(4, 600)], dim=1)
    truth = {"x": wp.Target(radians, period=2 * math.pi)}
    found = examined(states + 0.1 * torch.randn_like(states), truth, tmp_path, ["decode"]).verdicts["x_decodable"]
    assert found["verdict"] == verdict
    assert pd.Series([found["sentence"]]).str.contains(words).all()


def test_harmonics_that_are_given_must_identify_the_angle_too(tmp_path):
    value = torch.arange(12).repeat(25)
    truth = {"x": wp.Target(value, period=12, harmonics=[6])}
    found = examined(geometry.circle(12, 6)[value] + 0.1 * torch.randn(300, 2), truth, tmp_path, ["decode"])
    assert found.verdicts["x_decodable"]["verdict"] == "inconclusive"
    assert "6 different angles look the same" in found.verdicts["x_decodable"]["sentence"]


def test_an_arc_across_zero_is_one_line_and_a_full_turn_is_no_new_value():
    values = FewValues.of(wp.Target(torch.tensor([340, 350, 0, 10, 20, 360]).repeat(5), period=360))
    assert values.amounts.tolist() == [-20, -10, 0, 10, 20]
    assert values.place[:6].tolist() == [0, 1, 2, 3, 4, 2]
    assert FewValues.of(wp.Target(torch.rand(100))) is None


def test_rounding_makes_no_new_values_and_joins_no_dense_ones():
    steps = torch.arange(720)
    radians = FewValues.of(wp.Target(steps * 2 * math.pi / 12 % (2 * math.pi), period=2 * math.pi))
    assert len(radians.amounts) == 12
    assert torch.equal(radians.place, radians.place[:12].repeat(60))
    sums = (0.1 * steps.double() + 0.1 * (steps % 12)) - 0.1 * steps.double()
    assert len(sums.unique()) > 12
    assert torch.equal(FewValues.of(wp.Target(sums)).place, steps % 12)
    assert len(FewValues.of(wp.Target((10.0 ** torch.arange(-6, 0)).repeat(5))).amounts) == 6
    assert FewValues.of(wp.Target(torch.linspace(0, 1, 50_000) + torch.arange(50_000) // 5_000)) is None


@pytest.mark.parametrize("is_marked", thorough_except([True, False], True))
def test_a_stand_in_for_a_missing_value_has_no_place_in_the_order(is_marked, tmp_path):
    month, missing = torch.randint(12, (400,)), torch.arange(400) < 12
    states = torch.stack([month / 4, 1.0 * missing * is_marked], dim=1) + 0.1 * torch.randn(400, 2)
    results = examined(states, {"month": month.masked_fill(missing, -999)}, tmp_path)
    assert results.verdicts["month_ordered"]["verdict"] == "supported"
    assert "-999 were left out" in results.verdicts["month_ordered"]["sentence"]
    assert "Month: A line" in results.summary


def test_neighbours_that_share_a_cluster_count_as_one_value(tmp_path):
    day = torch.randint(36, (500,))
    month = (day + 1) % 36 // 3  # The first cluster goes across the end of the year.
    results = examined(torch.eye(12)[month] + 0.1 * torch.randn(500, 12), {"x": wp.Target(day, period=36)}, tmp_path)
    assert results.verdicts["x_ordered"]["verdict"] == "not supported"
    assert "36 values are told apart only as 12 runs" in results.verdicts["x_ordered"]["sentence"]
    assert results.plot("shape-x").axes


def test_a_third_target_lends_its_direction_to_neither_of_two(tmp_path):
    x, y, own = torch.randn(3, 400)
    truth = {"x": x, "y": y, "time": x + y + 0.7 * own}
    results = examined(torch.stack([*truth.values()], dim=1) + 0.1 * torch.randn(400, 3), truth, tmp_path)
    assert results.measurements.query("metric == 'angle'").value.tolist() == pytest.approx([90] * 3, abs=5)


def test_the_angles_between_planted_axes_are_found_in_a_wide_noisy_site(tmp_path):
    turn, values = rotation(128), torch.randn(1_200, 3)
    values[:, 1] += 0.7 * values[:, 0]  # A correlation of the truth must not pass for one of the axes.
    axes = torch.stack([turn[0], turn[1], 0.5 * turn[0] + 0.75**0.5 * turn[2]])
    truth = {"place": wp.Target(values[:, :2], columns=["x", "y"]), "time": values[:, 2]}
    results = examined(values @ axes + torch.randn(1_200, 128), truth, tmp_path)
    angles = results.measurements.query("metric == 'angle' and variant == 'angles'").set_index("item")
    for item, true in (("x and y", 90), ("place and time", 60)):
        assert angles.low[item] - 2 < true < angles.high[item] + 2
        assert angles.high[item] - angles.low[item] < 30
    assert results.plot("angles").axes
