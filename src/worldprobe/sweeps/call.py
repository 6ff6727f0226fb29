"""A study on many subjects, here or on a cluster."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from worldprobe.api.compare import Comparison, compare
from worldprobe.errors import with_options
from worldprobe.machine.cluster import on_workers
from worldprobe.store.files import claim, folder_name
from worldprobe.store.folder import SWEEP
from worldprobe.store.records import read_versioned, write_json
from worldprobe.sweeps.commits import with_hub_commits
from worldprobe.sweeps.files import read_jobs
from worldprobe.sweeps.jobs import FORMAT, run_apart, run_on_worker

log = logging.getLogger("worldprobe")


@dataclass(frozen=True, repr=False)
class Sweep:
    """What `sweep` returns. Each job of a sweep is one run of the study, on one model with one seed.

    Attributes:
        path: The sweep's folder.
        runs: The folder of each finished job, by the job's name.
        failures: The cause of each failed job, by the job's name.
        comparison: The `Comparison` of the finished runs, or None if no job has finished.

    Examples:
        >>> done = wp.sweep("sweeps/small.toml")  # doctest: +SKIP
        >>> done.failures, done.comparison.table  # doctest: +SKIP
    """

    path: Path
    runs: dict[str, Path]
    failures: dict[str, str]
    comparison: Comparison | None

    def __repr__(self) -> str:
        lines = [f"{len(self.runs)} of {len(self.runs) + len(self.failures)} jobs are finished, in {self.path}."]
        lines += [f"Failed: {name}. {cause}" for name, cause in self.failures.items()]
        return "\n".join(lines) + (f"\n\n{self.comparison}" if self.comparison else "")

    def _repr_html_(self) -> str | None:
        return self.comparison._repr_html_() if self.comparison and not self.failures else None


def sweep(
    file: str | os.PathLike[str], *, scheduler: str | None = None, out: str | os.PathLike[str] | None = None
) -> Sweep:
    """Run one study on several models, checkpoints or seeds, and compare the runs.

    Each combination is a job with a folder of its own. A job that fails does not stop the others. Repeat a call to run
    the jobs that are not yet finished.

    Args:
        file: A TOML file that names the study, and the models, revisions or checkpoints and the seeds to run it on.
        scheduler: The address of a Dask scheduler, whose workers then run the jobs. Without it they run one after
            another.
        out: The folder for all the runs and their comparison.

    Returns:
        A `Sweep`, with its runs, its failures and the comparison.

    Examples:
        >>> wp.sweep("sweeps/small.toml", out="runs/sizes").comparison.report  # doctest: +SKIP
    """
    jobs = with_hub_commits(read_jobs(Path(file)))
    folder = Path("runs", f"sweep-{folder_name(Path(file).stem)}") if out is None else Path(out)
    with claim(folder, SWEEP):
        if (folder / SWEEP).exists():
            read_versioned(folder / SWEEP, FORMAT)
        write_json(folder / SWEEP, {"format": FORMAT, "jobs": [job.name for job in jobs]})
        (folder / "jobs").mkdir(exist_ok=True)
        missing = {job.name: job for job in jobs if not job.is_finished(folder)}
        shared = folder.resolve()
        log.info("%d of %d jobs to run, into %s. Their logs are in jobs/ there.", len(missing), len(jobs), folder)
        endings = (
            on_workers(scheduler, run_on_worker, {name: (job, shared) for name, job in missing.items()})
            if scheduler
            else ((name, run_apart(job, shared)) for name, job in missing.items())
        )
        failures = {}
        for number, (name, error) in enumerate(endings, start=1):
            if error is not None:
                missing[name].note(folder, str(error))
            outcome = missing[name].outcome(folder)
            unseen = with_options("Its worker wrote elsewhere. Give an --out on storage that all share.")
            if cause := outcome.get("cause", unseen):
                failures[name] = cause
            log.info("[%d/%d] %s: %s", number, len(missing), name, "failed" if cause else f"{outcome['seconds']:.0f} s")
        runs = {job.name: folder / job.name for job in jobs if job.name not in failures}
        return Sweep(folder, runs, failures, compare(runs.values(), out=folder / "comparison") if runs else None)
