"""The device that a run computes on, and its memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from worldprobe.errors import InputError

_CPU = torch.device("cpu")


def choose_device(device: str | torch.device | None) -> torch.device:
    if device is None or device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    present = ["cpu"] + ["cuda"] * torch.cuda.is_available() + [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    if str(device) not in present:
        raise InputError(f"There is no device {str(device)!r} here. Choose from: {', '.join(present)}.")
    return torch.device(device)


def require_memory(needed: int, what: str, fix: str, device: torch.device = _CPU) -> None:
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    if needed > free:
        raise InputError(
            f"{what} needs about {needed / 2**30:.1f} GiB of memory on {device}, and {free / 2**30:.1f} is free. {fix}"
        )


def is_out_of_memory(error: BaseException) -> bool:
    # PyTorch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)


@contextmanager
def memory_explained(fix: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(f"The run is out of memory. {fix}") from error
