"""Planted place cells and head-direction cells beside noise."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binned_statistic_2d
from sklearn.metrics import r2_score
from torch import nn

import worldprobe as wp
from worldprobe.core.geometry.tuning import bins_of, validation_selectivity

ROWS, NOISE_UNITS = 1_200, 20
FIELDS = torch.tensor([[0.2, 0.2], [0.8, 0.3], [0.25, 0.75]])
PREFERRED = torch.tensor([0.0, 120.0])


def walk():
    """Nothing goes into the upper right corner."""
    generator = torch.Generator().manual_seed(0)
    xy = torch.rand(2 * ROWS, 2, generator=generator)
    xy = xy[(xy < 0.6).any(dim=1)][:ROWS]
    return xy, 360 * torch.rand(ROWS, generator=generator), torch.randn(ROWS, 5 + NOISE_UNITS, generator=generator)


class Cells(nn.Module):
    """Units 0 to 2 are place cells, 3 and 4 head-direction cells, and the last is dead. The rest are noise."""

    def __init__(self, gain):
        super().__init__()
        self.gain, self.cells = nn.Parameter(torch.tensor(gain)), nn.Identity()

    def forward(self, inputs):
        xy, heading, noise = inputs[:, :2], inputs[:, 2:3], inputs[:, 3:]
        places = (-(xy[:, None] - FIELDS).square().sum(dim=2) / 0.03).exp()
        directions = (3 * ((heading - PREFERRED).deg2rad().cos() - 1)).exp()
        tuned = nn.functional.pad(torch.cat([places, directions], dim=1), (0, NOISE_UNITS))
        return self.cells(nn.functional.pad(self.gain * tuned + 0.05 * noise, (0, 1), value=0.3))


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    xy, heading, noise = walk()
    inputs = torch.cat([xy, heading[:, None], noise], dim=1)
    truth = {"position": wp.Target(xy, columns=["x", "y"]), "heading": wp.Target(heading, period=360)}
    split = np.array(["train", "train", "validation", "test"] * (ROWS // 4))
    options = {"sites": "cells", "split": split, "twins": 1, "untrained": lambda: Cells(0.0), "experiments": "tuning"}
    results = wp.examine(Cells(1.0), inputs, truth, out=tmp_path_factory.mktemp("cells"), **options)
    return results, Cells(1.0)(inputs).detach().numpy(), xy.numpy(), split


def units_of(results, target, condition):
    rows = results.measurements.query(f"experiment == 'tuning' and item == {target!r} and condition == {condition!r}")
    return rows.dropna(subset="source").set_index("source")


def maps_of(results, target):
    maps = results._run.exhibits["rate_maps"]
    return maps[(maps["target"] == target) & (maps["condition"] == "model")].set_index("source")


@pytest.mark.parametrize(("target", "cells"), [("position", [0, 1, 2]), ("heading", [3, 4])])
def test_planted_cells_lead_and_noise_is_not_selective(planted, target, cells):
    results = planted[0]
    own, twin = (units_of(results, target, condition) for condition in ("model", "untrained"))
    assert set(own.index[: len(cells)]) == {f"unit {cell}" for cell in cells}
    assert (own["low"][: len(cells)] > 0.6).all()
    assert len(twin) == 4
    assert (pd.concat([own[len(cells) :], twin])["low"] < 0).all()
    assert results.measurements.query(f"metric == 'selectivity_lead' and item == {target!r}")["low"].item() > 0.2


def test_a_map_is_that_of_the_test_rows_and_its_score_that_of_the_others_map(planted):
    results, states, xy, split = planted
    drawn, test = maps_of(results, "position").loc["unit 1"], split == "test"
    activity = (states[:, 1] - states[~test, 1].mean()) / states[~test, 1].std(ddof=1)
    shown, fitted = (binned_statistic_2d(*xy[rows].T, activity[rows], bins=drawn["edges"]) for rows in (test, ~test))
    found = np.array(drawn["activity"], dtype=float).reshape(shown.statistic.shape)
    np.testing.assert_allclose(found, shown.statistic, atol=1e-3)
    assert np.isnan(found[-3:, -3:]).all()
    predicted = np.nan_to_num(np.pad(fitted.statistic, 1).ravel()[shown.binnumber])
    value = units_of(results, "position", "model")["value"]["unit 1"]
    assert value == pytest.approx(r2_score(activity[test], predicted), abs=1e-4)


def test_the_figures_have_each_field_in_its_place(planted):
    results = planted[0]
    by_title = {axes.get_title("left").split(":")[0]: axes for axes in results.plot("rate-maps", "position").axes}
    (mesh,) = by_title["Model, unit 1"].collections
    peak = np.unravel_index(mesh.get_array().argmax(), mesh.get_array().shape)
    assert mesh.get_coordinates()[peak].tolist() == pytest.approx(FIELDS[1].tolist(), abs=0.15)
    assert sum(title.startswith("Untrained") for title in by_title) == 4
    by_title = {axes.get_title("left").split(":")[0]: axes for axes in results.plot("rate-maps", "heading").axes}
    angles, activity = by_title["Model, unit 4"].lines[-1].get_data()
    assert angles[activity.argmax()] == pytest.approx(120, abs=15)


def test_the_choice_sees_no_test_row():
    target = wp.Target(torch.arange(400) % 10 / 1)
    masks = dict(
        zip(["train", "validation", "test"], torch.arange(400) // 134 == torch.arange(3)[:, None], strict=True)
    )
    bins, states = bins_of(target, masks), torch.randn(400, 3)
    states[:, 0] += 3 * target.values * masks["test"]
    states[:, 1] += target.values
    states[:, 2] = 1e6 + 0.1
    merits = validation_selectivity(
        lambda: zip(torch.arange(400).split(64), states.split(64), strict=True), bins, masks
    )
    means = pd.Series(states[masks["train"], 1]).groupby(target.values[masks["train"]].numpy()).mean()
    wanted = r2_score(states[masks["validation"], 1], means[target.values[masks["validation"]].numpy()])
    assert bins.edges[0].tolist() == [step - 0.5 for step in range(11)]
    assert merits[0] < 0.05
    assert merits[1:].tolist() == pytest.approx([wanted, -np.inf], abs=1e-5)


def test_without_controls_no_twin_is_drawn(tmp_path):
    xy, heading, noise = (part[:200] for part in walk())
    truth = {"x": xy[:, 0], "side": (xy[:, 0] > 0.5).numpy(), "many": noise[:, :3]}
    inputs = torch.cat([xy, heading[:, None], noise], dim=1)
    results = wp.examine(Cells(1.0), inputs, truth, sites="cells", controls=False, experiments="tuning", out=tmp_path)
    assert results.measurements[["item", "condition"]].drop_duplicates().to_numpy().tolist() == [["x", "model"]]
    assert [folder.name.split("-")[0] for folder in (tmp_path / "activations").iterdir()] == ["model"]
