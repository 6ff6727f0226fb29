"""What a training run is told to do."""

import math
import numbers
from dataclasses import dataclass, fields, replace
from typing import Any

from worldprobe.dreamer.architecture import architecture_of
from worldprobe.dreamer.losses import ENTROPY_BONUS, WEIGHTS
from worldprobe.errors import InputError

# They say when to stop and what to keep. They change nothing that is learned, so they may change when a run resumes.
SCHEDULE = ("steps", "checkpoint_every", "save_seconds")
_LEAST = {"seed": 0, "warmup": 0, "entropy_bonus": 0, "batch_length": 2, "save_seconds": 0}


@dataclass(frozen=True)
class Settings:
    """The defaults are the official ones for Crafter."""

    environment: str = "crafter"
    size: str = "200m"
    seed: int = 0
    lanes: int = 1  # environments played side by side
    batch_size: int = 16
    batch_length: int = 64
    train_ratio: float = 512.0  # replayed steps for each step of the environment
    learning_rate: float = 4e-5
    warmup: int = 1000
    entropy_bonus: float = ENTROPY_BONUS
    reward_weight: float = WEIGHTS["rew"]
    replay_gib: float | None = None  # None leaves only the official limit of five million rows
    log_every: int = 5_000
    steps: int = 1_100_000
    checkpoint_every: int = 100_000
    save_seconds: float = 900.0  # the most work that a kill can lose


PRESETS = {
    "smoke": Settings(
        size="tiny",
        lanes=2,
        batch_size=4,
        batch_length=8,
        train_ratio=2.0,
        learning_rate=1e-3,
        warmup=5,
        log_every=100,
        steps=300,
        checkpoint_every=100,
    ),
    "quick": Settings(
        size="1m",
        lanes=4,
        batch_size=8,
        batch_length=16,
        train_ratio=8.0,
        learning_rate=2e-3,
        warmup=100,
        entropy_bonus=3e-3,
        # At the official 1, pixels take all of so small a model, and it never learns which actions earn reward.
        reward_weight=100.0,
        replay_gib=2.0,
        log_every=2_000,
        steps=100_000,
        checkpoint_every=10_000,
        save_seconds=120.0,
    ),
    "paper": Settings(),
}


def choose_settings(preset: str, **changes: Any) -> Settings:
    """A preset, with those of `changes` that are not None."""
    if preset not in PRESETS:
        raise InputError(f"There is no preset {preset!r}. Choose from: {', '.join(PRESETS)}.")
    kinds = {field.name: field.type for field in fields(Settings)}
    given: dict[str, Any] = {
        name: str(value) if kinds[name] is str else checked_number(name, value, kinds[name] is int, _LEAST.get(name))
        for name, value in changes.items()
        if value is not None
    }
    settings = replace(PRESETS[preset], **given)
    architecture_of(settings.size, actions=1)
    # The lanes step together.
    return replace(settings, steps=math.ceil(settings.steps / settings.lanes) * settings.lanes)


def checked_number(name: str, value: Any, whole: bool, least: int | None = None) -> Any:
    """`value` as a plain int or float. It must be at least `least`, or by default above 0."""
    usable = isinstance(value, numbers.Integral if whole else numbers.Real) and not isinstance(value, bool)
    if not (usable and math.isfinite(value) and (value > 0 if least is None else value >= least)):
        bound = "above 0" if least is None else f"of {least} or more"
        raise InputError(f"The setting {name} is {value!r}. Give a {'whole ' * whole}number {bound}.")
    return int(value) if whole else float(value)
