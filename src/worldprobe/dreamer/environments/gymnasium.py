"""Any Gymnasium environment that has pixels and discrete actions."""

import copy
import importlib
from typing import Any

import gymnasium
import numpy as np

from worldprobe.dreamer.environments.interface import Step
from worldprobe.dreamer.environments.pictures import PictureLayout, scaled_frame
from worldprobe.errors import InputError

# By the start of an id: the package that registers it, and what makes its frames the agent's own view.
_MINIGRID = ("minigrid", {"agent_pov": True, "tile_size": 9})
_FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "MiniGrid-": _MINIGRID,
    "BabyAI-": _MINIGRID,
    "ALE/": ("ale_py", {}),
}
_TRIAL_STEPS = 12


class GymnasiumEnvironment:
    """The frame is the picture or the grid in the observation. Only if there is none is it what `render` draws.

    It `always_ends` if it has a time limit, or is of a family whose episodes are known to end.
    """

    def __init__(self, name: str) -> None:
        self.env = make_gymnasium(name, renders=True)
        self.info: dict[str, Any] = {}
        space = self.env.action_space
        if not isinstance(space, gymnasium.spaces.Discrete):
            raise InputError(f"{name} has the actions {space}. Wrap it so that they are Discrete, and register that.")
        self.actions = tuple(str(space.start + number) for number in range(space.n))
        package, options = _family_of(name)
        self.always_ends = bool(package or (self.env.spec and self.env.spec.max_episode_steps))
        # MiniGrid draws the very tiles that its codes stand for, unless a wrapper has changed the view.
        draws_its_view = "agent_pov" in options and self.env.observation_space == self.env.unwrapped.observation_space
        trial = self._trial()
        self._layout = None if draws_its_view else PictureLayout.of(self.env.observation_space, trial)
        if self._layout is None and not (self.env.render_mode and np.asarray(self.env.render()).ndim in (2, 3)):
            raise InputError(
                f"{name} has no pixels: its observation holds no picture or grid, and it does not render as rgb_array. "
                "Give it one of the two, or for a policy of your own use examine_policy."
            )

    def _trial(self) -> list[Any]:
        """The observations of a few steps under random actions."""
        observations = [copy.deepcopy(self.env.reset(seed=0)[0])]
        for action in np.random.default_rng(0).choice(self.actions, _TRIAL_STEPS):
            observation, _, is_terminal, is_cut_off, _ = self.env.step(int(action))
            observations.append(copy.deepcopy(observation))
            if is_terminal or is_cut_off:
                break
        return observations

    def reset(self, seed: int) -> Step:
        observation, self.info = self.env.reset(seed=seed)
        return Step(self._frame(observation), 0.0, False, False, {})

    def step(self, action: int) -> Step:
        observation, reward, is_terminal, is_cut_off, self.info = self.env.step(int(self.actions[action]))
        return Step(self._frame(observation), float(reward), bool(is_terminal or is_cut_off), bool(is_terminal), {})

    def _frame(self, observation: Any) -> np.ndarray:
        if self._layout is None:
            return scaled_frame(np.asarray(self.env.render(), np.uint8).squeeze())
        return self._layout.frame(observation)


def _family_of(name: str) -> tuple[str, dict[str, Any]]:
    plain = name.rpartition(":")[2]
    return next((family for start, family in _FAMILIES.items() if plain.startswith(start)), ("", {}))


def make_gymnasium(name: str, renders: bool = False) -> gymnasium.Env:
    """`name` may be `module:id`, as for `gymnasium.make`. One that `renders` draws arrays, if it can."""
    module, _, plain = name.rpartition(":")
    package, options = _family_of(name)
    try:
        for needed in filter(None, [package, module]):
            importlib.import_module(needed)
        env = gymnasium.make(plain, **options)
        if not renders or "rgb_array" not in env.metadata.get("render_modes", ()):
            return env
        env.close()
        return gymnasium.make(plain, render_mode="rgb_array", **options)
    except ModuleNotFoundError as error:
        raise InputError(f"{name} needs the module {error.name}. Install it, or put it on PYTHONPATH.") from error
    except gymnasium.error.UnregisteredEnv as error:
        raise InputError(f"{error} If a module of yours registers it, give --environment='MODULE:{plain}'.") from error
    except gymnasium.error.Error as error:
        raise InputError(f"Gymnasium cannot make {name}: {error}") from error
