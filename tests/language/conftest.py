import socket

import pytest
import torch

from tests.tiny import tiny_model
from worldprobe.language import capture, generation, stage


@pytest.fixture
def lm():
    return tiny_model()


@pytest.fixture
def small_packs(monkeypatch):
    """A few short texts then fill many packs, batches and shards."""
    for module in (capture, generation, stage):
        monkeypatch.setattr(module, "pack_tokens", lambda _: 8)


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("A test tried to open a connection."))


@pytest.fixture(autouse=True)
def one_thread():
    """Tiny models gain nothing from threads, and lose much to them on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
