"""The spatial study, in one call."""

import logging
import os
import re
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from worldprobe.api.results import Results, write_report
from worldprobe.errors import InputError
from worldprobe.language.loading import choose_dtype, describe, load_model, require_memory
from worldprobe.language.model import LanguageModel, check_layer
from worldprobe.runs.devices import choose_device, memory_explained
from worldprobe.runs.folder import open_run
from worldprobe.studies.spatial.experiments import choose_experiments
from worldprobe.studies.spatial.presets import PRESETS, default_layers
from worldprobe.studies.spatial.run import Settings, require_room, run_study

log = logging.getLogger("worldprobe")

_WORKING_MEMORY = 2**29
_SEEDS = 2**31
_LESS_MEMORY = (
    "Free some and run the same command again, which keeps finished work; "
    "or use --dtype bfloat16, --no-controls or a smaller model."
)


def spatial(
    model: str | os.PathLike[str] | LanguageModel = "HuggingFaceTB/SmolLM2-360M-Instruct",
    *,
    out: str | os.PathLike[str] | None = None,
    preset: str = "quick",
    layers: Iterable[int] | int | None = None,
    experiments: Iterable[str] | str = "default",
    controls: bool = True,
    seed: int = 0,
    device: str | None = None,
    dtype: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Results:
    """Run the study on `model` (a hub id, a folder, or the result of `load_model`), and write its report to `out`.

    The same call resumes, and a call with further `experiments` adds them to the run.
    """
    chosen = choose_experiments([experiments] if isinstance(experiments, str) else list(experiments))
    if preset not in PRESETS:
        raise InputError(f"There is no preset {preset!r}. Choose from: {', '.join(PRESETS)}.")
    if not hasattr(seed, "__index__") or not 0 <= seed < _SEEDS:
        raise InputError(f"The seed is {seed!r}. Give a whole number from 0 to {_SEEDS - 1}.")

    if isinstance(model, LanguageModel):
        if device or dtype or revision:
            raise InputError("The model is loaded already. Give device, dtype and revision to load_model instead.")
        if model._steering:
            raise InputError("The model is being steered. Run the study outside the `steer` block.")
        name, depth, width, place, precision = model.name, model.depth, model.width, model.device, model.dtype
        weights_to_come = model.model.num_parameters() * controls
    elif isinstance(model, str | os.PathLike):
        name, place, precision = os.fspath(model), choose_device(device), choose_dtype(dtype)
        shape = describe(name, revision, trust_remote_code)
        depth, width, weights_to_come = shape.depth, shape.width, shape.weights * (1 + controls)
    else:
        raise InputError("Give a hub id, a folder, or load_model(model, tokenizer=tokenizer).")

    dtype_name = str(precision).removeprefix("torch.")
    settings = Settings(name, revision, preset, int(seed), _layers(layers, depth), dtype_name, bool(controls))
    fix = " The untrained control is a second copy of the model; --no-controls leaves it out." if controls else ""
    require_memory(weights_to_come * precision.itemsize + _WORKING_MEMORY, place, f"The study of {name}", fix)

    with open_run(_default_folder(settings) if out is None else Path(out)) as folder, memory_explained(_LESS_MEMORY):
        folder.require_study("spatial")
        folder.require_same("settings", asdict(settings))
        require_room(folder, settings, chosen, depth, width)
        log.info("Studying %s at layers %s, into %s", name, ", ".join(map(str, settings.layers)), folder.path)
        if not isinstance(model, LanguageModel):
            model = load_model(
                name, device=place, dtype=precision, revision=revision, trust_remote_code=trust_remote_code
            )
        run_study(model, settings, chosen, folder)
        return write_report(folder.path)


def _layers(layers: Iterable[int] | int | None, depth: int) -> list[int]:
    if layers is None:
        return default_layers(depth)
    chosen = sorted({check_layer(layer, depth) for layer in (layers if isinstance(layers, Iterable) else [layers])})
    if not chosen:
        raise InputError(f"There are no layers to study. Choose from 0 to {depth}.")
    return chosen


def _default_folder(settings: Settings) -> Path:
    model = re.sub(r"[^\w.-]+", "-", Path(settings.model).resolve().name)
    extras = [f"seed{settings.seed}"] * bool(settings.seed) + ["no-controls"] * (not settings.controls)
    return Path("runs", "-".join(["spatial", model, settings.preset, *extras]))
