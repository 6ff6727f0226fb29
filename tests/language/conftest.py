import socket

import huggingface_hub
import pytest
import torch
from huggingface_hub.utils import _http

from tests.language.hub import httpx
from tests.tiny import tiny_model
from worldprobe.subjects.language import capture, grouping, stage


@pytest.fixture
def lm():
    return tiny_model()


@pytest.fixture
def small_packs(monkeypatch):
    """A few short texts then fill many packs, batches and shards."""
    for module in (capture, grouping, stage):
        monkeypatch.setattr(module, "pack_tokens", lambda _: 8)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Sets the function that answers the hub's requests, inside this process."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(_http.time, "sleep", lambda _: None)
    yield lambda answer: _http.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(answer)))
    _http.set_client_factory(_http.default_client_factory)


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
