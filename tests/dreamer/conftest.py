from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from worldprobe.dreamer.official import read_official
from worldprobe.dreamer.recording import Recording

REFERENCE = Path(__file__).parent / "reference"


@pytest.fixture(scope="session")
def official_weights(official_run):
    return next(official_run.glob("ckpt/*/agent.pkl"))


@pytest.fixture
def agent(official_weights):
    return read_official(official_weights)[0]


def _arrays(name):
    with np.load(REFERENCE / f"{name}.npz") as file:
        tensors = {key: torch.from_numpy(file[key]) for key in file}
    return {key: tensor.long() if tensor.dtype == torch.int32 else tensor for key, tensor in tensors.items()}


@pytest.fixture(scope="session")
def sequence():
    return _arrays("sequence")


@pytest.fixture(scope="session")
def update():
    return _arrays("update")


@pytest.fixture(scope="session")
def functions():
    return _arrays("functions")


@pytest.fixture(scope="session")
def reference_episodes(sequence):
    """The reference's 24 steps as a recording: two stretches that each begin with a reset of the state."""
    rows = pd.DataFrame({name: sequence[name].numpy() for name in ("action", "is_first")})
    return Recording(sequence["image"], rows)
