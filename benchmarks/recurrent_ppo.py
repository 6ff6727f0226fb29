"""sb3-contrib's RecurrentPPO, as it is. It must act as its own `predict` does, and once trained it is examined.

python -m benchmarks.recurrent_ppo [agreement trained]
"""

import sys
import tempfile

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import worldprobe as wp
from tests.zoo.policies import Maze
from worldprobe.policies.arena import Arena
from worldprobe.policies.recording import record
from worldprobe.policies.spaces import within_space
from worldprobe.policies.unrolled import UnrolledPolicy
from worldprobe.policies.wrappers import policy_module

VECTOR, IMAGE = spaces.Box(-2, 6, (3,)), spaces.Box(0, 255, (40, 40, 3), np.uint8)
SQUASHED = {"use_sde": True, "policy_kwargs": {"squash_output": True}}
CASES = {
    "discrete": ("MlpLstmPolicy", spaces.Discrete(5), spaces.Discrete(3), {}),
    "several choices": ("MlpLstmPolicy", VECTOR, spaces.MultiDiscrete([2, 3]), {}),
    "switches": ("MlpLstmPolicy", spaces.MultiBinary(4), spaces.MultiBinary(3), {}),
    "continuous": ("MlpLstmPolicy", VECTOR, spaces.Box(-1, 1, (2,)), {}),
    "squashed": ("MlpLstmPolicy", VECTOR, spaces.Box(0, 4, (2,)), SQUASHED),
    "normalised": ("MlpLstmPolicy", VECTOR, spaces.Box(-1, 1, (2,)), {}),
    "images": ("CnnLstmPolicy", IMAGE, spaces.Box(-1, 1, (2,)), {}),
    "dict": ("MultiInputLstmPolicy", spaces.Dict(image=IMAGE, more=VECTOR), spaces.Box(-1, 1, (2,)), {}),
}


class Noise(gymnasium.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = self.np_random.random()
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


def agreement():
    for name, (kind, observed, actions, options) in CASES.items():

        def make(observed=observed, actions=actions):
            return Noise(observed, actions)

        env = make_vec_env(make)
        if name == "normalised":
            env = VecNormalize(env)
            env.obs_rms.update(np.stack([observed.sample() for _ in range(50)]))
        model = RecurrentPPO(kind, env, seed=0, **options)
        # As it is drawn, the last layer is so small that all actions would be alike.
        model.policy.action_net.weight.data *= 100
        arena = Arena(make, "level", steps=5, seed=0, deterministic=True)
        with torch.no_grad():
            played = record(UnrolledPolicy(policy_module(model), arena.observations.form, arena.actions), arena, 4)
        state = None
        for step in range(5):
            parts = {key.partition(".")[2]: part[:, step].numpy() for key, part in played.observations.items()}
            seen = parts.get("", parts)
            seen = env.normalize_obs(seen) if name == "normalised" else seen
            theirs, state = model.predict(seen, state, deterministic=True)
            np.testing.assert_allclose(within_space(played.actions[:, step], actions), theirs, atol=1e-4)
        with tempfile.TemporaryDirectory() as out:
            options = {"episodes": 40, "steps": 4, "twins": 1, "out": out}
            verdict = wp.examine_policy(model, make, "level", **options).verdicts["level_learned"]["verdict"]
        assert verdict != "not run", "it has no twin"
        print(f"{name}: the same actions as predict, and the study runs", flush=True)


def trained():
    """The maze has no sign, so the policy must remember the goal, and it has no use for the colour."""
    sizes = {"lstm_hidden_size": 16, "net_arch": []}
    options = {"n_steps": 32, "batch_size": 512, "n_epochs": 4, "learning_rate": 1e-2, "policy_kwargs": sizes}
    model = RecurrentPPO("MlpLstmPolicy", make_vec_env(Maze, 16), seed=0, **options).learn(30_000)
    with tempfile.TemporaryDirectory() as out:
        for claim, verdict in wp.examine_policy(model, Maze, ["goal", "colour"], out=out).verdicts.items():
            print(f"  {claim}: {verdict['verdict']}. {verdict['sentence']}", flush=True)


if __name__ == "__main__":
    for check in (agreement, trained):
        if check.__name__ in (sys.argv[1:] or [check.__name__]):
            check()
