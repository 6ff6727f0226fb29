"""What a training run is told to do."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from worldprobe.dreamer.environments import dark_room
from worldprobe.dreamer.networks.architecture import SIZES
from worldprobe.dreamer.training.losses import ENTROPY_BONUS, WEIGHTS
from worldprobe.dreamer.training.restarts import Start
from worldprobe.errors import InputError, checked_amount, checked_count, require_known

# They say when to stop and what to keep. They change nothing that is learned, so they may change when a run resumes.
SCHEDULE = ("steps", "checkpoint_every", "save_seconds")
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
_LEAST = {"seed": 0, "warmup": 0, "entropy_bonus": 0, "batch_length": 2, "save_seconds": 0}


@dataclass(frozen=True)
class TrainingSettings:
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
    dtype: str | None = None  # of the update; None is bfloat16 on a recent GPU, and float32 elsewhere
    replay_gib: float | None = None  # None leaves only the official limit of five million rows
    log_every: int = 5_000
    steps: int = 1_100_000
    checkpoint_every: int = 100_000
    save_seconds: float = 900.0  # the most work that a kill can lose


PRESETS = {
    "smoke": TrainingSettings(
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
    "quick": TrainingSettings(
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
    "paper": TrainingSettings(),
}
# As many steps as the second paper's agent took, in what one core does overnight.
PRESETS["long"] = replace(
    PRESETS["quick"],
    lanes=16,
    batch_size=16,
    replay_gib=5.0,
    log_every=10_000,
    steps=1_600_000,
    checkpoint_every=50_000,
    save_seconds=600.0,
)
# Only the world model has anything to learn in the dark room, so the hour goes into many small updates.
PRESETS["room"] = TrainingSettings(
    environment=dark_room.NAME,
    size="tiny",
    lanes=16,
    batch_size=8,
    # A sequence starts from the replay's stored state, and so need only span the steps from one landmark to the next.
    batch_length=16,
    train_ratio=8.0,
    learning_rate=3e-3,
    warmup=100,
    # There is no reward. This keeps noise in the critic from narrowing the policy.
    entropy_bonus=0.1,
    replay_gib=0.25,
    log_every=2_000,
    steps=180_000,
    checkpoint_every=10_000,
    save_seconds=300.0,
)


def choose_settings(preset: str, start: Start | None = None, **changes: Any) -> TrainingSettings:
    """A preset, with those of `changes` that are not None. A `start` fixes the size and the environment."""
    require_known("preset", preset, PRESETS)
    given = {name: _checked(name, value) for name, value in changes.items() if value is not None}
    settings = replace(PRESETS[preset], **given)
    require_known("size", settings.size, SIZES)
    first_step = 0
    if start is not None:
        _require_fit(start, settings.steps, given.get("size", start.size))
        settings = replace(settings, size=start.size, environment=start.environment)
        first_step = start.step
    # The lanes step together.
    rounds = math.ceil((settings.steps - first_step) / settings.lanes)
    return replace(settings, steps=first_step + rounds * settings.lanes)


def _require_fit(start: Start, steps: int, size: str) -> None:
    if size != start.size:
        raise InputError(f"{start.file} has the size {start.size}, not {size}. Leave out --size.")
    if steps <= start.step:
        raise InputError(
            f"{start.file} has already taken {start.step:,} steps, and the run would end at {steps:,}. "
            f"The count includes those, so give --steps above {start.step}."
        )


def _checked(name: str, value: Any) -> Any:
    if name == "dtype":
        require_known("dtype", value, DTYPES)
        return value
    kind = {field.name: field.type for field in fields(TrainingSettings)}[name]
    if kind is int:
        return checked_count(name, value, _LEAST.get(name, 1))
    return str(value) if kind is str else checked_amount(name, value, may_be_zero=name in _LEAST)
