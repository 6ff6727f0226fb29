"""The dark room's claims about dynamics, on exact filters whose maps are right or wrong."""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import worldprobe as wp
from benchmarks.dark_room import beliefs
from tests.simulated_agent import Held
from worldprobe.core.loop import run_experiment
from worldprobe.dreamer.environments.dark_room import MOVES, PLACES, frame_at, moved
from worldprobe.papers.agent.dark_room import room_study
from worldprobe.papers.agent.presets import AgentSettings

EPISODES, STEPS = 240, 40
FRAMES = torch.from_numpy(np.stack([frame_at(place)[::16, ::16] for place in PLACES]))


def numbers_of(positions):
    return torch.from_numpy((positions[:, None] == PLACES).all(axis=2).argmax(axis=1))


def without_inner_walls(positions, action):
    """A move into an inner wall comes out on its other side, if there is floor there."""
    beyond = positions + 2 * np.array(list(MOVES.values()))[action]
    is_blocked = (moved(positions, action) == positions).all(axis=1)
    is_floor = (beyond[:, None] == PLACES).all(axis=2).any(axis=1)
    return np.where((is_blocked & is_floor)[:, None], beyond, moved(positions, action))


class Walks:
    key = "walks"

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, rows):
        return Walks(self.rows.iloc[rows])

    def images(self, rows):
        return FRAMES[numbers_of(self.rows[["x", "y"]].to_numpy()[rows])]


@cache
def recorded():
    """The walks, and the exact belief at each of their steps."""
    random = np.random.default_rng(0)
    actions = random.integers(4, size=(STEPS, EPISODES))
    positions = [random.choice(PLACES, EPISODES)]
    for action in actions[:-1]:
        positions.append(moved(positions[-1], action))
    x, y = np.stack(positions, axis=1).reshape(-1, 2).T
    episode, step = np.ones((EPISODES, STEPS)).nonzero()
    columns = {"episode": episode, "episode_step": step, "is_first": step == 0, "action": actions.T.ravel()}
    rows = pd.DataFrame(columns | {"x": x, "y": y})
    return Walks(rows), torch.tensor(beliefs(rows)).float()


class Filter(Held):
    """Its state is the exact belief. In what it imagines, that moves by its own `rule`."""

    def __init__(self, rule, checkpoint):
        self.checkpoint = checkpoint
        self.leads = torch.eye(len(PLACES))[torch.stack([numbers_of(rule(PLACES, action)) for action in range(4)])]
        # Histories count as different only if their states are.
        belief = recorded()[1] + 1e-4 * torch.randn_like(recorded()[1])
        super().__init__({"deter": belief, "stoch": torch.randn(len(belief), 2)})

    def imagine(self, start, actions, steps, visit):
        belief, frames = start["deter"], {}
        for step, action in enumerate(actions, start=1):
            belief = visit("deter", (belief @ self.leads)[action, torch.arange(len(action))], step)
            frames[step] = torch.einsum("np,prck->nrck", belief, FRAMES / 255)
        return torch.stack([frames[step] for step in steps])


def findings(experiment, earlier_rule):
    agent = Filter(moved, checkpoint=2)
    agent.earlier = [Filter(earlier_rule, checkpoint=1)]
    study = room_study(lambda: recorded()[0], list, AgentSettings("quick", "wander", EPISODES, 2, 0))
    return run_experiment(study, wp.Context(study, agent, Path(), 0), experiment)


def test_a_filter_is_lawful_only_at_the_checkpoint_that_knows_the_inner_walls():
    found = findings("drive", without_inner_walls)
    earlier, newest = found.verdicts["position_lawful"]["over_training"]
    assert newest["verdict"] == "supported"
    assert earlier["verdict"] != "supported"
    maps = {one["checkpoint"]: one["edges"] for one in found.exhibits["maps"]}
    wrong = {step: [edge for edge in edges if edge[-1] == "wrong"] for step, edges in maps.items()}
    assert not wrong[2]
    assert len(wrong[1]) > 5
    for start, action, end, *_ in wrong[1]:
        assert start == end, f"the move {action} is one that a wall blocks"


@pytest.mark.thorough
def test_an_edit_is_carried_only_at_the_checkpoint_that_keeps_its_belief():
    found = findings("splice", lambda positions, action: np.zeros_like(positions))
    shares = found.table().query("metric == 'share_carried' and condition == 'model' and variant == 'chosen'")
    assert dict(zip(shares["checkpoint"], shares["value"], strict=True)) == pytest.approx({1: 0, 2: 1}, abs=0.3)


@pytest.mark.thorough
def test_an_exact_filter_is_coherent():
    assert findings("match", moved).verdicts["position_coherent"]["verdict"] == "supported"
