"""Saving an agent, and opening one from any of the places where it can be."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from worldprobe.dreamer import official
from worldprobe.dreamer.environments import ENVIRONMENTS, dark_room, is_gymnasium_id, make_environment
from worldprobe.dreamer.networks.agent import Agent, agent_from
from worldprobe.dreamer.networks.architecture import Architecture
from worldprobe.errors import InputError
from worldprobe.store.tensors import open_tensors, write_tensors

SHIPPED = Path(__file__).with_name("shipped")
FOLDER = "checkpoints"
_CRAFTER_ACTIONS = 17


@dataclass(frozen=True)
class Checkpoint:
    agent: Agent
    path: Path
    environment: str | None  # None where an official checkpoint does not say
    step: int
    updates: int
    settings: dict[str, Any] | None = None  # None for an official checkpoint
    restarts: list[dict[str, Any]] = field(default_factory=list)

    def require_environment(self, given: str | None = None) -> str:
        """The one that is `given`, or else its own. It must have the agent's actions."""
        name = given or self._own_environment()
        if (actions := len(make_environment(name).actions)) != self.agent.shape.actions:
            if self.path.is_relative_to(SHIPPED):
                fix = f"Give an agent of that environment. For the dark room's, give {dark_room.NAME} as the checkpoint"
            elif given or self.settings:
                fix = "Give the --environment that it was trained on"
            else:
                fix = "Check that the config.yaml beside it is its own"
            raise InputError(f"{self.path} has {self.agent.shape.actions} actions, and {name} has {actions}. {fix}.")
        return name

    def _own_environment(self) -> str:
        if self.environment in ENVIRONMENTS or (self.environment and is_gymnasium_id(self.environment)):
            # A file must not choose a module to import, so only the user can give an id's `module:` part.
            return self.environment.rpartition(":")[2]
        task = f"the task {self.environment}" if self.environment else "a task that is not Crafter"
        raise InputError(f"{self.path} was trained on {task}. Give its Gymnasium id, as --environment.")


def file_key(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def checkpoint_path(run: Path, step: int) -> Path:
    return run / FOLDER / f"step-{step:09d}.safetensors"


def checkpoint_steps(run: Path) -> list[int]:
    return sorted(int(path.stem.removeprefix("step-")) for path in run.glob(f"{FOLDER}/step-{'[0-9]' * 9}.safetensors"))


def save_checkpoint(
    path: Path, agent: Agent, settings: dict[str, Any], step: int, updates: int, restarts: Sequence[dict[str, Any]] = ()
) -> None:
    """The trained weights. The slow critic only serves training, so it is kept with the optimiser."""
    record = {"architecture": asdict(agent.shape), "settings": settings, "step": step, "updates": updates}
    write_tensors(path, "agent", agent.trained(), **record, restarts=list(restarts))


def list_checkpoints(source: str | os.PathLike[str] | None = None) -> list[Path]:
    """The files of weights under `source`, oldest first.

    None means the Crafter agent that comes with worldprobe. "dark-room" means the other one, unless it is a path.
    """
    path = SHIPPED if source is None else Path(source).expanduser()
    if path == Path(dark_room.NAME) and not path.exists():
        path = SHIPPED / dark_room.NAME
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(
            f"There is no {path}. Give a run folder or a checkpoint, ours or official, or {dark_room.NAME} for the "
            "packaged agent of that room."
        )
    run = path.parent if path.name == FOLDER else path
    if steps := checkpoint_steps(run):
        return [checkpoint_path(run, step) for step in steps]
    if found := official.official_files(path):
        return found
    if (path / official.OLDER_FILE).exists():
        raise InputError(
            f"{path} has an older layout: one {official.OLDER_FILE}, and no ckpt/*/{official.WEIGHTS}. "
            f"{official.SUPPORTED}"
        )
    raise InputError(
        f"{path} holds no finished checkpoint: neither {FOLDER}/step-*.safetensors nor ckpt/*/{official.WEIGHTS}. "
        "Give the folder of a training run."
    )


def load_checkpoint(source: str | os.PathLike[str] | None = None) -> Checkpoint:
    """The newest checkpoint under `source`, on the CPU."""
    path = list_checkpoints(source)[-1]
    if path.suffix != ".safetensors":
        agent, task, step, updates = official.read_official(path)
        is_crafter = task.startswith("crafter_") if task else agent.shape.actions == _CRAFTER_ACTIONS
        return Checkpoint(agent, path, "crafter" if is_crafter else task, step, updates)
    with open_tensors(path, "agent") as stored:
        record = stored.record
        weights = {name: tensor.clone() for name, tensor in stored.items()}
    weights |= {f"slow{name}": tensor.clone() for name, tensor in weights.items() if name.startswith("val/")}
    agent = agent_from(Architecture(**record["architecture"]), weights)
    settings = record["settings"]
    return Checkpoint(
        agent, path, settings["environment"], record["step"], record["updates"], settings, record.get("restarts", [])
    )
