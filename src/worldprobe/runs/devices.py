"""The device that a run computes on."""

import torch

from worldprobe.errors import InputError


def choose_device(device: str | torch.device | None) -> torch.device:
    if device is None or device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    present = ["cpu"] + ["cuda"] * torch.cuda.is_available() + [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    if str(device) not in present:
        raise InputError(f"There is no device {str(device)!r} here. Choose from: {', '.join(present)}.")
    return torch.device(device)
