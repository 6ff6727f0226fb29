"""One job of a sweep: running it in this process or in one of its own, and the record that it leaves."""

import json
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from worldprobe.api.agent import probe_dreamer
from worldprobe.api.probe import probe
from worldprobe.api.results import REPORT, Results
from worldprobe.api.spatial import spatial
from worldprobe.errors import InputError
from worldprobe.runs.files import digest
from worldprobe.runs.records import read_versioned, write_json

STUDIES: dict[str, Callable[..., Results]] = {"spatial": spatial, "probe": probe, "dreamer probe": probe_dreamer}
FORMAT = 1

log = logging.getLogger("worldprobe")


@dataclass(frozen=True)
class Job:
    """In a sweep's folder, its run is `NAME/`, and its record and log are `jobs/NAME.json` and `.log`."""

    name: str
    study: str
    arguments: dict[str, Any]
    threads: int | None

    def record(self, sweep: Path) -> Path:
        return sweep / "jobs" / f"{self.name}.json"

    def log(self, sweep: Path) -> Path:
        return sweep / "jobs" / f"{self.name}.log"

    @property
    def key(self) -> str:
        """It changes with any file that the job reads, so that a finished job is never stale."""
        paths = [
            Path(value) for value in self.arguments.values() if isinstance(value, str) and Path(value).is_absolute()
        ]
        files = sorted(file for path in paths for file in [path, *path.rglob("*")] if file.is_file())
        return digest(self.study, self.arguments, [(file, file.stat().st_size, file.stat().st_mtime) for file in files])

    def outcome(self, sweep: Path) -> dict[str, Any]:
        return read_versioned(self.record(sweep), FORMAT) if self.record(sweep).exists() else {}

    def is_finished(self, sweep: Path) -> bool:
        held = self.outcome(sweep)
        return held.get("key") == self.key and not held["cause"] and (sweep / self.name / REPORT).exists()

    def note(self, sweep: Path, cause: str | None, seconds: float | None = None) -> None:
        """With no `cause`, it finished."""
        write_json(self.record(sweep), {"format": FORMAT, "key": self.key, "cause": cause, "seconds": seconds})


def run_job(job: Job, sweep: Path) -> None:
    if not job.log(sweep).parent.is_dir():
        raise InputError(f"This worker cannot see {sweep}. Give an --out on storage that all workers share.")
    start, cause, level, threads = time.monotonic(), None, log.level, torch.get_num_threads()
    handler = logging.FileHandler(job.log(sweep), encoding="utf-8")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    torch.set_num_threads(job.threads or threads)
    try:
        STUDIES[job.study](**job.arguments, out=sweep / job.name)
    except InputError as error:
        cause = str(error)
    except Exception as error:  # Whatever one job does, the others go on.
        log.exception("The job failed.")
        cause = f"{type(error).__name__}: {error}. The traceback is in {job.log(sweep)}."
    finally:
        torch.set_num_threads(threads)
        log.setLevel(level)
        log.removeHandler(handler)
        handler.close()
    job.note(sweep, cause, round(time.monotonic() - start, 1))


def run_apart(job: Job, sweep: Path) -> Exception | None:
    """In a process of its own, which the system may kill for its memory without ending the sweep."""
    order = json.dumps({"job": asdict(job), "sweep": str(sweep)}, default=str)
    status = subprocess.run([sys.executable, "-m", __name__], input=order, text=True).returncode
    if status == -signal.SIGINT:
        raise KeyboardInterrupt
    ending = f"was killed by signal {-status}, perhaps for its memory" if status < 0 else f"exited with status {status}"
    return InputError(f"Its process {ending}.") if status else None


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Files are written whole, so there is nothing to tidy.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    received = json.load(sys.stdin)
    run_job(Job(**received["job"]), Path(received["sweep"]))
