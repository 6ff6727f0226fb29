"""Refusing, before it starts, a run that would end for want of memory or disk."""

from pathlib import Path

import torch

from worldprobe.dreamer.networks.agent import count_weights
from worldprobe.dreamer.networks.architecture import Architecture
from worldprobe.dreamer.training.losses import HORIZON
from worldprobe.dreamer.training.replay import row_bytes
from worldprobe.dreamer.training.settings import TrainingSettings
from worldprobe.dreamer.training.trainer import replay_rows
from worldprobe.machine.devices import require_memory
from worldprobe.store.files import require_disk


def require_room(
    settings: TrainingSettings, shape: Architecture, folder: Path, first_step: int, step: int, device: torch.device
) -> None:
    """Refuses a run that would not fit. It began at `first_step`, and is now at `step`."""
    weights = 4 * count_weights(shape)
    rows = replay_rows(settings, shape, first_step)
    replay = rows * row_bytes(shape)
    # Weights, gradients, two moments, and the optimiser's two temporaries. With CUDA the host only copies them to save.
    update = 6 * weights + (_activation_bytes(shape, settings) if device.type != "cuda" else 0)
    what = f"With {replay / 2**30:.1f} GiB for its replay, this run"
    require_memory(replay + update, what, "Lower --replay-gib, --size or --batch-size.")
    checkpoints = (settings.steps - step) // settings.checkpoint_every + 2
    # During a save, the old state and the old context lie beside the new.
    needed = (
        (rows - min(step - first_step, rows)) * row_bytes(shape) + rows * 2 * shape.deter + (checkpoints + 6) * weights
    )
    require_disk(folder, needed, "Lower --replay-gib, raise --checkpoint-every, or choose another --out.")


def _activation_bytes(shape: Architecture, settings: TrainingSettings) -> int:
    """Roughly what the backward pass keeps: feature maps, imagined features, and the steps of the recurrent core."""
    floats = 50_000 * shape.depth + 60_000 + (HORIZON + 1) * (shape.deter + 2 * shape.stoch) + 16 * shape.deter
    return 4 * floats * settings.batch_size * settings.batch_length
