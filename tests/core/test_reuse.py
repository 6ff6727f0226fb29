"""A second call into one folder gives what a fresh folder would."""

import logging
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import worldprobe as wp

X = torch.randn(120, 8, generator=torch.Generator().manual_seed(3))


class Mixing(nn.Module):
    """Its `mix` acts after its one site, and is no weight."""

    def __init__(self):
        super().__init__()
        self.body, self.mix = nn.Linear(8, 8), 1.0
        self.body.load_state_dict({"weight": torch.eye(8), "bias": torch.zeros(8)})

    def forward(self, x):
        return self.mix * self.body(x)[:, :1] + (1 - self.mix) * x[:, :1].abs()


def erased_loss(network, loss, out, **options):
    options |= {"sites": "body", "experiments": "erase", "twins": 1}
    table = wp.examine(network, X, {"x": X[:, 0]}, loss=loss, out=out, **options).measurements
    return table.query("metric == 'loss' and condition == 'model' and variant == 'chosen'")["value"].item()


def error(outputs, truth):
    return (outputs[:, 0] - truth["x"]).square()


def test_a_loss_that_differs_only_where_the_outputs_are_wrong_is_measured_afresh(tmp_path, caplog):
    config = SimpleNamespace(weight=1)

    def loss(outputs, truth):  # It is 0 on the true truth.
        return config.weight * error(outputs, truth)

    first = erased_loss(Mixing(), loss, tmp_path)
    with caplog.at_level(logging.INFO, "worldprobe"):
        assert erased_loss(Mixing(), loss, tmp_path) == first
    assert "kept from before" in caplog.text
    config.weight = 2
    assert erased_loss(Mixing(), loss, tmp_path) == pytest.approx(2 * first, rel=1e-4)


def test_a_change_after_the_last_site_is_measured_afresh(tmp_path):
    def score():
        table = wp.examine(network, X, {"x": X[:, 0]}, sites="body", experiments="decode", twins=1, out=tmp_path)
        return table.measurements.query("condition == 'outputs' and metric == 'r2'")["value"].item()

    network = Mixing()
    assert score() > 0.99
    network.mix = 0
    assert score() < 0.2


def test_after_retraining_the_same_call_sets_the_earlier_run_aside(tmp_path):
    network = Mixing()
    first = erased_loss(network, error, tmp_path)
    (tmp_path / "notes.txt").write_text("Mine.")
    with torch.no_grad():
        network.body.bias += 1
    assert erased_loss(network, error, tmp_path) > first + 0.5
    earlier = wp.load_run(tmp_path / "replaced" / "1")
    assert first in earlier.measurements["value"].tolist() and earlier.report.exists()
    assert (tmp_path / "notes.txt").exists()
    with pytest.raises(wp.InputError, match=r"holds another run \(seed is 0, not 1"):
        erased_loss(network, error, tmp_path, seed=1)
