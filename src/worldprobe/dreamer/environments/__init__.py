"""Pixel environments with discrete actions: our own, and any of Gymnasium's."""

import re
from collections.abc import Callable

from worldprobe.dreamer.environments import dark_room
from worldprobe.dreamer.environments.interface import Environment
from worldprobe.dreamer.environments.recall import Recall
from worldprobe.errors import InputError, did_you_mean


def make_crafter(anywhere: bool = False) -> Environment:
    try:
        from worldprobe.dreamer.environments.crafter import Crafter, CrafterAnywhere
    except ModuleNotFoundError as error:
        raise InputError(f"Crafter needs the package {error.name}. Run: pip install 'worldprobe[crafter]'") from error
    return CrafterAnywhere() if anywhere else Crafter()


ENVIRONMENTS: dict[str, Callable[[], Environment]] = {
    "crafter": make_crafter,
    "recall": Recall,
    dark_room.NAME: dark_room.DarkRoom,
}


def is_gymnasium_id(name: str) -> bool:
    return bool(re.search(r"-v\d+$", name))


def make_environment(name: str) -> Environment:
    if name in ENVIRONMENTS:
        return ENVIRONMENTS[name]()
    if not is_gymnasium_id(name):
        raise InputError(
            f"There is no environment {name!r}.{did_you_mean(name, ENVIRONMENTS)} Choose from: "
            f"{', '.join(ENVIRONMENTS)}; or give a Gymnasium id with its version, such as MiniGrid-FourRooms-v0."
        )
    try:
        from worldprobe.dreamer.environments.gymnasium import GymnasiumEnvironment
    except ModuleNotFoundError as error:
        raise InputError(f"{name} needs the package {error.name}. Run: pip install 'worldprobe[gymnasium]'") from error
    return GymnasiumEnvironment(name)
