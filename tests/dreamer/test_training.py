import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import worldprobe as wp
from tests.dreamer.runs import assert_same_run, lines
from tests.processes import heed_ctrl_c
from worldprobe.dreamer.checkpoints import checkpoint_steps, load_checkpoint
from worldprobe.dreamer.environments.recall import Recall
from worldprobe.dreamer.recording import Recording
from worldprobe.dreamer.training import losses
from worldprobe.dreamer.training.settings import PRESETS
from worldprobe.dreamer.training.trainer import Trainer
from worldprobe.store import tensors

# The replay is so small that it wraps round.
RECALL = {"preset": "smoke", "environment": "recall", "device": "cpu", "steps": 400, "replay_gib": 0.002}


def command(out):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in RECALL.items()]
    arguments = [sys.executable, "-m", "worldprobe", "dreamer", "train", f"--out={out}", *options]
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    return subprocess.Popen(
        arguments, stderr=subprocess.PIPE, text=True, env=os.environ | threads, preexec_fn=heed_ctrl_c
    )


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return wp.train_dreamer(out=tmp_path_factory.mktemp("unbroken"), **RECALL)


def test_a_run_keeps_metrics_checkpoints_and_the_probing_set(crafter_run):
    assert checkpoint_steps(crafter_run) == [0, 100, 200, 300]
    metrics = lines(crafter_run)
    # Learning starts at step 48, and then replays two steps for each, 32 to an update.
    assert [(line["step"], line["updates"]) for line in metrics] == [(100, 4), (200, 10), (300, 16)]
    # So few updates leave no room for luck: the loss falls from about 1,620 to 640.
    assert metrics[-1]["loss_image"] < metrics[0]["loss_image"] / 2
    assert all(line["update_seconds"] > 0 and line["format"] == 1 for line in metrics)

    probing = Recording.load(crafter_run / "probing.safetensors")
    assert probing.rows.step.tolist() == [100, 200, 300]
    assert {"x", "y", "facing_x", "episode", "episode_step", "daylight", "inventory_wood"} < set(probing.rows)
    replayed = load_file(next(crafter_run.glob("resume/frames-*")))["image"]
    assert torch.equal(probing.images, replayed[99::100])
    assert {path.suffix for path in crafter_run.rglob("*.*")} <= {".json", ".jsonl", ".safetensors", ".lock"}


@pytest.mark.thorough
def test_crafter_carries_on_in_the_middle_of_an_episode(crafter_run, tmp_path):
    wp.train_dreamer(out=tmp_path, preset="smoke", device="cpu", steps=200)
    assert_same_run(wp.train_dreamer(out=tmp_path, preset="smoke", device="cpu"), crafter_run)


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.thorough
def test_ctrl_c_and_kill_change_nothing(unbroken, tmp_path):
    for sent, at, status in ((signal.SIGINT, "100", 130), (signal.SIGKILL, "300", -9)):
        with command(tmp_path) as process:
            next(line for line in process.stderr if line.split()[:2] == ["step", at])
            process.send_signal(sent)
            rest = process.stderr.read()
        assert process.returncode == status
        assert "Traceback" not in rest
        assert ("Run the same command to carry on" in rest) == (sent == signal.SIGINT)
    assert 400 not in checkpoint_steps(tmp_path)
    assert_same_run(wp.train_dreamer(out=tmp_path, **RECALL), unbroken)


@pytest.mark.thorough
def test_dying_at_each_write_of_a_save_changes_nothing(unbroken, tmp_path, monkeypatch):
    class Killed(BaseException):
        pass

    write = tensors.write_whole
    for fatal in ("probing.", "context-0000-200", "state.", "step-000000200", "step-000000400"):

        def write_or_die(path, content, fatal=fatal):
            if path.name.startswith(fatal):
                raise Killed
            write(path, content)

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(tensors, "write_whole", write_or_die)
            wp.train_dreamer(out=tmp_path, **RECALL)
    assert_same_run(wp.train_dreamer(out=tmp_path, **RECALL), unbroken)
    assert len(list((tmp_path / "resume").iterdir())) == 3


@pytest.mark.thorough
def test_another_seed_is_another_run(unbroken, tmp_path):
    other = wp.train_dreamer(out=tmp_path, **RECALL | {"steps": 100, "seed": 1})
    assert lines(other)[0]["loss_image"] != lines(unbroken)[0]["loss_image"]


