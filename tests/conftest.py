from pathlib import Path

import pytest

import worldprobe as wp
from tests.corridor import CORRIDOR
from tests.tables import towns
from tests.tiny import save_tiny

_COSTLY = {"smoke_run", "table_run", "agent_run", "environment_run", "examined_run", "browser", "cluster"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a costly fixture go to one process, which makes it once."""
    for item in items:
        if _COSTLY & set(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group("costly"))


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def smoke_run(tiny_folder, tmp_path_factory):
    """A finished run of every experiment on a tiny random model. Copy it before changing it."""
    return wp.spatial(
        tiny_folder, out=tmp_path_factory.mktemp("runs") / "smoke", preset="smoke", experiments="all"
    ).path


@pytest.fixture(scope="session")
def table_run(tiny_folder, tmp_path_factory):
    """A finished run on a target of each kind. Copy it before changing it."""
    options = {"text": "name", "template": "{kind}: {name} is", "target": ["lat", "lon", "founded", "=zone", "size"]}
    return wp.probe(
        towns(150), model=tiny_folder, layers=[0, 2, 4], out=tmp_path_factory.mktemp("runs") / "table", **options
    ).path


@pytest.fixture(scope="session")
def official_run():
    return Path(__file__).parent / "dreamer" / "reference" / "run"


@pytest.fixture(scope="session")
def crafter_run(tmp_path_factory):
    """A finished smoke run. Copy it before changing it."""
    return wp.train_dreamer(out=tmp_path_factory.mktemp("dreamer") / "run", preset="smoke", device="cpu")


@pytest.fixture(scope="session")
def agent_run(crafter_run, tmp_path_factory):
    """A finished study of two of that run's checkpoints. Copy it before changing it."""
    return wp.probe_dreamer(crafter_run, out=tmp_path_factory.mktemp("runs") / "agent", preset="smoke").path


@pytest.fixture(scope="session")
def corridor_run(tmp_path_factory):
    return wp.train_dreamer(out=tmp_path_factory.mktemp("corridor"), preset="smoke", environment=CORRIDOR, steps=100)


@pytest.fixture(scope="session")
def environment_run(corridor_run, tmp_path_factory):
    """A finished study of that agent, on a target from its environment's info."""
    folder = tmp_path_factory.mktemp("runs") / "environment"
    return wp.probe_dreamer(corridor_run, targets="x", out=folder, preset="smoke", episodes=80).path
