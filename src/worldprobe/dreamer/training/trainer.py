"""A run in memory: acting and learning in turn, and the state from which it can carry on."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from worldprobe.analysis.seeds import derive_seed, generator_for
from worldprobe.dreamer.environments.interface import Environment
from worldprobe.dreamer.networks.agent import new_agent
from worldprobe.dreamer.networks.architecture import Architecture, architecture_of
from worldprobe.dreamer.networks.dynamics import State
from worldprobe.dreamer.playing import AgentPolicy, Frame, Place, Player
from worldprobe.dreamer.training.learner import FIGURES, Learner
from worldprobe.dreamer.training.losses import ReplayBatch, SamplingNoise
from worldprobe.dreamer.training.metrics import Metrics
from worldprobe.dreamer.training.replay import Replay, row_bytes
from worldprobe.dreamer.training.restarts import Start
from worldprobe.dreamer.training.settings import DTYPES, TrainingSettings
from worldprobe.errors import InputError
from worldprobe.store.tensors import open_tensors, write_tensors

STATE = "state.safetensors"
_MOST_ROWS = 5_000_000
_RETURN_SCALE_BATCHES = 16


def rows_before_learning(settings: TrainingSettings) -> int:
    """Updates begin once there are as many windows as a batch has steps."""
    return (settings.batch_size + settings.lanes) * settings.batch_length


def shape_of(settings: TrainingSettings, actions: int, start: Start | None) -> Architecture:
    return start.shape if start else architecture_of(settings.size, actions)


def replay_rows(settings: TrainingSettings, shape: Architecture, first_step: int = 0) -> int:
    rows = _MOST_ROWS
    if settings.replay_gib is not None:
        rows = min(rows, int(settings.replay_gib * 2**30) // row_bytes(shape))
    if rows < (least := rows_before_learning(settings)):
        raise InputError(
            f"A replay of {settings.replay_gib} GiB holds {rows:,} steps, and learning needs {least:,}. "
            f"Give --replay-gib={math.ceil(least * row_bytes(shape) / 2**30 * 1000) / 1000} or more."
        )
    # A ring that never fills holds the same rows in the same places at any size, so a run can be extended.
    return min(rows, settings.steps - first_step)


class Trainer:
    """With a `start`, its counts go on from there. The caller loads its weights, or restores a saved state."""

    def __init__(
        self,
        settings: TrainingSettings,
        environments: Sequence[Environment],
        device: torch.device,
        start: Start | None = None,
    ) -> None:
        shape = shape_of(settings, len(environments[0].actions), start)
        self.settings = settings
        self.start = start
        self.first_step = start.step if start else 0
        self.first_update = start.updates if start else 0
        self.rows_before_learning = max(rows_before_learning(settings), start.refill if start else 0)
        # With the same seed, a restarted run would meet the maps that its agent has already played.
        self.seed = derive_seed(settings.seed, f"restart {len(start.restarts)}", start.step) if start else settings.seed
        self.agent = new_agent(shape, settings.seed).to(device)
        self.learner = Learner(
            self.agent,
            settings.learning_rate,
            settings.warmup,
            settings.entropy_bonus,
            settings.reward_weight,
            DTYPES[settings.dtype] if settings.dtype else None,
        )
        self.replay = Replay(
            shape, replay_rows(settings, shape, self.first_step), settings.batch_length, settings.lanes
        )
        self.policy = AgentPolicy(self.agent)
        self.player = Player(environments, self.policy, self.seed, "training")
        self.metrics = Metrics()
        self.updates = self.first_update

    @property
    def step(self) -> int:
        return self.first_step + self.replay.added

    def advance(self) -> list[Frame]:
        """One step in each lane, and the updates that fall due with them."""
        settings = self.settings
        frames = self.player.step()
        self.replay.add(frames, self.policy.state)
        for frame in frames:
            self.metrics.add_step(frame.row)
        replayed = (self.replay.added - self.rows_before_learning) * settings.train_ratio
        while (self.updates - self.first_update) * settings.batch_size * settings.batch_length <= replayed:
            if self.start and self.updates == self.first_update:
                self._prepare_to_go_on()
            self.update()
        return frames

    def _prepare_to_go_on(self) -> None:
        """The optimiser needs nothing here: its count starts at zero, so it warms up as in any run."""
        self.replay.skip_fresh()
        draws = (self._draw("scale replay", "scale noise", index) for index in range(_RETURN_SCALE_BATCHES))
        self.learner.measure_return_scale((batch, noise) for batch, noise, _ in draws)

    def _draw(
        self, replay_purpose: str, noise_purpose: str, index: int
    ) -> tuple[ReplayBatch, SamplingNoise, np.ndarray]:
        """A batch, its sampling noise, and its places in the replay."""
        random = np.random.default_rng(derive_seed(self.seed, replay_purpose, index))
        batch, places = self.replay.sample(self.settings.batch_size, random, self.agent.device)
        generator = generator_for(self.seed, noise_purpose, index, self.agent.device)
        return batch, SamplingNoise.draw(generator, self.agent.shape, *places.shape), places

    def update(self) -> None:
        began = time.perf_counter()
        batch, noise, places = self._draw("replay", "update", self.updates)
        outcome = self.learner.update(batch, noise)
        figures = dict(zip(FIGURES, outcome.figures.tolist(), strict=True))
        if broken := [name for name, value in figures.items() if not math.isfinite(value)]:
            raise InputError(
                f"Training diverged: {broken[0]} is {figures[broken[0]]} at update {self.updates + 1:,}. "
                f"Start another run with a --learning-rate below {self.settings.learning_rate:g}."
            )
        self.replay.set_context(places, State(outcome.deter, outcome.stoch))
        self.updates += 1
        self.metrics.add_update(figures | {"update_seconds": time.perf_counter() - began})

    def save(self, folder: Path) -> None:
        """The state file names the replay's files, so writing it is the one act that commits a save."""
        write_tensors(
            folder / STATE,
            "training state",
            self.learner.tensors() | self.policy.state._asdict(),
            replay=self.replay.save(folder),
            updates=self.updates,
            places=self.player.places,
            metrics=asdict(self.metrics),
        )
        self.replay.prune(folder)

    def restore(self, folder: Path) -> None:
        with open_tensors(folder / STATE, "training state") as stored:
            record = stored.record
            self.learner.restore(stored)
            self.policy.state = State(*(stored[name].to(self.agent.device, copy=True) for name in State._fields))
        self.replay.restore(folder, record["replay"])
        self.player.return_to([Place(*place) for place in record["places"]])
        self.updates = record["updates"]
        self.metrics = Metrics(**record["metrics"])


def saved_step(folder: Path, first_step: int = 0) -> int | None:
    if not (folder / STATE).exists():
        return None
    with open_tensors(folder / STATE, "training state") as stored:
        return first_step + stored.record["replay"]["added"]
