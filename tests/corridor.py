"""A Gymnasium environment of a user's own."""

import gymnasium
import numpy as np


class Corridor(gymnasium.Env):
    """A bright bar that steps left or right. Like many environments, it gives no info on a reset."""

    observation_space = gymnasium.spaces.Box(0, 255, (32, 32), np.uint8)
    action_space = gymnasium.spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.left = int(self.np_random.integers(8)), int(self.np_random.integers(10, 16))
        return self.frame(), {}

    def step(self, action):
        self.place, self.left = int(np.clip(self.place + action, 0, 7)), self.left - 1
        return self.frame(), float(self.place == 7), False, not self.left, {"x": self.place, "mood": "calm"}

    def frame(self):
        return np.tile(255 * (np.arange(32) // 4 == self.place), (32, 1)).astype(np.uint8)


gymnasium.register("Corridor-v0", Corridor)
CORRIDOR = "Corridor-v0"
