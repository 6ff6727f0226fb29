"""Playing, splicing and drawing actions, against plain loops and known distributions."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.distributions import Bernoulli, Categorical, Independent, Normal, TanhTransform, TransformedDistribution

from tests.zoo.policies import GOAL, Maze, Rememberer
from worldprobe.analysis.seeds import derive_seed
from worldprobe.core.causal.own_part import OwnPart
from worldprobe.policies.arena import Arena
from worldprobe.policies.recording import record
from worldprobe.policies.spaces import ActionLayout, ObservationLayout, assembled, within_space
from worldprobe.policies.splices import Splices
from worldprobe.policies.subject import PolicySubject
from worldprobe.policies.unrolled import UnrolledPolicy


def plain_episode(policy, episode, exchange=None):
    """Its return, and the state after each step. `exchange` is a step, and the state to go on with after it."""
    maze, state, states, is_over = Maze(), None, [], False
    seen, _ = maze.reset(seed=derive_seed(0, "policy episode", episode) % 2**31)
    while not is_over:
        logits, state = policy(torch.from_numpy(seen)[None], state)
        if exchange and exchange[0] == len(states):
            state = exchange[1]
        states.append(state)
        seen, reward, is_terminal, is_truncated, _ = maze.step(int(logits.argmax()))
        is_over = is_terminal or is_truncated
    return reward, states


def test_recorded_and_spliced_episodes_are_those_of_a_plain_loop():
    policy, arena = Rememberer(GOAL), Arena(Maze, "goal", steps=20, seed=0, deterministic=True)
    # The turn now also depends on the noise that is remembered, so that every part of the state matters.
    policy.recall.weight += 2 * torch.randn_like(policy.recall.weight) * torch.tensor([[1], [1], [0]])
    network = UnrolledPolicy(policy, arena.observations.form, arena.actions)
    episodes = record(network, arena, 160)
    returns, states = zip(*map(partial(plain_episode, policy), range(160)), strict=True)
    assert episodes.returns.tolist() == list(returns)
    assert episodes.lengths.tolist() == list(map(len, states))
    assert episodes.replay_fault is None

    part = OwnPart(episodes.dataset({}).by_step(targets=["goal"]), "goal", {}, by_step=True)
    splices, tested = Splices(episodes, part, 0.5), episodes.numbers("test").tolist()
    exchanges = [(step, states[splices.donors[one]][step]) for one in tested for step in [int(splices.steps[one])]]
    wanted = [plain_episode(policy, *pair)[0] for pair in zip(tested, exchanges, strict=True)]
    assert splices.returns(PolicySubject(network, episodes, None, None), "test").tolist() == wanted
    assert wanted != [returns[one] for one in tested]
    assert set(splices.donors[tested].tolist()) <= set(tested)


COUNT = 4_000
CHANCES = torch.tensor([0.1, 0.9, 0.5, 0.0, 0.5]).expand(COUNT, 5)
SQUASHED = TransformedDistribution(Normal(torch.ones(COUNT, 1), 1e-3), TanhTransform())


@pytest.mark.parametrize(
    ("space", "decision", "mean", "likeliest"),
    [
        (spaces.Discrete(2, start=-1), CHANCES[:, :2].log(), -0.1, 0),
        (spaces.Discrete(2), Categorical(probs=CHANCES[:, :2]), 0.9, 1),
        (spaces.MultiDiscrete([2, 3]), CHANCES.log(), [0.9, 1], [1, 0]),
        (spaces.MultiDiscrete([2, 3]), list(map(Categorical, CHANCES.split([2, 3], 1))), [0.9, 1], [1, 0]),
        (spaces.MultiBinary(2), Independent(Bernoulli(CHANCES[:, :2]), 1), [0.1, 0.9], [0, 1]),
        (spaces.Box(0, 0.5, (2,)), CHANCES[:, :2], [0.1, 0.5], [0.1, 0.5]),
        (spaces.Box(0, 9, (1,)), Normal(torch.zeros(COUNT, 1), 1), [(2 * np.pi) ** -0.5], [0]),
        (spaces.Box(-1, 1, (1,)), SQUASHED, [np.tanh(1)], [np.tanh(1)]),
    ],
)
def test_actions_are_drawn_from_the_policys_distribution(space, decision, mean, likeliest):
    layout = ActionLayout.of(space)
    drawn, greedy = (within_space(layout.drawn(decision, COUNT, is_greedy), space) for is_greedy in (False, True))
    assert all(map(space.contains, drawn[:20]))
    assert np.mean(drawn, axis=0) == pytest.approx(mean, abs=0.05)
    assert greedy[0] == pytest.approx(likeliest)
    assert layout.outputs(decision, COUNT).isfinite().all()


def test_an_observation_keeps_its_nesting_and_its_types():
    parts = [spaces.MultiBinary(3), spaces.Text(4), spaces.MultiDiscrete([2, 5])]
    space = spaces.Dict({"image": spaces.Box(0, 255, (4, 4, 3), np.uint8), "rest": spaces.Tuple(parts)})
    layout, observation = ObservationLayout(space), space.sample()
    layout.write(observation, arrays := layout.blank(2), 1)
    given = assembled(layout.form, {name: torch.from_numpy(part) for name, part in arrays.items()})
    assert given["image"].dtype == torch.uint8
    assert given["image"][1].tolist() == observation["image"].tolist()
    assert [given["rest"][at][1].tolist() for at in (0, 2)] == [observation["rest"][at].tolist() for at in (0, 2)]
    assert layout.left_out == ["observation.rest.1"]
