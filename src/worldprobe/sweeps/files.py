"""From a sweep's TOML file to its jobs."""

import inspect
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any

from worldprobe.core.fingerprints import package_key
from worldprobe.errors import checked_seed
from worldprobe.keys import digest
from worldprobe.store.files import folder_name
from worldprobe.sweeps.jobs import Job
from worldprobe.sweeps.study_files import study_call
from worldprobe.tomlfiles import Entry, read_toml

MOST_JOBS = 10_000
_MOST_THREADS = 1_024
_CROSSED = ("model", "revision", "checkpoint", "seed", "out", "scheduler")
_PATHS = ("study", "model", "checkpoint", "table", "relations", "activations", "untrained")


def read_jobs(path: Path) -> list[Job]:
    known = ("study", "models", "revisions", "checkpoints", "seeds", "threads", "options")
    top = read_toml(path).table(known, required=["study"])
    study = top["study"].text()
    found = _located("study", study, path) if study.endswith(".py") else study
    takes = inspect.signature(study_call(found)).parameters
    for key in ("models", "revisions", "checkpoints"):
        if key in top and key.removesuffix("s") not in takes:
            raise top[key].fault(f"does not apply to the study {study}. Remove it.")
    if "model" in takes and takes["model"].default is takes["model"].empty and "models" not in top:
        raise Entry(None, path.name).fault(f"has no models. List those that {study} is to study.")
    if "checkpoint" in takes and takes["checkpoint"].default is takes["checkpoint"].empty and "checkpoints" not in top:
        raise Entry(None, path.name).fault(f"has no checkpoints. List those that {study} is to study.")
    given = top.get("options", Entry({}, path.name, "options"))
    required = [name for name, one in takes.items() if one.default is one.empty and name not in _CROSSED]
    options = {key: entry.value for key, entry in given.table(set(takes) - set(_CROSSED), required).items()}
    threads = top["threads"].of_type(int) if "threads" in top else None
    if threads is not None and not 1 <= threads <= _MOST_THREADS:
        raise top["threads"].fault(f"is {threads}. Give 1 or more, and at most {_MOST_THREADS:,}.")
    seeds = [checked_seed(seed.of_type(int)) for seed in _listed(top["seeds"])] if "seeds" in top else [0]

    subjects = list(_subjects(top))
    jobs = dict[str, Job]()
    if len(subjects) * len(seeds) > MOST_JOBS:
        raise Entry(None, path.name).fault(f"makes over {MOST_JOBS:,} jobs. Split it into several sweeps.")
    for subject, seed in product(subjects, seeds):
        arguments = {key: _located(key, value, path) for key, value in (options | subject).items()} | {"seed": seed}
        # The last part tells apart two subjects with one name, and gives changed options a folder of their own.
        label = "-".join(folder_name(Path(part).name) for part in subject.values()) or folder_name(study)
        name = f"{label}-seed{seed}-{digest(study, options, subject)[:6]}"
        jobs[name] = Job(name, found, arguments, threads, package_key("papers", "tables"))
    return list(jobs.values())


def _listed(entry: Entry) -> list[Entry]:
    if not entry.items():
        raise entry.fault("is empty. Give at least one, or remove it.")
    return entry.items()


def _subjects(top: Mapping[str, Entry]) -> Iterator[dict[str, str]]:
    if "checkpoints" in top:
        yield from ({"checkpoint": entry.text()} for entry in _listed(top["checkpoints"]))
        return
    for entry in _listed(top["models"]) if "models" in top else [None]:
        own = {"name": entry} if entry else {}
        if entry and isinstance(entry.value, dict):
            own = entry.table(("name", "revisions"), ["name"])
        model = {"model": own["name"].text()} if own else {}
        revisions = own.get("revisions") or top.get("revisions")
        yield from [model | {"revision": one.text()} for one in _listed(revisions)] if revisions else [model]


def _located(key: str, value: Any, file: Path) -> Any:
    """A path counts from the sweep's file, and is made absolute, since a worker starts in another folder."""
    if key in _PATHS and isinstance(value, str) and (path := file.parent / Path(value).expanduser()).exists():
        return str(path.resolve())
    return value
