"""The agent study's claims about dynamics, on planted agents in a corridor."""

from pathlib import Path

import pandas as pd
import pytest
import torch

import worldprobe as wp
from tests.marks import thorough
from tests.simulated_agent import Episodes, Held, Integrator, render
from worldprobe.core.loop import run_experiment
from worldprobe.papers.agent.any_environment import environment_study
from worldprobe.papers.agent.presets import AgentSettings

EPISODES, STEPS, WALL, UNITS = 240, 14, 6, 8


class Recorded(Episodes):
    def __getitem__(self, rows):
        return Recorded(self.rows.iloc[rows], self.truth[rows])


class Dreamer(Held):
    """Its first unit is its place. In each step of a dream it `keeps` a share of that, and `moves` by a share."""

    checkpoint = 1

    def __init__(self, keeps, moves):
        self.keeps, self.moves = keeps, moves
        actions, place = torch.randint(3, (EPISODES, STEPS)), torch.randint(-WALL, WALL + 1, (EPISODES,))
        places = [place, *(place := (place + action - 1).clamp(-WALL, WALL) for action in actions.T[:-1])]
        self.places = torch.stack(places, dim=1).reshape(-1, 1).float()
        episode, step = torch.ones(EPISODES, STEPS).nonzero().T
        self.rows = pd.DataFrame(
            {"episode": episode, "episode_step": step, "is_first": step == 0, "action": actions.flatten()}
        )
        others = torch.randn(len(self.places), UNITS)
        super().__init__({"deter": torch.cat([self.places, others], dim=1), "stoch": torch.randn_like(others)})

    def embeddings(self):
        return Held({"pixels": self.places})

    def shown(self, places):
        return torch.nn.functional.pad(places / WALL, (0, 3))

    def imagine(self, start, actions, steps, visit):
        deter, frames = start["deter"], {}
        for step, action in enumerate(actions, start=1):
            place = (self.keeps * deter[:, 0] + self.moves * (action - 1)).clamp(-WALL, WALL)
            deter = visit("deter", torch.cat([place[:, None], deter[:, 1:]], dim=1), step)
            frames[step] = render(self.shown(deter[:, :1]))
        return torch.stack([frames[step] for step in steps])


def verdicts(study, context):
    found = {}
    for experiment in ("splice", "match", "drive"):
        found |= run_experiment(study, context, experiment).verdicts
    return found


@pytest.mark.parametrize(
    ("keeps", "moves", "expected"),
    [
        (1, 1, ["supported", "supported", "supported"]),
        (1, 0, ["supported", "supported", "not supported"]),
        thorough(0.3, 1, ["not supported", "supported", "not supported"]),
    ],
)
def test_an_agent_is_lawful_only_if_its_dreams_move_as_the_world_does(keeps, moves, expected):
    agent = Dreamer(keeps, moves)
    recorded = Recorded(agent.rows, agent.shown(agent.places)), {"place": agent.places}
    study = environment_study(lambda: recorded, ("place",), AgentSettings("quick", "wander", 0, 1, 0), {})
    found = verdicts(study, wp.Context(study, agent, Path(), 0))
    assert [found[f"place_{kind}"]["verdict"] for kind in ("persistent", "coherent", "lawful")] == expected
    if keeps < 1:
        assert "of a full fit" in found["place_persistent"]["sentence"]
    assert (found["place_persistent"]["effect"] < 0.2) == (keeps < 1)
    if not moves:
        assert found["place_lawful"]["figures"][0]["value"] == pytest.approx(0, abs=0.01)


@pytest.mark.thorough
def test_where_walls_block_moves_unseen_the_position_is_not_the_whole_state():
    found = verdicts(*Integrator(seed=0).study())
    for kind in ("persistent", "coherent"):
        assert "the same truth and the same input led to another position" in found[f"position_{kind}"]["sentence"]
    assert found["position_lawful"]["verdict"] != "supported"
