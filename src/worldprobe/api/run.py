"""Any study on any subject, in one call."""

import copy
import os
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from worldprobe.api.dry_run import DryRun, planned
from worldprobe.api.networks import is_loaded_model, module_in_study, with_span_controls
from worldprobe.api.results import Results, write_report
from worldprobe.core.loop import run_study
from worldprobe.core.splits import warn_of_leaks
from worldprobe.core.study import Study
from worldprobe.core.subject import Subject, as_subject
from worldprobe.errors import InputError, checked_seed
from worldprobe.keys import digest
from worldprobe.machine.default_device import cpu_by_default
from worldprobe.report.figures import FIGURES
from worldprobe.store.activations import MANIFEST
from worldprobe.store.files import folder_name
from worldprobe.subjects.given import GivenActivations


@cpu_by_default
def run(
    study: Study,
    subject: Any,
    *,
    out: str | os.PathLike[str] | None = None,
    experiments: Iterable[str] | str = "all",
    controls: bool = True,
    seed: int = 0,
    device: str | None = None,
    device_map: str | dict[str, Any] | None = None,
    dtype: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    scheduler: str | None = None,
    dry_run: bool = False,
) -> Results | DryRun:
    """Run a study of your own on a network, and write its results and its report to a folder.

    Repeat a call to resume it. To ask the standard questions of a network, `examine` is simpler.

    Args:
        study: A `Study`, which holds the data, the experiments and the claims.
        subject: What is studied: a `torch.nn.Module`, a language model (a hub id, a folder, or the result of
            `load_model`), or a `Subject` of your own. It may also be activations that you have recorded, in any form
            that `probe` takes, with a row for each row of the study's one dataset.
        out: The run's folder. By default it is a new one under `runs/`.
        experiments: The names of the study's experiments to run. A later call may add others to the run.
        controls: Whether the controls are run. Without them, the claims that need one are not run.
        seed: The seed of the split, the probes and the controls.
        device: Where a model that is given by name runs: "cpu", "cuda", "cuda:N" or "mps". By default it is the best
            device present.
        device_map: In place of `device`, how transformers spreads the model over several devices, such as "auto".
        dtype: The precision of a model that is given by name, such as "bfloat16". By default it is "float32".
        revision: A branch, tag or commit of a model on the hub.
        trust_remote_code: Whether code that comes with the model may run.
        scheduler: The address of a Dask scheduler. Its workers then share the forward passes of a language model.
        dry_run: If True, only print and return the sites that would be probed, and what the run would cost.

    Returns:
        The `Results`, with a verdict on each claim, every measurement and the path of the report. With `dry_run`, a
        `DryRun`.

    Examples:
        >>> wp.run(wp.Study("room", data), {"hidden": X}, out="runs/room").verdicts["position_decodable"]["verdict"]
        'supported'
    """
    if not isinstance(study, Study):
        raise InputError(f"The study is a {type(study).__name__}. Give a Study first, and then the subject.")
    if study.name in FIGURES:
        raise InputError(f"{study.name} is the name of one of worldprobe's own studies. Give yours another.")
    chosen = study.choose(experiments)
    seed = checked_seed(seed)
    loading: dict[str, Any] = {
        "device": device,
        "device_map": device_map,
        "dtype": dtype,
        "revision": revision,
        "scheduler": scheduler,
    }
    if _is_language_model(subject):
        # Only a language model needs transformers, which takes seconds to import.
        from worldprobe.api.models import with_prompts
        from worldprobe.api.prompts import with_matching_sites
        from worldprobe.subjects.models import model_subject

        subject = model_subject(subject, inputs=study.dataset().inputs, trust_remote_code=trust_remote_code, **loading)
        study = study._with_datasets(partial(with_prompts, subject))
        study = study._with_datasets(partial(with_matching_sites, subject))
    elif given := [name for name, value in loading.items() if value is not None]:
        raise InputError(f"{given[0]} is for loading a language model, and the subject is not one. Leave it out.")
    elif not isinstance(subject, nn.Module) or all(hasattr(subject, name) for name in ("read", "sites")):
        subject = _other_subject(subject, study)

    is_module = isinstance(subject, nn.Module) and not isinstance(subject, Subject)
    with module_in_study(subject, study) if is_module else nullcontext((subject, study)) as (subject, study):
        for dataset in map(study.dataset, study.datasets):
            warn_of_leaks(dataset._split, dataset.clusters)
        study = copy.copy(with_span_controls(study, subject) if controls else study)
        study.controls = study.controls if controls else {}
        study.settings = study.settings | {"seed": seed, "controls": bool(controls), "revision": revision}
        study.settings["dtype"] = subject._dtype_name
        if dry_run:
            return planned(study, subject, seed, chosen)
        if out is None:
            out = default_folder(study, subject, [study.dataset(name).key for name in study.datasets])
        run_study(study, subject, Path(out), seed, chosen, "read fewer rows or sites")
    return write_report(out)


def default_folder(study: Study, subject: Subject, data_key: object) -> Path:
    """Its name ends in a hash of the settings, the subject and the data, so that two runs never share it."""
    key = digest(study.settings, subject.identity, data_key)
    return Path("runs", f"{folder_name(study.name)}-{subject_label(subject)}-{key[:6]}")


def subject_label(subject: Subject) -> str:
    """Returns the subject's name in a form that can be part of a folder's name."""
    return folder_name(Path(subject.name).resolve().name)


def _is_language_model(subject: Any) -> bool:
    if not isinstance(subject, str | os.PathLike):
        return is_loaded_model(subject)
    is_array_file = Path(subject).suffix.lower() in (".npy", ".npz", ".safetensors")
    return not is_array_file and not Path(subject, MANIFEST).exists()


def _other_subject(given: Any, study: Study) -> Subject:
    """Returns the subject for a user's own class, or for activations that were recorded already."""
    if isinstance(given, Subject) or hasattr(given, "read"):
        # A key is not computed here, since that may load a model.
        if lacking := [name for name in ("key", "sites") if name not in dir(given)]:
            raise InputError(f"{type(given).__name__} has no `{lacking[0]}`. Give it `key`, `sites` and `read`.")
        return as_subject(given)
    if len(study.datasets) > 1:
        raise InputError(f"Given activations serve one dataset, and {study.name} has several. Give a Subject.")
    return GivenActivations(given, np.ones(len(study.dataset()), dtype=bool), dataset=study.dataset())
