"""Policies whose weights are set by hand, in a maze where a cue at the start says which way to turn at the end."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import nn

import worldprobe as wp
from tests.zoo.members import linear, rotation
from worldprobe.subjects.borrowing import own_random_state

GOAL, COLOUR, SIGN, JUNCTION, NOISE = 0, 1, 2, 3, slice(4, 7)
LEFT, RIGHT, FORWARD = range(3)
WIDTH, UNITS = 7, 8


class Maze(gymnasium.Env):
    """The first step shows the goal's side and a colour, which matches it with the probability `agreement`.

    After a corridor of 2 to 4 steps, a turn to the goal's side earns 1. With `has_sign`, the junction shows that side.
    """

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (WIDTH,))
    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, has_sign=False, agreement=0.5):
        self.has_sign, self.agreement = has_sign, agreement

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = int(self.np_random.integers(2))
        self.colour = self.goal if self.np_random.random() < self.agreement else 1 - self.goal
        self.length = int(self.np_random.integers(2, 5))
        self.place = (0, 0)
        self.time = 0
        return self.view(), {}

    def step(self, action):
        self.time += 1
        is_turn = self.place[0] == self.length and action != FORWARD
        if is_turn:
            self.place = (self.length, 2 * action - 1)
        elif action == FORWARD:
            self.place = (min(self.place[0] + 1, self.length), 0)
        return self.view(), float(is_turn and action == self.goal), is_turn, self.time >= 8, {}

    def view(self):
        seen = np.zeros(WIDTH, np.float32)
        seen[NOISE] = self.np_random.normal(size=3)
        if not self.time:
            seen[[GOAL, COLOUR]] = 2 * self.goal - 1, 2 * self.colour - 1
        if self.place[0] == self.length:
            seen[[SIGN, JUNCTION]] = self.has_sign * (2 * self.goal - 1), 1
        return seen


class Rememberer(nn.Module):
    """It keeps the goal and the colour, beside fading noise, in rotated units. It turns by what it `acts_on`."""

    def __init__(self, acts_on):
        super().__init__()
        turn = rotation(UNITS)
        written = torch.zeros(UNITS, WIDTH)
        written[0, GOAL] = written[1, COLOUR] = 1
        written[2:, NOISE] = 0.3 * torch.randn(UNITS - 2, 3)
        self.write = linear(turn @ written)
        self.keep = linear(turn @ torch.diag(torch.tensor([1, 1, 0.8, 0.6, 0.4, 0.2, -0.3, -0.6])) @ turn.T)
        sides = torch.tensor([-4.0, 4.0, 0.0])
        self.recall = linear(sides[:, None] * turn[:, acts_on] if acts_on != SIGN else torch.zeros(3, UNITS))
        looked = torch.zeros(3, WIDTH)
        looked[FORWARD, JUNCTION] = -24
        looked[:, SIGN] = sides * (acts_on == SIGN)
        self.look = linear(looked, torch.tensor([0.0, 0.0, 12.0]))

    def forward(self, observations, state):
        memory = self.write(observations) + self.keep(torch.zeros(len(observations), UNITS) if state is None else state)
        return self.recall(memory) + self.look(observations), memory


@dataclass(frozen=True)
class Player:
    """`true` and `false` list, for each target, the kinds of claim whose answer follows from the weights."""

    policy: nn.Module
    environment: Callable[[], gymnasium.Env]
    targets: list[str]
    true: Mapping[str, str] = field(default_factory=dict)
    false: Mapping[str, str] = field(default_factory=dict)


def acts_on_memory():
    """The sign is there, and it never looks at it."""
    return Player(Rememberer(GOAL), partial(Maze, True), ["goal"], true={"goal": "needed guides"})


def acts_on_sign():
    """It holds the very same memory, in the same maze."""
    return Player(Rememberer(SIGN), partial(Maze, True), ["goal"], false={"goal": "guides"})


def acts_on_shortcut():
    """It turns by the colour, which matches the goal in 85% of the episodes."""
    true = {"colour": "guides"}
    return Player(Rememberer(COLOUR), partial(Maze, False, 0.85), ["goal", "colour"], true, {"goal": "needed guides"})


POLICIES = (acts_on_memory, acts_on_sign, acts_on_shortcut)


def policy_trials(build: Callable[[], Player], seed: int) -> list[dict[str, Any]]:
    """As `trials`, for the experiments of `wp.examine_policy` that are played in closed loop, at its defaults."""
    with own_random_state(seed):
        player = build()
    with tempfile.TemporaryDirectory() as out:
        options = {"experiments": ["erase", "guide"], "seed": seed, "out": out}
        found = wp.examine_policy(player.policy, player.environment, player.targets, **options).verdicts
    claims = {
        f"{target}_{kind}": is_true
        for is_true, listed in ((True, player.true), (False, player.false))
        for target, kinds in listed.items()
        for kind in kinds.split()
    }
    return [
        {"member": build.__name__, "seed": seed, "claim": claim, "is_true": is_true}
        | {key: found[claim][key] for key in ("verdict", "sentence")}
        for claim, is_true in claims.items()
    ]
