import sys

import pytest
import torch

import worldprobe as wp
from tests.corridor import CORRIDOR
from worldprobe.dreamer.environments import make_environment


def test_recorded_episodes_pair_each_frame_with_its_truth_and_the_action_before_it():
    episodes = wp.record_episodes(CORRIDOR, ["x", "place"], episodes=12, steps=13)
    images, actions, mask = episodes.inputs["image"], episodes.inputs["action"], episodes.mask
    x, place = (episodes.truth[name].values[..., 0] for name in ("x", "place"))
    assert images.shape == (12, 13, 64, 64, 3)
    assert not mask[:, 0].any(), "the first step has no x"
    assert mask[:, 1:10].all()
    assert not mask[:, 12].all(), "some episodes end sooner"
    assert torch.equal(images[..., 0, ::8, 0].argmax(dim=2)[mask], x[mask].long())
    assert torch.equal((place[:, :-1] + actions[:, 1:] - 1).clamp(0, 7)[mask[:, 1:]], x[:, 1:][mask[:, 1:]])


@pytest.mark.thorough
def test_another_agents_network_is_examined_on_them(tmp_path):
    class Eye(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 16)

        def forward(self, image, action):
            return self.layer(image[:, :, 0, ::8, 0] / 255)

    def truth(env, info):
        return {"position": env.unwrapped.place, "left": env.unwrapped.left}

    own = wp.record_episodes(CORRIDOR, truth, policy=lambda _, previous, first: (previous + 1) % 3, episodes=1)
    assert own.inputs["action"][0, :5].tolist() == [0, 1, 2, 0, 1]
    episodes = wp.record_episodes(CORRIDOR, truth, episodes=200, steps=10)
    results = wp.examine(Eye(), episodes, "position", twins=1, experiments="decode", out=tmp_path)
    assert results.verdicts["position_decodable"]["verdict"] == "supported"
    assert results.verdicts["position_beyond_inputs"]["verdict"] != "supported"
    assert "left_decodable" not in results.verdicts


@pytest.mark.thorough
def test_an_agent_is_trained_evaluated_and_studied(corridor_run, environment_run):
    assert "return" in set(wp.evaluate_dreamer(corridor_run, episodes=4)["metric"])
    verdicts = wp.load_run(environment_run).verdicts
    kinds = ("decodable", "linear", "learned", "beyond_inputs", "beyond_output", "needed", "steerable")
    assert list(verdicts) == [f"x_{kind}" for kind in (*kinds, "persistent", "coherent", "lawful")]
    assert [one["checkpoint"] for one in verdicts["x_needed"]["over_training"]] == [0, 100]
    assert verdicts["x_decodable"]["verdict"] == "supported"
    assert verdicts["x_beyond_inputs"]["verdict"] == "not supported", "the pixels show it all"
    with pytest.raises(wp.InputError, match="targets"):
        wp.probe_dreamer(corridor_run, targets="place", out=environment_run, preset="smoke", episodes=80)


def test_minigrid_shows_the_agents_own_view():
    episodes = wp.record_episodes("MiniGrid-Empty-5x5-v0", ["agent_pos", "agent_dir"], episodes=2, steps=30)
    assert episodes.truth["agent_pos"].values[0, 0].tolist() == [1, 1]
    red = episodes.inputs["image"][episodes.mask].int() @ torch.tensor([1, -1, -1], dtype=torch.int32) > 100
    assert red[:, 55:, 27:37].flatten(1).any(dim=1).all()
    assert not red[:, :54].any()


@pytest.mark.parametrize(
    ("environment", "targets", "message"),
    [
        ("crafer", "x", "Did you mean crafter"),
        ("Nowhere-v0", "x", "MODULE:Nowhere-v0"),
        ("absent:Corridor-v0", "x", "needs the module absent"),
        ("Pendulum-v1", "x", "Discrete"),
        (CORRIDOR, "y", "Its info has: x, mood"),
        (CORRIDOR, "mood", "Give a number or a vector"),
        (CORRIDOR, lambda env, info: 3, "name: value"),
    ],
)
def test_what_cannot_work_is_refused_with_its_fix(environment, targets, message):
    with pytest.raises(wp.InputError, match=message):
        wp.record_episodes(environment, targets, episodes=1)


def test_a_checkpoint_cannot_import_a_module(tmp_path, monkeypatch):
    (tmp_path / "my_envs.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    run = wp.train_dreamer(out=tmp_path / "run", preset="smoke", environment=f"my_envs:{CORRIDOR}", steps=2)
    del sys.modules["my_envs"]
    wp.evaluate_dreamer(run, episodes=2)
    assert "my_envs" not in sys.modules


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.delitem(sys.modules, "worldprobe.dreamer.environments.gymnasium", raising=False)
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(wp.InputError, match=r"pip install 'worldprobe\[gymnasium\]'$"):
        make_environment(CORRIDOR)


@pytest.mark.thorough
def test_a_function_for_the_targets_is_known_by_the_truth_that_it_gives(corridor_run, tmp_path):
    scale = {"x": 1}

    def study():
        options = {"out": tmp_path, "preset": "smoke", "episodes": 12, "experiments": "decode"}
        return wp.probe_dreamer(corridor_run, targets=lambda env, _: {"x": scale["x"] * env.unwrapped.place}, **options)

    assert study().verdicts == study().verdicts
    scale["x"] = 2
    with pytest.raises(wp.InputError, match="holds another run"):
        study()
