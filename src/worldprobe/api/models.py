"""The language model of a study: checked and sized first, and loaded only once all else is in order."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from worldprobe.errors import InputError
from worldprobe.language.description import Description, describe, description_of
from worldprobe.language.loading import (
    TOO_LARGE,
    check_device_map,
    choose_dtype,
    load_model,
)
from worldprobe.language.model import LanguageModel
from worldprobe.runs.devices import choose_device, require_memory
from worldprobe.runs.files import folder_name

LESS_MEMORY = (
    "Free some and run the same command again, which keeps finished work; "
    "or use --dtype bfloat16, --no-controls or a smaller model."
)
_WORKING_MEMORY = 2**29


@dataclass(frozen=True)
class ModelChoice:
    name: str
    shape: Description
    device: torch.device
    dtype: torch.dtype
    load: Callable[[], LanguageModel]
    is_loaded: bool
    is_sharded: bool

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def label(self) -> str:
        return folder_name(Path(self.name).resolve().name)

    def memory(self, controls: bool) -> int:
        return self.shape.weights * (1 + controls) * self.dtype.itemsize + _WORKING_MEMORY

    def require_memory(self, controls: bool) -> None:
        fix = " The untrained control is a second copy of the model; --no-controls leaves it out." if controls else ""
        needed = self.memory(controls) - self.is_loaded * self.shape.weights * self.dtype.itemsize
        if not self.is_sharded:
            require_memory(needed, f"The study of {self.name}", TOO_LARGE + fix, self.device)


def choose_model(
    model: str | os.PathLike[str] | LanguageModel,
    device: str | None,
    dtype: str | None,
    revision: str | None,
    trust_remote_code: bool,
    device_map: str | dict[str, Any] | None,
) -> ModelChoice:
    if isinstance(model, LanguageModel):
        if device or dtype or revision or device_map:
            raise InputError("The model is loaded already. Give device, dtype and revision to load_model instead.")
        if model._steering:
            raise InputError("The model is being steered. Run the study outside the `steer` block.")
        shape, sharded = description_of(model.model), bool(getattr(model.model, "hf_device_map", None))
        return ModelChoice(model.name, shape, model.device, model.dtype, lambda: model, True, sharded)
    if not isinstance(model, str | os.PathLike):
        raise InputError("Give a hub id, a folder, or load_model(model, tokenizer=tokenizer).")
    check_device_map(device, device_map)
    name, place, precision = os.fspath(model), choose_device(device), choose_dtype(dtype)
    options: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code, "device_map": device_map}
    load = partial(load_model, name, device=device, dtype=precision, **options)
    return ModelChoice(
        name, describe(name, revision, trust_remote_code), place, precision, load, False, bool(device_map)
    )
