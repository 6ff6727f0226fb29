"""A task that needs memory, and that an agent learns in minutes."""

import numpy as np

from worldprobe.dreamer.environments.interface import Step

_GREY = 128
# Predicting the cue's second frame from its first is what first draws the colour into the recurrent state.
_CUE_STEPS = 2
_COLOURS = np.array([(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0)], np.uint8)


class Recall:
    """A coloured square shows for two steps. After `delay` empty steps a white one asks for the colour.

    The right answer earns 1, and the last frame shows the colour again.
    With no memory the expected return is 1 / `colours`, whatever the policy. The best is 1.
    """

    def __init__(self, colours: int = 4, delay: int = 2) -> None:
        self.actions: tuple[str, ...] = ("red", "green", "blue", "yellow")[:colours]
        self._delay = delay
        self._cue = self._time = 0

    def reset(self, seed: int) -> Step:
        self._cue = int(np.random.default_rng(seed).integers(len(self.actions)))
        self._time = 0
        return self._show(_COLOURS[self._cue])

    def step(self, action: int) -> Step:
        self._time += 1
        if self._time < _CUE_STEPS:
            return self._show(_COLOURS[self._cue])
        if self._time <= _CUE_STEPS + self._delay:
            return self._show(_GREY if self._time < _CUE_STEPS + self._delay else 255)
        return self._show(_COLOURS[self._cue], reward=float(action == self._cue), over=True)

    def _show(self, colour: np.ndarray | int, reward: float = 0.0, over: bool = False) -> Step:
        image = np.full((64, 64, 3), _GREY, np.uint8)
        image[24:40, 24:40] = colour
        return Step(image, reward, over, over, {"cue": self._cue})
