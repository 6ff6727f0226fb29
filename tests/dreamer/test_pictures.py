"""The frame is what the agent sees, however its environment lays that out."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation
from minigrid.wrappers import ImgObsWrapper

import worldprobe as wp
from worldprobe.dreamer.environments import make_environment
from worldprobe.dreamer.evaluation import evaluate


def colours(step):
    return np.random.default_rng(step).integers(256, size=(64, 64, 3), dtype=np.uint8)


def grey(step):
    return colours(step)[..., 0]


class Screen(gymnasium.Env):
    """It observes `show(step)` for ever, and renders a spectator's view of one level."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012
    action_space = spaces.Discrete(2)

    def __init__(self, show, space, render_mode=None):
        self.show, self.observation_space, self.render_mode = show, space, render_mode

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.show(0), {}

    def step(self, action):
        self.time += 1
        return self.show(self.time), 1.0, False, False, {}

    def render(self):
        return np.full((96, 96, 3), 200, np.uint8)


@pytest.fixture
def screen(monkeypatch):
    def made(show, low=0, high=255, stack=0, nest=None):
        space = spaces.Box(low, high, show(0).shape, show(0).dtype)

        def make(render_mode=None):
            env = Screen(show, space, render_mode)
            if nest:
                other = spaces.Box(0, 1, (3, 3))
                env = Screen(lambda step: (np.zeros((3, 3)), {nest: show(step)}), None, render_mode)
                env.observation_space = spaces.Tuple([other, spaces.Dict({nest: space})])
            return FrameStackObservation(env, stack) if stack else env

        make.metadata = Screen.metadata
        spec = gymnasium.envs.registration.EnvSpec("Screen-v0", make, disable_env_checker=True)
        monkeypatch.setitem(gymnasium.registry, "Screen-v0", spec)
        return make_environment("Screen-v0")

    return made


def third_frame(environment):
    environment.reset(0)
    environment.step(0)
    return environment.step(0).image


def stacked_last(step):
    return np.stack([grey(max(0, step - back)) for back in (3, 2, 1, 0)], axis=2)


@pytest.mark.parametrize(
    ("show", "options", "wanted"),
    [
        (colours, {}, colours),
        (lambda step: colours(step).transpose(2, 0, 1), {}, colours),
        (lambda step: colours(step) / 255, {"high": 1}, colours),
        (lambda step: colours(step) / 255, {}, colours),
        (lambda step: colours(step).astype(np.float32), {}, colours),
        (lambda step: colours(step).transpose(2, 0, 1) / 127.5 - 1, {"low": -np.inf, "high": np.inf}, colours),
        (lambda step: colours(step).astype(np.int64), {}, colours),
        (lambda step: np.dstack([colours(step), np.full((64, 64), 255, np.uint8)]), {}, colours),
        (colours, {"stack": 4}, colours),
        (lambda step: colours(step).transpose(2, 0, 1), {"stack": 2}, colours),
        (colours, {"nest": "camera"}, colours),
        (lambda step: colours(step) // 32, {}, lambda step: colours(step) // 32),
        (grey, {}, grey),
        (lambda step: grey(step)[None], {}, grey),
        (grey, {"stack": 3}, grey),
        (grey, {"stack": 4}, grey),
        (stacked_last, {}, grey),
    ],
)
def test_the_frame_is_the_latest_picture_in_the_observation(screen, show, options, wanted):
    assert (third_frame(screen(show, **options)) == np.atleast_3d(wanted(2))).all()


@pytest.mark.parametrize(
    ("show", "high"),
    [
        (lambda step: np.random.default_rng(step).integers(3, size=(8, 8, 3), dtype=np.uint8), 255),
        (lambda step: np.random.default_rng(step).integers(6, size=(8, 8)), 5),
        (lambda step: np.eye(7, dtype=np.float32)[np.random.default_rng(step).integers(7, size=(8, 8))], 1),
    ],
)
def test_each_code_of_a_grid_gets_a_clear_colour_of_its_own(screen, show, high):
    drawn = third_frame(screen(show, high=high))[::8, ::8].reshape(64, 3).astype(int)
    codes = show(2).reshape(64, -1)
    are_same = (codes[:, None] == codes).all(axis=2)
    contrast = abs(drawn[:, None] - drawn).max(axis=2)
    assert (contrast[are_same] == 0).all()
    assert (contrast[~are_same] > 30).all()


@pytest.mark.parametrize("stack", [0, 4])
def test_only_an_observation_with_no_picture_is_rendered(screen, stack):
    features = screen(lambda step: np.random.default_rng(step).random(4), high=1, stack=stack)
    assert (third_frame(features) == 200).all()


def test_a_minigrid_of_ones_own_shows_no_more_than_its_agent_sees(monkeypatch):
    def make(render_mode=None):
        return ImgObsWrapper(gymnasium.make("MiniGrid-FourRooms-v0", render_mode=render_mode))

    monkeypatch.setitem(gymnasium.registry, "Mine-v0", gymnasium.envs.registration.EnvSpec("Mine-v0", make))
    frame = wp.record_episodes("Mine-v0", "agent_pos", episodes=1, steps=2).inputs["image"][0, 0]
    assert frame.max() > 50
    assert len(frame.unique(dim=0)) <= 7


def test_an_evaluation_ends_where_the_environment_does_not(screen, agent, monkeypatch, caplog):
    monkeypatch.setattr("worldprobe.dreamer.evaluation._STEPS_WITHOUT_AN_END", 7)
    monkeypatch.setattr(Screen, "action_space", spaces.Discrete(agent.shape.actions))
    for steps, length in [(None, 7), (3, 3)]:
        table = evaluate(agent, lambda: screen(colours), episodes=2, seed=0, steps=steps)
        assert table.query("metric == 'length' and condition == 'model'")["value"].item() == length
    assert "2 of 2 episodes were cut off after 7 steps" in caplog.text
