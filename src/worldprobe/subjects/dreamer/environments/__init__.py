"""Pixel environments with discrete actions. To add one, implement `Environment` and list it in `ENVIRONMENTS`."""

from collections.abc import Callable

from worldprobe.errors import InputError, require_known
from worldprobe.subjects.dreamer.environments.interface import Environment
from worldprobe.subjects.dreamer.environments.recall import Recall


def _crafter() -> Environment:
    try:
        from worldprobe.subjects.dreamer.environments.crafter import Crafter
    except ModuleNotFoundError as error:
        raise InputError(f"Crafter needs the package {error.name}. Run: pip install 'worldprobe[crafter]'") from error
    return Crafter()


ENVIRONMENTS: dict[str, Callable[[], Environment]] = {"crafter": _crafter, "recall": Recall}


def make_environment(name: str) -> Environment:
    require_known("environment", name, ENVIRONMENTS)
    return ENVIRONMENTS[name]()
