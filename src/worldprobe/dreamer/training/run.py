"""A run on disk: its folder, what is kept along the way, and stopping and resuming."""

import json
import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from worldprobe.dreamer.checkpoints import checkpoint_path, checkpoint_steps, load_checkpoint, save_checkpoint
from worldprobe.dreamer.environments import make_environment
from worldprobe.dreamer.playing import Frame
from worldprobe.dreamer.recording import Recording
from worldprobe.dreamer.training.learner import FIGURES
from worldprobe.dreamer.training.resources import require_room
from worldprobe.dreamer.training.restarts import Start, read_start
from worldprobe.dreamer.training.settings import SCHEDULE, TrainingSettings
from worldprobe.dreamer.training.trainer import Trainer, saved_step, shape_of
from worldprobe.errors import InputError, with_options
from worldprobe.machine.progress import progress
from worldprobe.store.files import claim, write_whole
from worldprobe.store.records import library_versions, read_versioned, require_same, write_json

log = logging.getLogger("worldprobe")

FORMAT = 2
RECORD = "training.json"
PROBING_SET = "probing.safetensors"
PROBE_EVERY = 100
_RESUME = "resume"


def find_start(source: Path, environment: str | None, folder: Path | None) -> Start:
    """A run that has begun from `source` no longer needs it, so it resumes though that has since changed or gone."""
    source = source.expanduser().absolute()
    if folder is not None and (folder / RECORD).exists() and saved_step(folder / _RESUME) is not None:
        held = _held_start(folder)
        if held and held.source == str(source) and environment in (None, held.environment):
            return held
    return read_start(source, environment)


def _held_start(folder: Path) -> Start | None:
    record = read_versioned(folder / RECORD, FORMAT)
    return Start.from_record(record["start"]) if "start" in record else None


def _require_same_run(folder: Path, settings: TrainingSettings, start: Start | None) -> None:
    held = _held_start(folder)
    if held and not (start and start.weights == held.weights):
        raise InputError(
            f"{folder} holds a run that started from step {held.step:,} of {held.source}. "
            f"To resume it give --start-from={held.source!r}, or choose another folder with --out."
        )
    if start and not held:
        raise InputError(
            f"{folder} holds a run that started from new weights. "
            "To resume it leave out --start-from, or choose another folder with --out."
        )
    fixed = {name: value for name, value in asdict(settings).items() if name not in SCHEDULE}
    require_same(folder, read_versioned(folder / RECORD, FORMAT).get("settings", {}), fixed)


def _write_record(folder: Path, settings: TrainingSettings, device: torch.device, start: Start | None) -> None:
    record = {"format": FORMAT, "settings": asdict(settings), "device": str(device), "threads": torch.get_num_threads()}
    if start:
        record["start"] = asdict(start)
    write_json(folder / RECORD, record | {"versions": library_versions("torch", "numpy")})


def train(settings: TrainingSettings, folder: Path, device: torch.device, start: Start | None = None) -> None:
    environments = [make_environment(settings.environment) for _ in range(settings.lanes)]
    first_step = start.step if start else 0
    with claim(folder, RECORD):
        if (folder / RECORD).exists():
            _require_same_run(folder, settings, start)
        saved = saved_step(folder / _RESUME, first_step)
        kept = checkpoint_steps(folder)
        if settings.steps in kept and saved in (None, kept[-1]):
            advice = with_options("Give more --steps to go on.")
            log.info("%s has already trained for %s steps. %s", folder, f"{kept[-1]:,}", advice)
            return
        if saved is None and kept:
            raise InputError(f"{folder} has lost its {_RESUME} folder, and cannot go on. Choose another with --out.")
        if saved is not None and saved > settings.steps:
            raise InputError(f"{folder} is already at step {saved:,}. Give more --steps, or another folder with --out.")
        shape = shape_of(settings, len(environments[0].actions), start)
        require_room(settings, shape, folder, first_step, saved or first_step, device)
        _write_record(folder, settings, device, start)

        run = _TrainingLoop(Trainer(settings, environments, device, start), folder)
        what = f"size {settings.size} on {settings.environment}, on {device}, in {folder}"
        if saved is None:
            log.info("Training for %s steps: %s", f"{settings.steps - first_step:,}", what)
            if start:
                run.trainer.agent.load_state_dict(load_checkpoint(start.file).agent.state_dict())
            run.save()
        else:
            log.info("Resuming at step %s of %s: %s", f"{saved:,}", f"{settings.steps:,}", what)
            run.restore()
        if start:
            learns_at = first_step + run.trainer.rows_before_learning
            log.info(
                "Its first weights are step %s of %s. It refills its replay, and learns from step %s.",
                f"{first_step:,}",
                start.file,
                f"{learns_at:,}",
            )
        run.finish()


