"""`examine_policy` on policies whose weights are set by hand."""

import logging
from dataclasses import dataclass
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.distributions import Normal
from torch.nn.functional import cross_entropy, one_hot

import worldprobe as wp
from tests.zoo.members import linear, rotation
from tests.zoo.policies import FORWARD, GOAL, JUNCTION, POLICIES, SIGN, UNITS, Maze, Rememberer, policy_trials
from worldprobe.store.folder import read_run

QUICK = {"episodes": 400, "twins": 1, "experiments": ["erase", "guide"]}


def verdicts_of(results, *claims):
    return [results.verdicts[claim]["verdict"] for claim in claims]


def mean_returns(results, experiment, target):
    rows = results.measurements.query("experiment == @experiment and item == @target and metric == 'return'")
    return dict(zip(rows["condition"], rows["value"], strict=True))


@pytest.mark.thorough
@pytest.mark.parametrize("build", POLICIES)
def test_every_verdict_of_the_zoo_is_right(build):
    rows = policy_trials(build, seed=0)
    assert [row for row in rows if row["verdict"] != ("supported" if row["is_true"] else "not supported")] == []


def test_a_memory_that_is_acted_on_guides_and_the_paths_show_it(tmp_path):
    results = wp.examine_policy(Rememberer(GOAL), Maze, "goal", path="place", out=tmp_path, **QUICK)
    assert verdicts_of(results, "goal_needed", "goal_guides") == ["supported", "supported"]
    # A donor has the other goal, and with the goal erased the turn is a coin's toss.
    restored = {"own state": 1, "unedited": 0, "model": 1, "random": 0}
    assert mean_returns(results, "guide", "goal") == pytest.approx(restored, abs=0.05)
    assert mean_returns(results, "erase", "goal")["model"] == pytest.approx(0.5, abs=0.15)
    paths = read_run(tmp_path).exhibits["policy paths"].to_dict("records")
    assert len(paths) == 18
    for path in paths:
        (side,) = path["donor_truth" if path["condition"] == "unedited" else "truth"]
        assert path["points"][-1][2] == 2 * side - 1
    assert "Paths before and after goal is put back" in results.report.read_text(encoding="utf-8")


def test_the_same_memory_beside_a_sign_does_not_guide(tmp_path):
    options = QUICK | {"experiments": ["decode", "guide"]}
    results = wp.examine_policy(Rememberer(SIGN), partial(Maze, True), "goal", out=tmp_path, **options)
    assert verdicts_of(results, "goal_decodable", "goal_guides") == ["supported", "not supported"]


