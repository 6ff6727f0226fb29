import shutil

import pandas as pd
import pytest
import torch
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score

import worldprobe as wp
from worldprobe.dreamer.checkpoints import list_checkpoints, load_checkpoint
from worldprobe.dreamer.episodes import record
from worldprobe.dreamer.inference import SITES
from worldprobe.dreamer.playing import wandering_policy
from worldprobe.dreamer.recording import Recording
from worldprobe.papers.agent.experiments.conditions import by_rows
from worldprobe.papers.agent.targets import MOVE_ACTIONS
from worldprobe.store.folder import read_run


def test_every_experiment_measures_every_checkpoint(agent_run):
    results = wp.load_run(agent_run)
    model = results.measurements.query("condition == 'model' and experiment != 'claims'")
    experiments = {"decode", "protocols", "neurons", "inverse", "orthogonal", "compose", "steer", "erase", "swap"}
    experiments |= {"blocked", "starts", "players"}
    assert model.groupby("checkpoint")["experiment"].agg(set).to_dict() == {
        0: experiments,
        300: experiments | {"drive"},
    }
    assert set(model.query("variant == 'paper'")["site"]) == set(SITES)
    moving = ["not run", "not run", "inconclusive"]
    assert [found["verdict"] for found in results.verdicts.values()] == ["inconclusive"] * 15 + moving * 2
    assert results.directions["decode/position/deter/300"].shape == (2, 64)


def test_deter_is_constant_on_lone_frames_and_not_with_history(agent_run):
    assert set(read_run(agent_run).exhibits["constant"]["site"]) == {"deter"}
    assert "deter is constant" in " ".join(wp.load_run(agent_run).summary.split())
    lone, history = (
        wp.load_activations(next(agent_run.glob(f"activations/model-300-{view}-*"))) for view in ("lone", "history")
    )
    assert lone["deter"].std(0).max() < 1e-6 < history["deter"].std(0).min()
    torch.testing.assert_close(lone["encoder"], history["encoder"])


def test_the_papers_ridge_is_ridge_cv_on_four_fifths(agent_run):
    acts = wp.load_activations(next(agent_run.glob("activations/model-300-paper-*")))
    X, Y, test = acts["encoder"].double().numpy(), acts.rows[["x", "y"]].to_numpy(), by_rows(len(acts), 0) == "test"
    fit = RidgeCV(alphas=[10 ** (0.8 + 0.3 * step) for step in range(12)]).fit(X[~test], Y[~test])
    ours = wp.load_run(agent_run).measurements.query(
        "variant == 'paper' and checkpoint == 300 and site == 'encoder' and probe == 'ridge' and item == 'position'"
        " and metric == 'r2'"
    )
    assert ours["value"].item() == pytest.approx(r2_score(Y[test], fit.predict(X[test])), abs=1e-4)


@pytest.mark.thorough
def test_an_interrupted_run_resumes_to_the_same_measurements(agent_run, crafter_run, tmp_path):
    folder = shutil.copytree(agent_run, tmp_path / "run")
    for lost in (
        "recordings/*.*",
        "activations/model-300-history-*/shard-*",
        "experiments/erase.*",
        "measurements.csv",
    ):
        next(folder.glob(lost)).unlink()
    kept = (folder / "experiments" / "history.safetensors").stat().st_mtime_ns
    again = wp.probe_dreamer(crafter_run, out=folder, preset="smoke")
    pd.testing.assert_frame_equal(again.measurements, wp.load_run(agent_run).measurements)
    assert (folder / "experiments" / "history.safetensors").stat().st_mtime_ns == kept


def test_the_papers_frames_come_from_the_probing_set_where_there_is_one(agent_run, crafter_run, tmp_path, monkeypatch):
    training = shutil.copytree(crafter_run, tmp_path / "training")
    frames = Recording.load(next(agent_run.glob("recordings/*.*"))).take(torch.arange(0, 300, 3))
    frames.rows["episode"] += 1_000
    frames.save(training / "probing.safetensors")
    monkeypatch.setattr(
        "worldprobe.papers.agent.call.record", lambda folder, *rest: record(agent_run / "recordings", *rest)
    )
    results = wp.probe_dreamer(training, out=tmp_path / "run", preset="smoke", checkpoints=1, experiments="paper")
    rows = wp.load_activations(next(results.path.glob("activations/model-300-paper-*"))).rows
    assert (len(rows), rows["episode"].min()) == (100, 1_000)
    assert "kept during training" in results.report.read_text(encoding="utf-8")
    assert "drawn from the recorded episodes" in (agent_run / "report.html").read_text(encoding="utf-8")


def test_a_folder_with_another_run_is_left_alone(agent_run, smoke_run, crafter_run, tiny_folder):
    before = (agent_run / "run.json").read_bytes()
    with pytest.raises(wp.InputError, match="policy is wander, not agent"):
        wp.probe_dreamer(crafter_run, out=agent_run, preset="smoke", policy="agent")
    with pytest.raises(wp.InputError, match="steps is"):
        wp.probe_dreamer(list_checkpoints(crafter_run)[1], out=agent_run, preset="smoke")
    with pytest.raises(wp.InputError, match="of the agent study"):
        wp.spatial(tiny_folder, out=agent_run, preset="smoke")
    with pytest.raises(wp.InputError, match="of the spatial study"):
        wp.probe_dreamer(out=smoke_run, preset="smoke")
    assert (agent_run / "run.json").read_bytes() == before


def test_what_cannot_work_is_refused_before_any_recording(tmp_path):
    recall = wp.train_dreamer(out=tmp_path / "recall", preset="smoke", environment="recall", steps=2)
    assert load_checkpoint(recall).environment == "recall"
    with pytest.raises(wp.InputError, match="no map and no days"):
        wp.probe_dreamer(recall, out=tmp_path / "run")
    with pytest.raises(wp.InputError, match="lower `episodes`"):
        wp.probe_dreamer(out=tmp_path / "run", episodes=10**9)
    assert not list(tmp_path.glob("run/[!.]*"))


def test_the_drawn_map_is_the_one_that_was_walked(agent_run):
    episodes = record(agent_run / "recordings", wandering_policy(MOVE_ACTIONS), 6, seed=0)
    alive = episodes.rows[~episodes.rows["is_last"]]

    def in_water(episode, terrain):
        rows = alive[alive["episode"] == episode]
        red, green, blue = terrain[rows["y"].to_numpy().copy(), rows["x"].to_numpy().copy()].int().T
        return int(((blue > green + 30) & (blue > red + 30)).sum())

    maps = [episodes.terrain(episode) for episode in range(6)]
    assert sum(in_water(episode, maps[episode]) for episode in range(6)) == 0
    assert sum(in_water(episode, maps[episode - 1]) for episode in range(6)) > 0
    wanted = torch.tensor([40, 3, 17])
    assert torch.equal(episodes.take(wanted).images, episodes.shard(0).images[wanted])
