"""The rollouts in which the agent study makes its edits."""

import pytest
import torch

from worldprobe.dreamer import inference, subject
from worldprobe.dreamer.history import open_history
from worldprobe.dreamer.networks.dynamics import State, unchanged


@pytest.fixture
def trained(official_run):
    return subject.TrainedAgent(open_history(official_run, most=1), 0, torch.device("cpu"))


@pytest.fixture
def start(sequence):
    return {"deter": sequence["deter"], "stoch": sequence["stoch"].flatten(1)}


def test_its_frames_are_those_of_the_rollout_that_is_held_to_the_official_one(trained, start, monkeypatch):
    for module in (inference, subject):  # Equal noise gives each latent its mode.
        monkeypatch.setattr(module, "draw_noise", lambda generator, *shape: torch.ones(shape))
    agent, actions = trained.network.agent, torch.randint(17, (4, 24))
    states = inference.imagine_rollout(agent, State(**start), list(actions), torch.Generator())
    expected = torch.stack([agent.dec(states.deter[step], states.stoch[step]) for step in (1, 3)])
    torch.testing.assert_close(trained.imagine(start, actions, [2, 4], unchanged), expected)


@pytest.mark.parametrize("edited", ["deter", "stoch"])
def test_an_edit_carries_on_and_has_a_gradient(trained, start, edited):
    actions, push = torch.randint(17, (3, 24)), torch.tensor(0.5, requires_grad=True)
    plain = trained.imagine(start, actions, [1, 3], unchanged)
    pushed = trained.imagine(
        start, actions, [1, 3], lambda site, states, step: states + push if (site, step) == (edited, 2) else states
    )
    assert torch.equal(pushed[0], plain[0])
    assert not torch.allclose(pushed[1], plain[1])
    assert torch.autograd.grad(pushed[1].sum(), push)[0] != 0
