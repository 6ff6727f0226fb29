"""Choosing a device, with PyTorch made to report hardware that the machine need not have."""

import pytest
import torch

from worldprobe import InputError
from worldprobe.machine.devices import choose_device, memory_explained


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)


def test_mps_is_taken_only_when_asked_for(monkeypatch):
    with pytest.raises(InputError, match=r"no device 'mps' that PyTorch can use.*Mac"):
        choose_device("mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert choose_device("mps") == torch.device("mps")
    assert choose_device(None) == torch.device("cpu")


def test_a_build_without_cuda_is_named(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    with pytest.raises(InputError, match=r"built without CUDA.*pytorch\.org.*device='cpu'"):
        choose_device("cuda:0")


def test_an_old_driver_is_named_and_its_gpu_is_not_offered(monkeypatch, caplog):
    def start():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040). Please update it.")

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", start)
    for name in ("cuda", "cuda:0"):
        with pytest.raises(InputError, match=r"too old \(found version 11040\).*update the driver"):
            choose_device(name)
    with pytest.raises(InputError, match=r"Choose from: cpu\.$"):
        choose_device("gpu")
    assert choose_device(None) == torch.device("cpu")
    assert "There is a GPU, but the CPU is used" in caplog.text


def test_running_out_of_memory_on_mps_is_explained():
    with pytest.raises(InputError, match=r"out of memory\. Free some"), memory_explained("Free some."):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 17.00 GiB)")
