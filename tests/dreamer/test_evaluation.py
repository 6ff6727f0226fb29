import numpy as np
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import worldprobe as wp
from worldprobe.analysis.seeds import generator_for
from worldprobe.cli import app
from worldprobe.dreamer.evaluation import play_rows, prediction_errors
from worldprobe.dreamer.recording import Recording
from worldprobe.dreamer.training.metrics import Metrics, crafter_score


def test_the_score_is_a_geometric_mean_of_percentages():
    assert crafter_score([0, 0]) == 0
    assert crafter_score([1, 1]) == pytest.approx(100)
    assert crafter_score([0.03, 0.24]) == pytest.approx(np.sqrt(4 * 25) - 1)


def test_metrics_keep_interleaved_episodes_apart():
    metrics = Metrics()
    for episode, step, reward, wood in ((0, 0, 1, 0), (1, 0, 10, 0), (0, 1, 2, 5), (2, 0, 99, 0), (1, 1, 20, 0)):
        metrics.add_step(
            {"episode": episode, "episode_step": step, "reward": reward, "is_last": step == 1, "achieved_wood": wood}
        )
    line = metrics.close_line(5, 0, ["loss_image"])
    assert (line["episodes"], line["return"], line["length"], line["loss_image"]) == (2, 16.5, 1, None)
    assert line["score"] == line["recent_score"] == pytest.approx(50)


def test_differences_are_paired_by_map():
    random = np.random.default_rng(0)
    chance = pd.DataFrame({"return": random.normal(size=100), "length": 1, "achieved_wood": [0, 1] * 50})
    model = chance.assign(**{"return": chance["return"] + 0.1, "achieved_wood": 1})
    draws = np.vstack([np.arange(100), random.integers(100, size=(2000, 100))])
    table = pd.DataFrame(play_rows(model, chance, draws)).set_index(["metric", "condition"])[["value", "low", "high"]]
    assert table.loc["return", "model - random"].tolist() == pytest.approx([0.1] * 3)
    width = table.loc["return", "random"].high - table.loc["return", "random"].low
    assert width == pytest.approx(2 * 1.96 * chance["return"].std() / 10, rel=0.1)
    assert table.loc["score"].value.tolist() == pytest.approx([100, 50, 50])
    assert table.loc["success", "random"].tolist() == pytest.approx([0.5, 0.4038, 0.5962], abs=1e-4)


def test_predictions_see_the_actions_and_not_the_frames_ahead(agent):
    ramp = torch.arange(0, 32, 2, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 64, 64, 3)
    rows = pd.DataFrame({"action": 1, "is_first": np.arange(16) == 0})

    def errors(images=ramp, rows=rows):
        return prediction_errors(agent, Recording(images, rows), torch.zeros(64, 64, 3), generator_for(0, "test"))

    plain = errors()
    assert plain[5, "last frame"] == pytest.approx([(10 / 255) ** 2] * 2)
    assert plain[15, "mean frame"] == pytest.approx([(30 / 255) ** 2])
    hidden = ramp.clone()
    hidden[1:15] = 255
    assert errors(images=hidden)[15, "model"] == plain[15, "model"]
    for step, matters in ((0, True), (14, True), (15, False)):
        changed = rows.assign(action=np.where(np.arange(16) == step, 2, 1))
        assert (errors(rows=changed)[15, "model"] != plain[15, "model"]) == matters


def test_the_command_evaluates_an_official_run(official_run):
    result = CliRunner().invoke(app, ["dreamer", "evaluate", str(official_run), "--episodes", "2", "--device", "cpu"])
    assert result.exit_code == 0
    for expected in ("score", "model - random", "collect_wood", "pixel error, 15 steps", "last frame"):
        assert expected in result.stdout


def test_bad_input_is_refused(tmp_path):
    with pytest.raises(wp.InputError, match="There is no"):
        wp.evaluate_dreamer(tmp_path / "nothing")
    with pytest.raises(wp.InputError, match="from 2 to"):
        wp.evaluate_dreamer(episodes=1)
