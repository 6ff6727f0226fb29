"""One job of a sweep: running it in a process of its own, here or on a worker, and the record that it leaves."""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import IO, Any

import torch

from worldprobe.errors import InputError
from worldprobe.keys import digest
from worldprobe.machine.cluster import hand_back, is_still_wanted
from worldprobe.report.links import REPORT
from worldprobe.store.folder import is_whole
from worldprobe.store.records import AnotherRun, read_versioned, write_json
from worldprobe.sweeps.study_files import study_call

FORMAT = 1
_POLL_SECONDS = 0.2

log = logging.getLogger("worldprobe")


@dataclass(frozen=True)
class Job:
    """One run of a sweep. In the sweep's folder it has `NAME/`, a record `jobs/NAME.json` and a log `jobs/NAME.log`."""

    name: str
    study: str
    arguments: dict[str, Any]
    threads: int | None
    code: str = ""  # A key of the code that measures, and of the commit that a model on the hub is at.

    def record(self, sweep: Path) -> Path:
        return sweep / "jobs" / f"{self.name}.json"

    def log(self, sweep: Path) -> Path:
        return sweep / "jobs" / f"{self.name}.log"

    @property
    def key(self) -> str:
        """A hash that changes with any file that the job reads, so that a finished job is never stale."""
        named = (self.study, *self.arguments.values())
        paths = [Path(value) for value in named if isinstance(value, str) and Path(value).is_absolute()]
        files = sorted(file for path in paths for file in [path, *path.rglob("*")] if file.is_file())
        states = [(file, file.stat().st_size, file.stat().st_mtime) for file in files]
        return digest(self.study, self.arguments, states, self.code)

    def outcome(self, sweep: Path) -> dict[str, Any]:
        with suppress(AnotherRun):  # A damaged record only means that the job runs again.
            return read_versioned(self.record(sweep), FORMAT) if self.record(sweep).exists() else {}
        return {}

    def is_finished(self, sweep: Path) -> bool:
        """A user's file may import or read anything, so its job always runs. Its folder keeps what still holds."""
        if self.study.endswith(".py"):
            return False
        held = self.outcome(sweep)
        is_current = held.get("key") == self.key and not held["cause"]
        return is_current and is_whole(sweep / self.name) and (sweep / self.name / REPORT).exists()

    def note(self, sweep: Path, cause: str | None, seconds: float | None = None) -> None:
        """Records how the job ended: with the `cause` of its failure, or with None if it finished."""
        write_json(self.record(sweep), {"format": FORMAT, "key": self.key, "cause": cause, "seconds": seconds})


def _run_or_replace(job: Job, sweep: Path) -> None:
    """A run from before its table or model changed is moved aside, and not lost."""
    call = study_call(job.study)
    out = sweep / job.name
    try:
        call(**job.arguments, out=out)
    except AnotherRun:
        places = (sweep / "replaced" / f"{job.name}-{number}" for number in count(1))
        aside = next(place for place in places if not place.exists())
        log.info("The job's inputs have changed, or its record is damaged. Its earlier run is now in %s.", aside)
        aside.parent.mkdir(exist_ok=True)
        out.rename(aside)
        call(**job.arguments, out=out)


def _run_here(job: Job, sweep: Path) -> None:
    start = time.monotonic()
    cause = None
    handler = logging.FileHandler(job.log(sweep), encoding="utf-8")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    torch.set_num_threads(job.threads or torch.get_num_threads())
    try:
        _run_or_replace(job, sweep)
    except InputError as error:
        cause = str(error)
    except Exception as error:  # Whatever one job does, the others go on.
        log.exception("The job failed.")
        cause = f"{type(error).__name__}: {error}. The traceback is in {job.log(sweep)}."
    job.note(sweep, cause, round(time.monotonic() - start, 1))


def run_apart(job: Job, sweep: Path) -> Exception | None:
    """Runs the job in a process of its own, which the system may kill for its memory without ending the sweep."""
    status = _run_in_process(job, sweep, is_wanted=lambda: True)
    if status == -signal.SIGINT:
        raise KeyboardInterrupt
    return _failure(status)


def run_on_worker(job: Job, sweep: Path) -> Exception | None:
    """Runs the job in a process of its own, since a worker cannot stop a thread when the sweep has gone."""
    if not job.log(sweep).parent.is_dir():
        raise InputError(f"This worker cannot see {sweep}. Give an --out on storage that all workers share.")
    with job.log(sweep).open("ab") as errors:
        status = _run_in_process(job, sweep, is_still_wanted, errors)
    if status in (-signal.SIGINT, -signal.SIGTERM):
        hand_back()  # The worker is being stopped, as at the end of its time under Slurm, and the job is not at fault.
    return _failure(status)


def _run_in_process(job: Job, sweep: Path, is_wanted: Callable[[], bool], errors: IO[bytes] | None = None) -> int:
    """Returns the process's exit status. The process ends when its standard input closes, as it does on return."""
    order = json.dumps({"job": asdict(job), "sweep": str(sweep)}, default=str)
    command = [sys.executable, "-m", __name__]
    environment = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", **os.environ}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=errors, env=environment, text=True) as process:
        print(order, file=process.stdin, flush=True)
        while process.poll() is None and is_wanted():
            with suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_SECONDS)
    return process.returncode


def _failure(status: int) -> Exception | None:
    ending = f"was killed by signal {-status}, perhaps for its memory" if status < 0 else f"exited with status {status}"
    return InputError(f"Its process {ending}.") if status else None


def _exit_when_input_closes() -> None:
    """Every system closes a process's pipes however it dies, so this also follows a sweep that got kill -9."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Files are written whole, so there is nothing to tidy.
    received = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_when_input_closes, daemon=True).start()
    _run_here(Job(**received["job"]), Path(received["sweep"]))
