"""The spatial study, in one call."""

import logging
import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from worldprobe.api import DEFAULT_MODEL
from worldprobe.api.models import LESS_MEMORY, choose_model
from worldprobe.api.results import Results, write_report
from worldprobe.errors import as_list, checked_seed, require_known
from worldprobe.language.model import LanguageModel, checked_layers
from worldprobe.runs.devices import memory_explained
from worldprobe.runs.files import folder_name
from worldprobe.runs.folder import open_run
from worldprobe.studies.spatial.corpus import Corpus
from worldprobe.studies.spatial.costs import spatial_costs
from worldprobe.studies.spatial.experiments import choose_experiments
from worldprobe.studies.spatial.presets import PRESETS, Settings, default_layers
from worldprobe.studies.spatial.record import relations_key
from worldprobe.studies.spatial.run import run_study
from worldprobe.studies.spatial.subjects import LanguageSubject
from worldprobe.studies.verdicts import FEWEST_OBJECTS
from worldprobe.worlds.relation_files import load_world

log = logging.getLogger("worldprobe")


def spatial(
    model: str | os.PathLike[str] | LanguageModel = DEFAULT_MODEL,
    *,
    relations: str | os.PathLike[str] = "space",
    out: str | os.PathLike[str] | None = None,
    preset: str = "quick",
    layers: Iterable[int] | int | None = None,
    experiments: Iterable[str] | str = "default",
    controls: bool = True,
    seed: int = 0,
    device: str | None = None,
    device_map: str | dict[str, Any] | None = None,
    dtype: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Results:
    """Run the study on `model` (a hub id, a folder, or the result of `load_model`), and write its report to `out`.

    `relations` is "space", "compass", "time" or a TOML file. The same call resumes, and a call with further
    `experiments` adds them to the run.
    """
    world = load_world(relations)
    chosen = choose_experiments(as_list(experiments), world)
    require_known("preset", preset, PRESETS)
    corpus = Corpus(world, PRESETS[preset], checked_seed(seed))
    choice = choose_model(model, device, dtype, revision, trust_remote_code, device_map)
    depths = default_layers(choice.shape.depth) if layers is None else checked_layers(layers, choice.shape.depth)
    settings = Settings(
        choice.name, revision, preset, corpus.seed, depths, choice.dtype_name, bool(controls), os.fspath(relations)
    )
    choice.require_memory()

    path = _default_folder(choice.label, settings) if out is None else Path(out)
    with open_run(path) as folder, memory_explained(LESS_MEMORY):
        folder.require_study("spatial")
        folder.require_same("settings", asdict(settings))
        folder.require_same("world", {"relations_key": relations_key(world)})
        costs = spatial_costs(corpus, settings, chosen, choice.shape, choice.memory)
        costs.require_disk(folder.path, " or a smaller --preset")
        log.info("Studying %s at layers %s, into %s", choice.name, ", ".join(map(str, depths)), folder.path)
        if preset == "quick" and len(corpus.objects["test"]) < FEWEST_OBJECTS:
            log.warning("With only %d objects, every verdict will be inconclusive. 50 are enough.", len(world.objects))
        costs.tell(choice.device, choice.dtype)
        run_study(
            LanguageSubject(choice.load, choice.shape.depth, folder.activations), corpus, settings, chosen, folder
        )
        return write_report(folder.path)


def _default_folder(model: str, settings: Settings) -> Path:
    extras = [folder_name(Path(settings.relations).stem)] * (settings.relations != "space")
    extras += [f"seed{settings.seed}"] * bool(settings.seed) + ["no-controls"] * (not settings.controls)
    return Path("runs", "-".join(["spatial", model, settings.preset, *extras]))
