"""The spatial study, in one call."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from worldprobe.api import DEFAULT_MODEL
from worldprobe.api.results import Results, write_report
from worldprobe.api.run import subject_label
from worldprobe.core.claims import Contrast
from worldprobe.core.loop import run_study
from worldprobe.errors import checked_seed, require_known
from worldprobe.machine.default_device import cpu_by_default
from worldprobe.papers.spatial.inputs.corpus import Corpus
from worldprobe.papers.spatial.inputs.relation_files import load_world
from worldprobe.papers.spatial.presets import PRESETS, SpatialSettings, default_layers
from worldprobe.papers.spatial.study import choose_experiments, spatial_study
from worldprobe.store.files import folder_name
from worldprobe.subjects.language.model import LanguageModel, checked_layers
from worldprobe.subjects.language.subject import language_subject

log = logging.getLogger("worldprobe")


@cpu_by_default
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
    """Test whether a language model encodes relations such as "above" and "left of" as the axes of a space.

    This runs the experiments of Tehenan et al. (2025), with controls, on sentences that worldprobe generates. The
    results and an HTML report are written to a folder. Repeat a call to resume it.

    Args:
        model: A hub id, a folder, or a model from `load_model`.
        relations: "space", "compass", "time", or a TOML file of your own.
        out: The run's folder. By default it is a new one under `runs/`.
        preset: How much text each experiment gets: "smoke", "quick" or "paper".
        layers: The layers whose geometry is measured, and which are edited. By default they are the paper's three,
            scaled to the model's depth.
        experiments: The names of experiments, or the group "default", "paper" or "all". A later call may add others to
            the run.
        controls: Whether the controls are run. Without them, the claims that need one are not run.
        seed: Fixes the split of the objects, the probes and the controls.
        device: Where a model that is given by name runs: "cpu", "cuda", "cuda:N" or "mps". By default it is the best
            device present.
        device_map: In place of `device`, how transformers spreads the model over several devices, such as "auto".
        dtype: The precision of a model that is given by name, such as "bfloat16". By default it is "float32".
        revision: A branch, tag or commit of a model on the hub.
        trust_remote_code: Whether code that comes with the model may run.

    Returns:
        The `Results`, with a verdict on each claim, every measurement and the path of the report.

    Examples:
        >>> run = wp.spatial(lm, preset="smoke", experiments="inverse", controls=False, out="runs/space")
        >>> cosines = run.measurements.query("experiment == 'inverse' and metric == 'cosine'")
    """
    require_known("preset", preset, PRESETS)
    corpus = Corpus(load_world(relations), PRESETS[preset], checked_seed(seed))
    subject = language_subject(
        model, device=device, device_map=device_map, dtype=dtype, revision=revision, trust_remote_code=trust_remote_code
    )
    depths = default_layers(subject.depth) if layers is None else checked_layers(layers, subject.depth)
    settings = SpatialSettings(
        subject.name, revision, preset, corpus.seed, depths, subject._dtype_name, bool(controls), os.fspath(relations)
    )
    folder = _default_folder(subject_label(subject), settings) if out is None else Path(out)
    study = spatial_study(corpus, settings, subject, folder)
    chosen = choose_experiments(study, experiments)
    log.info("The study's layers are %s", ", ".join(map(str, depths)))
    if preset == "quick" and len(corpus.objects["test"]) < Contrast.fewest_clusters:
        log.warning(
            "With only %d objects, every verdict will be inconclusive. 50 are enough.", len(corpus.world.objects)
        )
    run_study(study, subject, folder, corpus.seed, chosen, "choose a smaller --preset")
    return write_report(folder)


def _default_folder(model: str, settings: SpatialSettings) -> Path:
    parts = ["spatial", model, settings.preset]
    if settings.relations != "space":
        parts.append(folder_name(Path(settings.relations).stem))
    if settings.seed:
        parts.append(f"seed{settings.seed}")
    return Path("runs", "-".join(parts if settings.controls else [*parts, "no-controls"]))
