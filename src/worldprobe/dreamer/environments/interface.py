"""What the agent needs of an environment."""

from typing import NamedTuple, Protocol

import numpy as np

# A label with this prefix counts how often an achievement has been reached in the episode.
ACHIEVED = "achieved_"


class Step(NamedTuple):
    image: np.ndarray  # uint8 (64, 64, 3)
    reward: float
    is_last: bool  # the episode is over, for any reason
    is_terminal: bool  # and not just because time ran out
    labels: dict[str, int | float]  # the truth behind the image, with the same names at every step


class Environment(Protocol):
    """A seed and the actions since `reset` must fix an episode in any process: that is how a run resumes."""

    actions: tuple[str, ...]

    def reset(self, seed: int) -> Step: ...

    def step(self, action: int) -> Step: ...
