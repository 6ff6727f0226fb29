"""Training further from the weights of a checkpoint."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import worldprobe as wp
from tests.dreamer.runs import assert_same_run, lines
from worldprobe.dreamer.checkpoints import checkpoint_path, checkpoint_steps, load_checkpoint
from worldprobe.dreamer.environments import make_environment
from worldprobe.dreamer.recording import Recording
from worldprobe.dreamer.training.restarts import read_start
from worldprobe.dreamer.training.settings import choose_settings
from worldprobe.dreamer.training.trainer import Trainer

SMOKE = {"preset": "smoke", "device": "cpu"}
STORED = Path(__file__).parents[1] / "stored" / "format2" / "training.zip"


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return wp.train_dreamer(out=tmp_path_factory.mktemp("first"), **SMOKE, environment="recall", steps=200)


@pytest.fixture(scope="module")
def second(first, tmp_path_factory):
    return wp.train_dreamer(out=tmp_path_factory.mktemp("second"), **SMOKE, start_from=first, steps=400)


def test_the_weights_and_counts_carry_on_and_the_episodes_are_new(first, second):
    assert checkpoint_steps(second) == [200, 300, 400]
    # The first run made 10 updates, and each run makes 4 in its first hundred steps and 6 in the next.
    assert [(line["step"], line["updates"]) for line in lines(second)] == [(300, 14), (400, 20)]
    ended, began = load_file(checkpoint_path(first, 200)), load_file(checkpoint_path(second, 200))
    assert all(torch.equal(weight, began[name]) for name, weight in ended.items())
    assert lines(second)[0]["loss_image"] < lines(first)[0]["loss_image"]
    assert Recording.load(second / "probing.safetensors").rows.step.tolist() == [300, 400]

    def cues(run):
        frames = load_file(next(run.glob("resume/frames-*")))
        return frames["image"][frames["is_first"]][:20]

    assert not torch.equal(cues(first), cues(second))


@pytest.mark.thorough
def test_it_resumes_exactly_though_its_source_has_gone(first, second, tmp_path):
    source = shutil.copytree(first, tmp_path / "source")
    options = SMOKE | {"out": tmp_path / "run", "start_from": source}
    wp.train_dreamer(**options, steps=220)  # It has not yet begun to learn.
    shutil.rmtree(source)
    wp.train_dreamer(**options, steps=300)
    run = wp.train_dreamer(**options, steps=400)
    # A run that ends at step 220 keeps a line and a checkpoint there.
    checkpoint_path(run, 220).unlink()
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines(run)[1:]))
    assert_same_run(run, second)


def test_each_restart_is_recorded_with_the_settings_before_it(first, second, tmp_path):
    slower = wp.train_dreamer(out=tmp_path / "slower", **SMOKE, start_from=second, steps=410, learning_rate=1e-4)
    last = load_checkpoint(wp.train_dreamer(out=tmp_path / "last", **SMOKE, start_from=slower, steps=420))
    assert [(one["step"], one["updates"], one["settings"]["learning_rate"]) for one in last.restarts] == [
        (200, 10, 1e-3),
        (400, 20, 1e-3),
        (410, 20, 1e-4),
    ]
    assert load_checkpoint(first).restarts == []


@pytest.mark.thorough
def test_an_official_agent_of_any_widths_refills_its_replay_and_then_learns(official_run):
    start = read_start(official_run, None)
    settings = choose_settings("smoke", start, steps=2901)
    assert (settings.size, settings.environment, settings.steps) == ("custom", "crafter", 2902)
    assert start.restarts == [{"step": 2540, "updates": 308, "weights": start.weights, "settings": None}]
    trainer = Trainer(settings, [make_environment("crafter") for _ in range(2)], torch.device("cpu"), start)
    trainer.agent.load_state_dict(load_checkpoint(official_run).agent.state_dict())
    while trainer.updates == 308:
        trainer.advance()
    assert (trainer.step, trainer.updates, int(trainer.learner.optimiser.count)) == (2540 + 254, 309, 1)

    # Its return scale is already that of its returns. From zero, one update would reach a hundredth of it.
    measured = trainer.learner.percentiles.clone()
    trainer.learner.percentiles.zero_()
    trainer.update()
    assert measured.norm() == pytest.approx(100 * trainer.learner.percentiles.norm(), rel=0.5)
    assert measured.norm() > 0


@pytest.mark.thorough
def test_a_start_that_does_not_fit_is_refused(first, second, tmp_path):
    for options, message in (
        ({"start_from": first, "steps": 200}, "already taken 200 steps.*`steps` above 200"),
        ({"start_from": first, "size": "1m"}, "has the size tiny, not 1m"),
        ({"start_from": first, "environment": "crafter"}, "actions, and crafter has 17"),
        ({"start_from": first, "out": first}, "started from new weights"),
        ({"start_from": checkpoint_path(first, 100), "out": second}, "started from step 200"),
        ({"environment": "recall", "out": second}, "To resume it give start_from="),
        ({"start_from": first, "out": second, "seed": 1}, "seed is 0, not 1"),
    ):
        with pytest.raises(wp.InputError, match=message):
            wp.train_dreamer(**SMOKE | {"out": tmp_path / "run", "steps": 500} | options)
    assert not (tmp_path / "run").exists()


def test_a_stored_restarted_run_is_extended(tmp_path):
    shutil.unpack_archive(STORED, tmp_path)
    run = tmp_path / "training"
    source = json.loads((run / "training.json").read_text())["start"]["source"]
    wp.train_dreamer(out=run, **SMOKE, start_from=source, steps=200)
    assert [(line["step"], line["updates"]) for line in lines(run)] == [(150, 5), (200, 8)]
    assert [restart["step"] for restart in load_checkpoint(run).restarts] == [100]
