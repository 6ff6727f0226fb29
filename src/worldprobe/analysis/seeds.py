"""Every draw is seeded by what it is for, so that resuming needs no generator's state."""

import numpy as np
import torch


def derive_seed(seed: int, purpose: str, index: int = 0) -> int:
    """A seed for one `purpose`, so that adding a draw does not move any other.

    Examples:
        >>> analysis.derive_seed(0, "split") == analysis.derive_seed(0, "twin")
        False
    """
    return int(np.random.SeedSequence([seed, index, *purpose.encode()]).generate_state(1)[0])


def generator_for(seed: int, purpose: str, index: int = 0, device: torch.device | str = "cpu") -> torch.Generator:
    """PyTorch's generator, with the seed that `derive_seed` gives.

    Examples:
        >>> order = torch.randperm(10, generator=analysis.generator_for(0, "order"))
    """
    return torch.Generator(device).manual_seed(derive_seed(seed, purpose, index))
