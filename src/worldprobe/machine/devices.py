"""The device that a run computes on, and its memory."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from worldprobe.errors import InputError
from worldprobe.machine.memory import free_memory

log = logging.getLogger("worldprobe")

_CPU = torch.device("cpu")
_INSTALL_PAGE = "https://pytorch.org/get-started/locally/"
# The allocators of the CPU and of Apple's GPU raise a plain RuntimeError.
_OUT_OF_MEMORY = ("DefaultCPUAllocator", "MPS backend out of memory")


def choose_device(device: str | torch.device | None) -> torch.device:
    """Returns the `device` once it is checked.

    The default is CUDA if that works, else the CPU, and never Apple's `mps`.
    """
    if device is None or device == "auto":
        if torch.cuda.is_available():
            return torch.device("cuda")
        # The count comes from the driver's own library, which sees a GPU even where PyTorch cannot start CUDA.
        if torch.cuda.device_count():
            log.warning("There is a GPU, but the CPU is used. %s", _why_no_cuda())
        return _CPU
    present = _present_devices()
    if str(device) in present:
        return torch.device(device)
    kind = str(device).partition(":")[0]
    if kind in _WHY_ABSENT and kind not in present:
        raise InputError(
            f"There is no device {str(device)!r} that PyTorch can use. {_WHY_ABSENT[kind]()} Or give --device=cpu."
        )
    raise InputError(f"There is no device {str(device)!r} here. Choose from: {', '.join(present)}.")


def _present_devices() -> list[str]:
    present = ["cpu"]
    if torch.cuda.is_available():
        present += ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if torch.backends.mps.is_available():
        present += ["mps", "mps:0"]
    other = torch.accelerator.current_accelerator(check_available=True)
    if other and other.type not in _WHY_ABSENT:
        count = torch.get_device_module(other).device_count()
        present += [other.type, *(f"{other.type}:{index}" for index in range(count))]
    return present


def _why_no_cuda() -> str:
    if not torch.backends.cuda.is_built():
        return f"PyTorch {torch.__version__} was built without CUDA. Install a build with it, from {_INSTALL_PAGE}."
    reason = "No GPU is visible"
    try:
        torch.cuda.init()
    except RuntimeError as error:  # It says whether the driver is too old or missing, or sees no GPU.
        reason = str(error).partition(". ")[0].strip().rstrip(".")
    return (
        f"PyTorch was built for CUDA {torch.version.cuda}, and cannot start it: {reason}. Check that nvidia-smi "
        "lists a GPU and that CUDA_VISIBLE_DEVICES does not hide it. If nvidia-smi shows an older CUDA version, "
        f"update the driver or install a PyTorch for that version, from {_INSTALL_PAGE}."
    )


def _why_no_mps() -> str:
    if not torch.backends.mps.is_built():
        return f"PyTorch {torch.__version__} was built without it. It needs a Mac, and a Python for Apple silicon."
    return "This Mac's GPU or its macOS is too old for this PyTorch. Update macOS."


_WHY_ABSENT = {"cuda": _why_no_cuda, "mps": _why_no_mps}


def rounds_products(device: torch.device) -> bool:
    """Whether the user has float32 matrices multiplied in fewer bits there, by autocast or TF32."""
    backend = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}.get(device.type)
    precision = getattr(getattr(backend, "matmul", None), "fp32_precision", None)
    return torch.is_autocast_enabled(device.type) or precision in ("tf32", "bf16")


def require_memory(needed: int, what: str, fix: str, device: torch.device = _CPU) -> None:
    if needed <= free_memory(device).size:
        return
    # In a notebook, an earlier study's model may still be held by nothing but a cycle of references.
    gc.collect()
    free = free_memory(device)
    if needed > free.size:
        limit = " under this job's or container's limit, which you could raise" if free.is_limited else ""
        raise InputError(
            f"{what} needs about {needed / 2**30:.1f} GiB of memory on {device}, "
            f"and {free.size / 2**30:.1f} is free{limit}. {fix}"
        )


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(text in str(error) for text in _OUT_OF_MEMORY)


@contextmanager
def memory_explained(fix: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(f"The run is out of memory. {fix}") from error