class _TrainingLoop:
    def __init__(self, trainer: Trainer, folder: Path) -> None:
        self.trainer = trainer
        self.settings = trainer.settings
        self.folder = folder
        self.probing: list[Frame] = []
        self.saved_at = time.monotonic()

    def finish(self) -> None:
        trainer = self.trainer
        settings = self.settings
        # A run that was killed between saving its state and its checkpoint gets that checkpoint now.
        self._keep_checkpoint_if_due()
        with _patient_interrupt() as interrupted, progress("Training", settings.steps, trainer.step) as advance:
            while trainer.step < settings.steps:
                for step, frame in enumerate(trainer.advance(), trainer.step - settings.lanes + 1):
                    if step % PROBE_EVERY == 0:
                        self.probing.append(Frame(frame.image, {"step": step} | frame.row))
                if self._due(settings.log_every):
                    line = trainer.metrics.close_line(trainer.step, trainer.updates, ("update_seconds", *FIGURES))
                    self._write_metrics()
                    log.info(_describe(line))
                stopping = interrupted.is_set()
                overdue = time.monotonic() - self.saved_at > settings.save_seconds
                if stopping or overdue or self._due(settings.checkpoint_every):
                    self.save()
                    self._keep_checkpoint_if_due()
                if stopping:
                    log.info("Stopped and saved at step %s. Run the same command to carry on.", f"{trainer.step:,}")
                    raise KeyboardInterrupt
                advance(settings.lanes)

    def save(self) -> None:
        # The probing set goes first: one that is ahead of the state can be cut back, and one that is behind is lost.
        if self.probing:
            Recording.of(self.probing).save(self.folder / PROBING_SET)
        self.trainer.save(self.folder / _RESUME)
        self.saved_at = time.monotonic()

    def restore(self) -> None:
        self.trainer.restore(self.folder / _RESUME)
        if frames := self.trainer.step // PROBE_EVERY - self.trainer.first_step // PROBE_EVERY:
            self.probing = Recording.load(self.folder / PROBING_SET).frames()[:frames]
        self._write_metrics()

    def _due(self, every: int) -> bool:
        return self.trainer.step % every < self.settings.lanes or self.trainer.step == self.settings.steps

    def _keep_checkpoint_if_due(self) -> None:
        trainer = self.trainer
        if self._due(self.settings.checkpoint_every) or trainer.step == trainer.first_step:
            restarts = trainer.start.restarts if trainer.start else []
            path = checkpoint_path(self.folder, trainer.step)
            save_checkpoint(path, trainer.agent, asdict(self.settings), trainer.step, trainer.updates, restarts)

    def _write_metrics(self) -> None:
        lines = "".join(json.dumps(line) + "\n" for line in self.trainer.metrics.lines)
        write_whole(self.folder / "metrics.jsonl", lines.encode())


def _describe(line: dict[str, Any]) -> str:
    shown = {
        "step": "step {:>9,}",
        "updates": "updates {:>7,}",
        "update_seconds": "{:.2f} s each",
        "loss_image": "image loss {:6.1f}",
        "return": "return {:5.2f}",
        "score": "score {:.2f}",
    }
    return "  ".join(form.format(line[name]) for name, form in shown.items() if line[name] is not None)


@contextmanager
def _patient_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets the event, so that the run can stop between two steps. A second stops it at once."""
    event = threading.Event()
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield event
        return

    def note(*_: object) -> None:
        event.set()
        signal.signal(signal.SIGINT, previous)

    signal.signal(signal.SIGINT, note)
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, previous)