def test_a_folder_is_never_overwritten(unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*.*") if path.suffix != ".lock"}
    wp.train_dreamer(out=run, **RECALL)
    for change, message in (({"seed": 1}, "seed is 0, not 1"), ({"steps": 250}, "already at step 400")):
        with pytest.raises(wp.InputError, match=message):
            wp.train_dreamer(out=run, **RECALL | change)
    assert before == {path: path.stat().st_mtime_ns for path in before}
    shutil.rmtree(run / "resume")
    with pytest.raises(wp.InputError, match="lost its resume folder"):
        wp.train_dreamer(out=run, **RECALL | {"steps": 500})
    with pytest.raises(wp.InputError, match="already holds other files"):
        wp.train_dreamer(out=tmp_path, **RECALL)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"preset": "fast"}, "smoke, quick, paper"),
        ({"size": "2m"}, "1m, 12m"),
        ({"environment": "pong"}, "crafter, recall"),
        ({"device": "tpu"}, "no device 'tpu'"),
        ({"steps": 0}, "steps is 0. Give a whole number, 1 or more"),
        ({"steps": 1.5}, "whole number"),
        ({"seed": -1}, "0 or more"),
        ({"batch_length": 1}, "2 or more"),
        ({"learning_rate": float("nan")}, "learning_rate is nan"),
        ({"replay_gib": 1e-5}, "replay_gib=0.001 or more"),
        ({"size": "400m", "batch_size": 10_000, "replay_gib": 100}, "GiB of memory"),
    ],
)
def test_bad_settings_are_refused_and_leave_the_folder_usable(tmp_path, change, message):
    with pytest.raises(wp.InputError, match=message):
        wp.train_dreamer(out=tmp_path, **RECALL | change)
    assert {path.name for path in tmp_path.iterdir()} <= {".worldprobe.lock"}


def test_divergence_stops_the_run(tmp_path):
    with pytest.raises(wp.InputError, match=r"diverged.*`learning_rate`"):
        wp.train_dreamer(out=tmp_path, **RECALL, learning_rate=1e30)


def test_the_paper_preset_is_the_official_one():
    paper = PRESETS["paper"]
    assert (paper.size, paper.steps, paper.lanes, paper.train_ratio) == ("200m", 1_100_000, 1, 512)
    assert (paper.batch_size, paper.batch_length, paper.learning_rate, paper.warmup) == (16, 64, 4e-5, 1000)


def test_help_loads_no_torch():
    arguments = [sys.executable, "-X", "importtime", "-m", "worldprobe", "dreamer", "train", "--help"]
    shown = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "Train an agent" in shown.stdout
    assert "torch" not in shown.stderr


def returns_on_recall(seed):
    """The mean return at every 400 steps, until it reaches 0.9 or 64,000 steps have passed."""
    small = {"size": "tiny", "lanes": 8, "batch_size": 4, "batch_length": 8, "train_ratio": 4, "steps": 64_000}
    settings = replace(PRESETS["quick"], **small, learning_rate=3e-3, warmup=20, entropy_bonus=0.1, seed=seed)
    trainer = Trainer(settings, [Recall(2, 1) for _ in range(8)], torch.device("cpu"))
    returns = []
    while trainer.step < settings.steps and max(returns, default=0) < 0.9:
        trainer.advance()
        if trainer.step % 400 == 0:
            returns.append(trainer.metrics.close_line(trainer.step, trainer.updates, [])["return"])
    return returns


@pytest.mark.thorough
def test_it_learns_to_remember(monkeypatch):
    """Two colours and one empty step: with no memory the return is 0.5. A benchmark runs a longer one.

    A run may be unlucky, so up to three are tried. Without memory, none would reach 0.9 over 100 episodes.
    """
    monkeypatch.setattr(losses, "HORIZON", 4)  # No episode here is longer, and dreaming takes most of the time.
    for seed in range(3):
        returns = returns_on_recall(seed)
        if returns[-1] >= 0.9:
            break
    assert returns[0] < 0.7
    assert returns[-1] >= 0.9


@pytest.mark.thorough
def test_an_update_in_bfloat16_learns_nearly_the_same_and_keeps_float32_weights(tmp_path):
    options = {"preset": "smoke", "environment": "recall", "steps": 100}
    plain, halved = (
        load_checkpoint(wp.train_dreamer(out=tmp_path / dtype, dtype=dtype, **options)).agent.dec.imgout.kernel
        for dtype in ("float32", "bfloat16")
    )
    assert halved.dtype == torch.float32
    assert 0 < (plain - halved).norm() < 0.01 * plain.norm()
