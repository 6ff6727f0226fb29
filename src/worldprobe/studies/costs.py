"""What a run will take, told before it starts."""

import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from worldprobe.language.requests import shared_length
from worldprobe.runs.files import require_disk

log = logging.getLogger("worldprobe")

# Of the matmul rate, what a whole run reaches.
_EFFICIENCY = 0.65


@dataclass(frozen=True)
class Costs:
    """Floating-point operations, and bytes. Probes and environments run on the CPU, wherever the model is."""

    model_operations: float
    cpu_operations: float
    memory: int
    disk: int

    def require_disk(self, folder: Path, fix: str) -> None:
        stored = sum(path.stat().st_size for path in folder.rglob("*.safetensors"))
        require_disk(folder, self.disk - stored, f"Free some, or choose another --out{fix}.")

    def seconds(self, model_rate: float, cpu_rate: float) -> float:
        return (self.model_operations / model_rate + self.cpu_operations / cpu_rate) / _EFFICIENCY

    def tell(self, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        log.info("The model runs on %s in %s, and the probes on cpu", device, str(dtype).removeprefix("torch."))
        minutes = self.seconds(matmul_rate(device, dtype), matmul_rate(torch.device("cpu"), torch.float32)) / 60
        duration = (
            "under a minute" if minutes < 1 else f"{minutes:.0f} min" if minutes < 120 else f"{minutes / 60:.1f} h"
        )
        sizes = (self.memory / 2**30, self.disk / 2**30)
        log.info("Estimate, from the start: %s, %.1f GiB of memory and %.1f GiB of disk", duration, *sizes)


def matmul_rate(device: torch.device, dtype: torch.dtype, size: int = 512) -> float:
    """Floating-point operations a second."""
    square, times = torch.ones(size if device.type == "cpu" else 8 * size, device=device, dtype=dtype).diag(), []
    for _ in range(5):
        start = time.perf_counter()
        float((square @ square)[0, 0])
        times.append(time.perf_counter() - start)
    return 2 * len(square) ** 3 / min(times)


def ridge_memory(width: int) -> int:
    """A decomposition holds four float64 matrices."""
    return 32 * width**2


def distinct_words(texts: Iterable[str]) -> int:
    """The nodes of a prefix tree of words, which needs no tokenizer."""
    ordered = sorted({tuple(text.split()) for text in texts})
    return sum(
        len(words) - shared_length(before, words) for before, words in zip([(), *ordered], ordered, strict=False)
    )
