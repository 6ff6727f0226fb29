import pytest

import worldprobe as wp
from tests.tiny import save_tiny


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def smoke_run(tiny_folder, tmp_path_factory):
    """A finished run of every experiment on a tiny random model. Copy it before changing it."""
    return wp.spatial(
        tiny_folder, out=tmp_path_factory.mktemp("runs") / "smoke", preset="smoke", experiments="all"
    ).path
