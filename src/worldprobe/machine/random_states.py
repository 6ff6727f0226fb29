"""PyTorch's random states, of which the CPU and each GPU has its own."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def own_torch_states(seed: int | None = None) -> Iterator[None]:
    """Restores the random states at the end of a block. A GPU that the process has not started is not started."""
    accelerator = torch.accelerator.current_accelerator(check_available=False)
    module = torch.get_device_module(accelerator or "cpu")
    # Apple's GPU needs no starting.
    is_in_use = accelerator is not None and getattr(module, "is_initialized", module.is_available)()
    devices = range(module.device_count() if is_in_use else 0)
    with torch.random.fork_rng(devices, device_type=accelerator.type if accelerator and is_in_use else "cuda"):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
            if is_in_use:
                (getattr(module, "manual_seed_all", None) or module.manual_seed)(seed)
        yield
