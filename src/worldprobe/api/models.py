"""The language model of a study: checked and sized first, and loaded only once all else is in order."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from worldprobe.errors import InputError
from worldprobe.language.description import Description, describe, description_of
from worldprobe.language.loading import TOO_LARGE, check_device_map, load_source
from worldprobe.language.model import LanguageModel
from worldprobe.language.precision import choose_dtype
from worldprobe.language.sources import find_source
from worldprobe.runs.devices import choose_device, require_memory
from worldprobe.runs.files import folder_name

LESS_MEMORY = (
    "Free some and run the same command again, which keeps finished work; "
    "or use --dtype=bfloat16, --no-controls or a smaller model."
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

    @property
    def memory(self) -> int:
        """The untrained twin needs none: where it does not fit beside the model, it runs from the disk."""
        return self.shape.size(self.dtype) + _WORKING_MEMORY

    def require_memory(self) -> None:
        if not self.is_sharded:
            needed = _WORKING_MEMORY if self.is_loaded else self.memory
            require_memory(needed, f"The study of {self.name}", TOO_LARGE, self.device)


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
        shape, sharded = description_of(model), bool(getattr(model._blocks.base, "hf_device_map", None))
        return ModelChoice(model.name, shape, model.device, model.dtype, lambda: model, True, sharded)
    if not isinstance(model, str | os.PathLike):
        raise InputError("Give a hub id, a folder, or load_model(model, tokenizer=tokenizer).")
    check_device_map(device, device_map)
    place, precision = choose_device(device), choose_dtype(dtype)
    source = find_source(os.fspath(model), revision, trust_remote_code)
    shape = describe(source)

    def load() -> LanguageModel:
        lm = load_source(source, None, device, device_map, precision)
        if lm.depth != shape.depth:
            raise InputError(
                f"The config of {lm.name} gives {shape.depth} blocks, and {lm.depth} run. "
                "In Python, open it with load_model, and study what that returns."
            )
        return lm

    return ModelChoice(source.name, shape, place, precision, load, False, bool(device_map))
