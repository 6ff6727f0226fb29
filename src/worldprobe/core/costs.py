"""What a run will take, told before it starts."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from worldprobe.machine.matmul import linear
from worldprobe.store.files import require_disk
from worldprobe.store.folder import REPLACED

log = logging.getLogger("worldprobe")

# Of the matmul rate, what a whole run reaches.
_EFFICIENCY = 0.55
# A probe's cost is in matmul operations that would take as long.
_RIDGE_COST, _SOLVING_COST = 10, 15
_TIMED_SIZES = (256, 512, 1_024, 2_048, 4_096)
_TIMINGS = 8
_A_WHILE = 1e-3

Product = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Costs:
    """What some work takes, in floating-point operations and in bytes. Probes are fitted in float32 where the model is.

    `other_seconds` are those of small operations, which neither more threads nor a GPU would shorten.

    Examples:
        >>> wp.Costs.of_probing(rows=10_000, widths=[512, 512]).disk
        40960000
    """

    model_operations: float = 0
    cpu_operations: float = 0
    memory: int = 0
    disk: int = 0
    probe_operations: float = 0
    other_seconds: float = 0

    @classmethod
    def of_probing(cls, rows: int, widths: Sequence[int]) -> "Costs":
        """Returns the costs of storing so many `rows` at sites of these `widths`, and of fitting ridge at each."""
        operations = _RIDGE_COST * rows * sum(width * min(width, rows) for width in widths)
        operations += _SOLVING_COST * sum(min(width, rows) ** 3 for width in widths)
        return cls(memory=ridge_memory(max(widths)), disk=4 * rows * sum(widths), probe_operations=operations)

    def __add__(self, other: "Costs") -> "Costs":
        """The costs of doing one after the other."""
        return Costs(
            self.model_operations + other.model_operations,
            self.cpu_operations + other.cpu_operations,
            max(self.memory, other.memory),
            self.disk + other.disk,
            self.probe_operations + other.probe_operations,
            self.other_seconds + other.other_seconds,
        )


def repeated(costs: Costs, times: float) -> Costs:
    """The costs of doing the same work so many `times`, in the same memory and on the same disk."""
    work = ("model_operations", "cpu_operations", "probe_operations", "other_seconds")
    return replace(costs, **{name: times * getattr(costs, name) for name in work})


def require_room(costs: Costs, folder: Path, fix: str) -> None:
    reusable = (path for path in folder.rglob("*.safetensors") if not path.is_relative_to(folder / REPLACED))
    stored = sum(path.stat().st_size for path in reusable)
    require_disk(folder, costs.disk - stored, fix)


def seconds(costs: Costs, model_rate: float, cpu_rate: float, probe_rate: float | None = None) -> float:
    """The time that the `costs` take, at these rates in operations a second. By default the probes have the CPU's."""
    arithmetic = costs.model_operations / model_rate + costs.cpu_operations / cpu_rate
    return (arithmetic + costs.probe_operations / (probe_rate or cpu_rate)) / _EFFICIENCY + costs.other_seconds


def seconds_on(costs: Costs, device: torch.device, dtype: torch.dtype) -> float:
    """The time that the `costs` take with the model on this `device` and in this `dtype`, at this machine's rates."""
    cpu_rate = matmul_rate(torch.device("cpu"), torch.float32)
    probe_rate = cpu_rate if device.type == "cpu" else matmul_rate(device, torch.float32)
    return seconds(costs, matmul_rate(device, dtype, linear), cpu_rate, probe_rate)


def tell(costs: Costs, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
    log.info("The model runs on %s in %s, and the probes on %s", device, str(dtype).removeprefix("torch."), device)
    log.info("Estimate, from the start: %s", estimate_words(costs, device, dtype))


def duration_words(taken: float) -> str:
    """Words for a time of `taken` seconds."""
    if taken < 90:
        return f"{max(1, taken):.0f} s"
    return f"{taken / 60:.0f} min" if taken < 7_200 else f"{taken / 3_600:.1f} h"


def estimate_words(costs: Costs, device: torch.device, dtype: torch.dtype) -> str:
    duration = duration_words(seconds_on(costs, device, dtype))
    return f"{duration}, {costs.memory / 2**30:.1f} GiB of memory and {costs.disk / 2**30:.1f} GiB of disk"


def matmul_rate(device: torch.device, dtype: torch.dtype, product: Product = torch.matmul) -> float:
    """Floating-point operations a second, in the smallest square `product` that keeps the device busy for a while.

    On a busy machine a longer one is always interrupted, and its time says more of the other jobs than of this one.
    """
    best = 0.0
    for size in _TIMED_SIZES:
        square = torch.ones(size, device=device, dtype=dtype).diag()
        times = []
        for _ in range(_TIMINGS):
            start = time.perf_counter()
            float(product(square, square)[0, 0])
            times.append(time.perf_counter() - start)
        best = max(best, 2 * size**3 / min(times))
        if min(times) > _A_WHILE:
            break
    return best


def ridge_memory(width: int) -> int:
    """The bytes that ridge needs at a site of this `width`, whose decomposition holds four float64 matrices."""
    return 32 * width**2
