"""What a run will take, told before it starts."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from worldprobe.store.files import require_disk
from worldprobe.store.folder import REPLACED

log = logging.getLogger("worldprobe")

# Of the matmul rate, what a whole run reaches.
_EFFICIENCY = 0.65
# A probe's cost is in matmul operations that would take as long.
_RIDGE_COST = 10


@dataclass(frozen=True)
class Costs:
    """Floating-point operations, and bytes. Probes and environments run on the CPU, wherever the model is.

    Examples:
        >>> wp.Costs.of_probing(rows=10_000, widths=[512, 512]).disk
        40960000
    """

    model_operations: float = 0
    cpu_operations: float = 0
    memory: int = 0
    disk: int = 0

    @classmethod
    def of_probing(cls, rows: int, widths: Sequence[int]) -> "Costs":
        """Of storing so many `rows` at sites of these `widths`, and fitting ridge at each."""
        operations = _RIDGE_COST * rows * sum(width * min(width, rows) for width in widths)
        return cls(0, operations, ridge_memory(max(widths)), 4 * rows * sum(widths))

    def __add__(self, other: "Costs") -> "Costs":
        """One after the other."""
        return Costs(
            self.model_operations + other.model_operations,
            self.cpu_operations + other.cpu_operations,
            max(self.memory, other.memory),
            self.disk + other.disk,
        )


def require_room(costs: Costs, folder: Path, fix: str) -> None:
    reusable = (path for path in folder.rglob("*.safetensors") if not path.is_relative_to(folder / REPLACED))
    stored = sum(path.stat().st_size for path in reusable)
    require_disk(folder, costs.disk - stored, fix)


def seconds(costs: Costs, model_rate: float, cpu_rate: float) -> float:
    return (costs.model_operations / model_rate + costs.cpu_operations / cpu_rate) / _EFFICIENCY


def tell(costs: Costs, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
    log.info("The model runs on %s in %s, and the probes on cpu", device, str(dtype).removeprefix("torch."))
    log.info("Estimate, from the start: %s", estimate_words(costs, device, dtype))


def estimate_words(costs: Costs, device: torch.device, dtype: torch.dtype) -> str:
    minutes = seconds(costs, matmul_rate(device, dtype), matmul_rate(torch.device("cpu"), torch.float32)) / 60
    duration = "under a minute" if minutes < 1 else f"{minutes:.0f} min" if minutes < 120 else f"{minutes / 60:.1f} h"
    return f"{duration}, {costs.memory / 2**30:.1f} GiB of memory and {costs.disk / 2**30:.1f} GiB of disk"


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
