"""Starting a new run from the weights of a checkpoint."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from worldprobe.dreamer.checkpoints import file_key, load_checkpoint
from worldprobe.dreamer.networks.architecture import SIZES, Architecture, architecture_of
from worldprobe.errors import InputError

# About a hundred episodes of Crafter, which is too many to learn by heart in the first updates.
_LONGEST_REFILL = 20_000


@dataclass(frozen=True)
class Start:
    """Where a run's first weights came from. It is kept in the run's record."""

    source: str  # as it was given, made absolute
    file: str
    weights: str  # a key for the file
    shape: Architecture
    environment: str
    step: int
    updates: int
    refill: int  # steps played before learning goes on
    restarts: list[dict[str, Any]]  # oldest first, ending with this one

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Start":
        return replace(cls(**record), shape=Architecture(**record["shape"]))

    @property
    def size(self) -> str:
        named = (size for size in SIZES if architecture_of(size, self.shape.actions) == self.shape)
        return next(named, "custom")


def read_start(source: Path, environment: str | None) -> Start:
    """Reads the newest checkpoint under `source`. With no `environment`, the agent goes on in its own."""
    loaded = load_checkpoint(source)
    environment = loaded.require_environment(environment)
    if not all(weight.isfinite().all() for weight in loaded.agent.parameters()):
        raise InputError(f"{loaded.path} has weights that are not finite. Start from an earlier checkpoint.")
    weights = file_key(loaded.path)
    restart = {"step": loaded.step, "updates": loaded.updates, "weights": weights, "settings": loaded.settings}
    return Start(
        source=str(source),
        file=str(loaded.path),
        weights=weights,
        shape=loaded.agent.shape,
        environment=environment,
        step=loaded.step,
        updates=loaded.updates,
        # An agent that has seen little has little to forget.
        refill=min(loaded.step // 10, _LONGEST_REFILL),
        restarts=[*loaded.restarts, restart],
    )
