"""How many tokens go through a model at once. It suits the device, and halves when memory runs out."""

import logging

import torch

from worldprobe.machine.devices import is_out_of_memory
from worldprobe.subjects.language.model import LanguageModel

log = logging.getLogger("worldprobe")

_MOST_HALVINGS = 7
_LARGE_GPU = 32 * 2**30


def _is_large_gpu(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_properties(device).total_memory >= _LARGE_GPU


def pack_tokens(lm: LanguageModel) -> int:
    """A pack is large enough for matmuls at full rate, and on a CPU small enough for a block to work in cache."""
    return 768 if lm.device.type == "cpu" else 2048 if _is_large_gpu(lm.device) else 1024


def batch_tokens(lm: LanguageModel) -> int:
    return 1024 if lm.device.type == "cpu" else 8192 if _is_large_gpu(lm.device) else 4096


def shrunk(lm: LanguageModel, tokens: int) -> int:
    return max(1, tokens >> lm._halvings)


def shrink_after(lm: LanguageModel, error: Exception) -> None:
    """Raises the error again, unless less at a time may help."""
    if not is_out_of_memory(error) or lm._halvings == _MOST_HALVINGS:
        raise error
    lm._halvings += 1
    log.warning("%s ran out of memory, and goes on with half as many tokens at a time.", lm.name)