class Homing(gymnasium.Env):
    """A boat drifts in the wind, for ever. It is told its position once, and after that only how it has moved."""

    observation_space = spaces.Dict(
        {"moved": spaces.Box(-9, 9, (2,), np.float64), "more": spaces.Tuple([spaces.Discrete(2), spaces.Text(9)])}
    )
    action_space = spaces.Box(-0.5, 0.5, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.normal(0, 2, 2)
        self.flags = 0
        return {"moved": self.position, "more": (0, "go")}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        moved = action + self.np_random.normal(0, 0.5, 2)
        self.position = self.position + moved
        flag = int(self.np_random.integers(2))
        self.flags += flag
        return {"moved": moved, "more": (flag, "go")}, -float(self.position @ self.position), False, False, {}


class Helmsman(nn.Module):
    """It adds up its moves and steers home. It also counts the flags, for no purpose."""

    def __init__(self):
        super().__init__()
        turn = rotation(6)
        self.write = linear(turn[:, :3])
        self.steer = linear(-turn[:, :2].T)

    def forward(self, observations, state):
        flag, _ = observations["more"]
        sums = self.write(torch.cat([observations["moved"], flag[:, None]], dim=1))
        if state is not None:
            sums = sums + state["memory"][0]
        return Normal(self.steer(sums), 0.1), {"memory": [sums], "name": "anything"}


@pytest.mark.thorough
def test_a_moving_target_with_continuous_actions_nested_spaces_and_no_end(tmp_path):
    results = wp.examine_policy(Helmsman(), Homing, ["position", "flags"], steps=8, out=tmp_path, **QUICK)
    assert verdicts_of(results, "position_needed", "position_guides") == ["supported"] * 2
    assert verdicts_of(results, "flags_needed", "flags_guides") == ["not supported"] * 2
    restored = mean_returns(results, "guide", "position")
    assert restored["model"] == pytest.approx(restored["own state"], rel=0.02)
    assert "Only the first 8 steps count" in results.verdicts["position_guides"]["sentence"]
    assert set(read_run(tmp_path).exhibits["policy paths"]["follows"]) == {"position"}


class Forgetful(Maze):
    """It keeps a generator of its own, which no seed reaches."""

    def reset(self, *, seed=None, options=None):
        self.own = getattr(self, "own", None) or np.random.default_rng(seed)
        return super().reset(seed=int(self.own.integers(2**31)))


@pytest.mark.thorough
def test_an_environment_that_does_not_replay_is_found_out(tmp_path):
    results = wp.examine_policy(Rememberer(GOAL), Forgetful, "goal", out=tmp_path, **QUICK)
    assert verdicts_of(results, "goal_needed", "goal_guides") == ["supported", "not run"]
    assert "super().reset(seed=seed)" in results.verdicts["goal_guides"]["sentence"]


class Doors(gymnasium.Env):
    """Four doors, of which the first step names one. There are only four episodes, and it ignores its seed."""

    observation_space = spaces.Discrete(5)
    action_space = spaces.Discrete(4, start=1)

    def reset(self, *, seed=None, options=None):
        self.door = np.random.randint(4)
        self.time = 0
        return self.door, {}

    def step(self, action):
        self.time += 1
        return 4, float(self.time == 3 and action == self.door + 1), self.time == 3, False, {}


class Porter(nn.Module):
    def __init__(self):
        super().__init__()
        turn = rotation(6)
        self.write = linear(turn[:, :5])
        self.read = linear(20 * turn[:, :4].T)

    def forward(self, observations, state):
        memory = self.write(one_hot(observations, 5).float()) + (0 if state is None else state)
        return self.read(memory), memory


@pytest.mark.thorough
@pytest.mark.parametrize("kinds", [{}, {"door": "number"}])
def test_labels_are_classes_and_an_edit_of_them_as_numbers_refutes_nothing(kinds, tmp_path):
    results = wp.examine_policy(Porter(), Doors, "door", kinds=kinds, out=tmp_path, **QUICK)
    assert results.verdicts["door_guides"]["verdict"] in (("inconclusive", "supported") if kinds else ("supported",))
    assert (mean_returns(results, "guide", "door")["model"] > 0.95) == (not kinds)
    assert "only 4 different episodes" in results.report.read_text(encoding="utf-8")


@pytest.mark.thorough
def test_a_policy_with_no_skill_settles_nothing(tmp_path):
    policy = Rememberer(GOAL)
    policy.look.weight[FORWARD, JUNCTION] = 0
    results = wp.examine_policy(policy, Maze, "goal", out=tmp_path, deterministic=True, **QUICK)
    assert verdicts_of(results, "goal_needed", "goal_guides") == ["inconclusive"] * 2
    assert "no return to lose" in results.verdicts["goal_guides"]["sentence"]


@pytest.mark.thorough
def test_few_episodes_do_not_refute(tmp_path):
    options = QUICK | {"episodes": 100}
    results = wp.examine_policy(Rememberer(SIGN), partial(Maze, True), "goal", out=tmp_path, **options)
    assert "too few" in results.verdicts["goal_guides"]["sentence"]


class CleanAgent(nn.Module):
    """It has the methods of CleanRL's, and its LSTM keeps the goal in the first cell."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(7, 4).requires_grad_(False)
        self.lstm.weight_hh_l0.zero_()
        self.lstm.bias_hh_l0.zero_()
        self.lstm.weight_ih_l0[:8] = self.lstm.weight_ih_l0[12:] = 0
        self.lstm.weight_ih_l0[8] = torch.eye(7)[GOAL]
        self.lstm.bias_ih_l0[:] = torch.tensor([9.0] * 8 + [0.0] * 4 + [9.0] * 4)
        self.lstm.bias_ih_l0[5:8] = 0
        weights = torch.zeros(3, 4 + 7)
        weights[:2, 0] = torch.tensor([-8.0, 8.0])
        weights[FORWARD, 4 + JUNCTION] = -40
        self.actor = linear(weights, torch.tensor([0.0, 0.0, 20.0]))

    def get_states(self, x, lstm_state, done):
        kept = (1 - done).view(1, -1, 1)
        hidden, lstm_state = self.lstm(x[None], (kept * lstm_state[0], kept * lstm_state[1]))
        return torch.cat([hidden[0], x], dim=1), lstm_state


@pytest.mark.thorough
def test_a_function_around_an_lstm_gets_every_claim_and_resumes(tmp_path, caplog):
    agent = CleanAgent().train()

    def policy(observations, state):
        blank = torch.zeros(1, len(observations), 4)
        hidden, state = agent.get_states(observations, state or (blank, blank), torch.zeros(len(observations)))
        return agent.actor(hidden), state

    def loss(logits, truth):
        sides = truth["goal"][:, None].expand(logits.shape[:2])
        return cross_entropy(logits[..., :2].mT, sides, reduction="none")

    def examined(environment):
        return wp.examine_policy(policy, environment, "goal", episodes=400, loss=loss, out=tmp_path)

    results = examined(Maze)
    assert set(verdicts_of(results, "goal_decodable", "goal_needed", "goal_steerable", "goal_guides")) == {"supported"}
    assert results.verdicts["goal_guides"]["site"] == "policy.agent.lstm:c"
    assert results.verdicts["goal_learned"]["verdict"] != "not run"
    assert agent.training
    with caplog.at_level(logging.INFO, "worldprobe"):
        examined(Maze)
    assert "guide: kept from before" in caplog.text
    doubled = examined(lambda: gymnasium.wrappers.TransformReward(Maze(), lambda reward: 2 * reward))
    assert mean_returns(doubled, "guide", "goal")["own state"] == pytest.approx(2, abs=0.05)


class Keeper(Rememberer):
    """The same weights, with the memory kept in another `style`."""

    def __init__(self, style):
        super().__init__(GOAL)
        self.style = style
        self.kept = None

    def forward(self, observations, state):
        blank = torch.zeros(len(observations), UNITS)
        written, looked = self.write(observations), self.look(observations)
        if self.style == "window":
            window = written[:, None] if state is None else torch.cat([state, written[:, None]], dim=1)
            return self.recall(window.sum(dim=1)) + looked, window
        if self.style == "late":
            state = blank if state is None else state
            return self.recall(state) + looked, self.keep(state) + written
        if self.style == "on itself":
            self.kept = written + self.keep(blank if self.kept is None else self.kept)
            return self.recall(self.kept) + looked, None
        memory = written + self.keep(blank if state is None else state.memory)
        is_forbidden = (observations[:, JUNCTION, None] == 0) & (torch.arange(3) != FORWARD)
        return (self.recall(memory) + looked).masked_fill(is_forbidden, -torch.inf), Held(memory.detach().clone())


@dataclass
class Held:
    memory: torch.Tensor


@pytest.mark.thorough
@pytest.mark.parametrize("style", ["window", "late", "on itself", "in an object, with forbidden actions"])
def test_the_verdicts_do_not_depend_on_how_the_state_is_kept(style, tmp_path):
    results = wp.examine_policy(Keeper(style), Maze, "goal", out=tmp_path, **QUICK)
    if style == "window":  # The default sites all come after the window, and an edit there does not last.
        assert "at a site that the edit does not reach" in results.verdicts["goal_guides"]["sentence"]
        results = wp.examine_policy(Keeper(style), Maze, "goal", sites="policy.write", out=tmp_path, **QUICK)
    assert verdicts_of(results, "goal_needed", "goal_guides") == ["supported", "supported"]


class Returning(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.layer = nn.Linear(7, 3)
        self.make = make

    def forward(self, observations, state):
        return self.make(self.layer(observations), state)


SHARED = Maze()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"policy": "mine"}, "Give a RecurrentPPO"),
        ({"policy": lambda observations, state: (observations, state)}, "names no torch.nn.Module"),
        ({"policy": Returning(lambda logits, state: logits)}, "Return two"),
        (
            {"policy": Returning(lambda logits, state: (logits.argmax(1), state))},
            r"logits as floats of shape \(20, 3\)",
        ),
        ({"policy": Returning(lambda logits, state: (logits, state[0]))}, "None as its first state"),
        ({"environment": SHARED}, "makes a new environment"),
        ({"environment": lambda: SHARED}, "same environment each time"),
        ({"environment": "Nowhere-v0"}, "MODULE:Nowhere-v0"),
        ({"targets": "gaol"}, "has no 'gaol'"),
        ({"targets": "agreement"}, "is constant"),
        ({"path": "plaice"}, "has no 'plaice'"),
        ({"kinds": {"goal": "colour"}}, "kind of target"),
        ({"steps": 10**6}, "steps"),
    ],
)
def test_what_cannot_work_is_refused_with_its_fix(changes, message, tmp_path):
    given = {"policy": Rememberer(GOAL), "environment": Maze, "targets": "goal", "episodes": 20, "out": tmp_path}
    with pytest.raises(wp.InputError, match=message):
        wp.examine_policy(**given | changes)
