"""The commits that a sweep's models are at. A branch on the hub can move, and a finished job is then out of date."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from worldprobe.errors import InputError
from worldprobe.keys import digest
from worldprobe.sweeps.jobs import Job
from worldprobe.sweeps.study_files import study_call


def with_hub_commits(jobs: Sequence[Job]) -> list[Job]:
    """The `jobs` of one study, each keyed also by its model's commit."""
    takes = inspect.signature(study_call(jobs[0].study)).parameters
    usual_model = takes["model"].default if "model" in takes else None
    commit_of = cache(_hub_commit)
    commits = [commit_of(job.arguments.get("model", usual_model), job.arguments.get("revision")) for job in jobs]
    return [replace(job, code=digest(job.code, commit)) for job, commit in zip(jobs, commits, strict=True)]


def _hub_commit(model: Any, revision: str | None) -> str | None:
    """Returns the commit that a hub model is at. It is None for a folder, and for a model that does not open.

    The job itself then reports why the model does not open.
    """
    if not isinstance(model, str) or Path(model).is_absolute():
        return None
    # Only a model from the hub needs transformers, which takes seconds to import.
    from worldprobe.subjects.language.sources import find_source

    try:
        return find_source(model, revision, trust_remote_code=False).commit
    except InputError:
        return None
