import gc
import logging
import random
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

import worldprobe as wp
from tests.corridor import CORRIDOR
from tests.tables import towns
from tests.tiny import save_tiny
from worldprobe.sweeps import call as sweeping
from worldprobe.sweeps import jobs

_COSTLY = {"smoke_run", "table_run", "crafter_run", "corridor_run", "examined_run", "browser", "cluster"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a costly fixture go to one process, which makes it once."""
    for item in items:
        if _COSTLY & set(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group("costly"))
        # That study takes most of a minute. `make test` has a smaller one, in test_cli.py.
        if "agent_run" in item.fixturenames:
            item.add_marker(pytest.mark.thorough)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Seeds the global generators before a test's fixtures are made."""
    _seed()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    """Seeds them again, so that a test draws the same numbers whether or not it was the first to need a fixture."""
    _seed()


def _seed():
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)


def pytest_collection_finish():
    """The libraries' objects live to the end, and searching them for garbage again and again is slow."""
    gc.freeze()


@pytest.fixture
def jobs_in_this_process(monkeypatch):
    """For tests of a sweep that are not about its processes. Each of those spends seconds on importing PyTorch."""
    logger = logging.getLogger("worldprobe")
    level = logger.level

    def run_here(job, sweep):
        with patch.object(logger, "handlers", []):
            jobs._run_here(job, sweep)
            for handler in logger.handlers:
                handler.close()

    monkeypatch.setattr(sweeping, "run_apart", run_here)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    logger.setLevel(level)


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
    """Tests check verdicts on this agent, so it learns too slowly to leave its seeded weights."""
    folder = tmp_path_factory.mktemp("corridor")
    return wp.train_dreamer(out=folder, preset="smoke", environment=CORRIDOR, steps=100, learning_rate=1e-12)


@pytest.fixture(scope="session")
def environment_run(corridor_run, tmp_path_factory):
    """A finished study of that agent, on a target from its environment's info."""
    folder = tmp_path_factory.mktemp("runs") / "environment"
    return wp.probe_dreamer(corridor_run, targets="x", out=folder, preset="smoke", episodes=80).path
