"""A policy is shown a cue once, and must leave a hall by the door that the cue names. Does its memory guide it?

python examples/cue.py
"""

import gymnasium
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

import worldprobe as wp

LENGTH, DOORS = 10, (-3, 0, 3)


class Hall(gymnasium.Env):
    """Each step goes east, and up, straight on or down. The policy sees where it is, and at first a noisy cue."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (5,))
    action_space = gymnasium.spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.door, self.position = self.np_random.integers(3), (0, self.np_random.integers(-3, 4))
        return self.view(cue=np.eye(3)[self.door]), {}

    def step(self, action):
        x, y = self.position = self.position[0] + 1, min(max(self.position[1] + action, -4), 4)
        reward = 1 - abs(y - DOORS[self.door]) / 3 if x == LENGTH else 0
        return self.view(cue=np.zeros(3)), reward, x == LENGTH, False, {}

    def view(self, cue):
        return np.float32([*np.divide(self.position, 4), *(cue + 0.1 * self.np_random.normal(size=3))])


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = nn.GRUCell(5, 32)
        self.head = nn.Linear(32, 3)

    def forward(self, observations, state):
        state = self.memory(observations, state)
        return Categorical(logits=self.head(state)), state


def train(policy, updates=500):
    """By REINFORCE, on 64 episodes at a time."""
    halls, optimiser = [Hall() for _ in range(64)], torch.optim.Adam(policy.parameters(), lr=1e-2)
    for update in range(updates):
        seen = [hall.reset(seed=64 * update + lane)[0] for lane, hall in enumerate(halls)]
        state, log_chance, entropy = None, 0, 0
        for _ in range(LENGTH):
            choice, state = policy(torch.from_numpy(np.stack(seen)), state)
            actions = choice.sample()
            log_chance, entropy = log_chance + choice.log_prob(actions), entropy + choice.entropy()
            seen, rewards, *_ = zip(*map(Hall.step, halls, (actions - 1).tolist()), strict=True)
        returns = torch.tensor(rewards, dtype=torch.float32)
        optimiser.zero_grad()
        (-(returns - returns.mean()) * log_chance - 0.01 * entropy).mean().backward()
        optimiser.step()
    return policy


if __name__ == "__main__":
    torch.manual_seed(0)
    results = wp.examine_policy(train(Policy()), Hall, "door", path="position", out="runs/demo-cue")
    print(results)
