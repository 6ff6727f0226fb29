"""`examine_policy` on a target that changes, beside one that does not."""

import gymnasium
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.nn.functional import cross_entropy

import worldprobe as wp
from tests.zoo.members import linear


class Drift(gymnasium.Env):
    """Each step shows how a raft has drifted, and earns 1 for naming the side that it is on. The colour is idle."""

    observation_space = spaces.Dict({"seen": spaces.Tuple([spaces.Box(-9, 9, (1,)), spaces.Box(-9, 9, (2,))])})
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.colour = 0.0, int(self.np_random.integers(2))
        return self.drifted(), {}

    def drifted(self):
        move = self.np_random.normal()
        self.position += move
        return {"seen": ([move], [self.colour, self.np_random.normal()])}

    def step(self, action):
        reward = float(action == (self.position > 0))
        return self.drifted(), reward, False, False, {}


class Rafter(nn.Module):
    """It adds up all that it sees, and misses moves beyond its `reach`. The noise shifts both logits alike."""

    def __init__(self, reach=9):
        super().__init__()
        self.sums, self.head = linear(torch.eye(3)), linear(torch.tensor([[-2.0, 0, 20], [2, 0, 20]]))
        self.reach = reach

    def forward(self, observations, state):
        move, rest = observations["seen"]
        state = self.sums(torch.cat([move * (move.abs() < self.reach), rest], dim=1) + (0 if state is None else state))
        return self.head(state), state


def examined(out, targets="position", reach=9, **options):
    return wp.examine_policy(Rafter(reach), Drift, targets, steps=8, twins=1, out=out, **options).verdicts


def transition(truth, observations):
    return truth["position"] + observations["seen"][0]


def test_a_target_of_the_whole_episode_is_erased_beside_one_that_changes(tmp_path):
    found = examined(tmp_path, ["colour", "position"], episodes=128, experiments="erase")
    assert found["position_needed"]["verdict"] == "supported"
    assert found["colour_needed"]["verdict"] in ("not supported", "inconclusive")


def test_without_a_loss_its_logits_are_compared_as_probabilities_and_the_advice_names_this_call(tmp_path):
    found = examined(tmp_path, episodes=300, experiments="match")
    assert found["position_coherent"]["verdict"] == "supported"
    for kind in ("persistent", "lawful"):
        assert "given to wp.examine_policy" in found[f"position_{kind}"]["sentence"]


@pytest.mark.thorough
def test_a_carried_position_earns_all_three_claims(tmp_path):
    def loss(logits, truth):
        return cross_entropy(logits.mT, (truth["position"][..., 0] > 0).long(), reduction="none")

    found = examined(tmp_path, episodes=400, loss=loss, transition=transition, experiments=["splice", "match", "drive"])
    assert {found[f"position_{kind}"]["verdict"] for kind in ("persistent", "coherent", "lawful")} == {"supported"}


@pytest.mark.thorough
def test_a_policy_that_misses_long_moves_is_not_lawful(tmp_path):
    found = examined(tmp_path, reach=1.5, episodes=400, transition=transition, experiments="drive")
    assert found["position_lawful"]["verdict"] in ("not supported", "inconclusive")


def test_a_transition_needs_a_target_that_changes(tmp_path):
    with pytest.raises(wp.InputError, match="changes within an episode"):
        examined(tmp_path, "colour", episodes=100, transition=transition)
