"""Every draw is seeded by what it is for, so that resuming needs no generator's state."""

import numpy as np
import torch


def derive_seed(seed: int, purpose: str, index: int = 0) -> int:
    return int(np.random.SeedSequence([seed, index, *purpose.encode()]).generate_state(1)[0])


def generator_for(seed: int, purpose: str, index: int = 0, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(derive_seed(seed, purpose, index))
