"""Any Gymnasium environment that has pixels and discrete actions."""

import importlib
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from PIL import Image

from worldprobe.dreamer.environments.interface import Step
from worldprobe.errors import InputError

# By the start of an id: the package that registers it, and what makes its frames the agent's own view.
_MINIGRID = ("minigrid", {"agent_pov": True, "tile_size": 9})
_FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "MiniGrid-": _MINIGRID,
    "BabyAI-": _MINIGRID,
    "ALE/": ("ale_py", {}),
}
# Smaller arrays of three channels are grids of codes, as MiniGrid's observation is.
_SMALLEST_IMAGE = 16


class GymnasiumEnvironment:
    """The frame is the observation if that is an image, and otherwise what `render` draws, scaled to 64 x 64."""

    def __init__(self, name: str) -> None:
        self.env = _make(name)
        self.info: dict[str, Any] = {}
        space = self.env.action_space
        if not isinstance(space, gymnasium.spaces.Discrete):
            raise InputError(f"{name} has the actions {space}. Wrap it so that they are Discrete, and register that.")
        self.actions = tuple(str(space.start + number) for number in range(space.n))
        self._name = name

    def reset(self, seed: int) -> Step:
        observation, self.info = self.env.reset(seed=seed)
        return Step(self._frame(observation), 0.0, False, False, {})

    def step(self, action: int) -> Step:
        observation, reward, is_terminal, is_cut_off, self.info = self.env.step(int(self.actions[action]))
        return Step(self._frame(observation), float(reward), bool(is_terminal or is_cut_off), bool(is_terminal), {})

    def _frame(self, observation: Any) -> np.ndarray:
        parts = observation.values() if isinstance(observation, Mapping) else [observation]
        image: Any = next(filter(_is_image, parts), None)
        if image is None and not _is_image(image := self.env.render() if self.env.render_mode else None):
            raise InputError(
                f"{self._name} has no pixels: its observation is no uint8 image of (height, width, 3), and it does "
                "not render as rgb_array. Give it one of the two."
            )
        return np.array(Image.fromarray(image.squeeze()).convert("RGB").resize((64, 64), Image.Resampling.BOX))


def _is_image(value: Any) -> bool:
    if not isinstance(value, np.ndarray) or value.dtype != np.uint8 or value.ndim not in (2, 3):
        return False
    return min(value.shape[:2]) >= _SMALLEST_IMAGE and value.shape[2:] in ((), (1,), (3,), (4,))


def _make(name: str) -> gymnasium.Env:
    """`name` may be `module:id`, as for `gymnasium.make`."""
    module, _, plain = name.rpartition(":")
    package, options = next((family for start, family in _FAMILIES.items() if plain.startswith(start)), ("", {}))
    try:
        for needed in filter(None, [package, module]):
            importlib.import_module(needed)
        env = gymnasium.make(plain, **options)
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            return env
        env.close()
        return gymnasium.make(plain, render_mode="rgb_array", **options)
    except ModuleNotFoundError as error:
        raise InputError(f"{name} needs the module {error.name}. Install it, or put it on PYTHONPATH.") from error
    except gymnasium.error.UnregisteredEnv as error:
        raise InputError(f"{error} If a module of yours registers it, give --environment='MODULE:{plain}'.") from error
    except gymnasium.error.Error as error:
        raise InputError(f"Gymnasium cannot make {name}: {error}") from error
