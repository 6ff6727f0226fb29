"""The processor time of whole studies against commit 75662c7, and against the estimate that each prints.

    python -m benchmarks.studies                   runs every job
    python -m benchmarks.studies walker language   runs those jobs
    python -m benchmarks.studies --alone table     leaves out the other commit

Each run has a process of its own with one thread. The two commits run at once, so that they meet the same machine.
It needs the repository's history.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.studies_peer import JOBS

ROOT, RELEASE = Path(__file__).parents[1], "75662c7"
# Each job's counterpart in that commit, and the share of its time that may be taken. Four experiments were all it had.
TARGETS = {"walker": ("walker", 0.5), "whole_walker": ("walker", 1.0), "language": ("language", 0.5)}
SECONDS = {"s": 1, "min": 60, "h": 3_600}


def measured(source: Path, jobs: Iterable[str]) -> dict[str, dict[str, Any]]:
    """What `studies_peer.py` prints for each job."""
    command = [sys.executable, str(Path(__file__).with_name("studies_peer.py")), str(source)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return {job: json.loads(subprocess.check_output([*command, job], env=environment)) for job in jobs}


def estimated_seconds(words: str) -> float:
    number, unit = words.split()
    return float(number) * SECONDS[unit]


def told(title: str, run: dict[str, Any]) -> float:
    total = sum(run["parts"].values())
    parts = ", ".join(f"{name} {taken:.1f}" for name, taken in run["parts"].items())
    print(f"    {title:8}{total:7.1f} s: {parts}")
    return total


def meets_its_targets(job: str, now: dict[str, Any], released: dict[str, Any] | None) -> bool:
    print(job)
    taken = told("now", now)
    factor = estimated_seconds(now["estimate"]) / taken
    print(f"    It printed an estimate of {now['estimate']}, which is {factor:.2f} times that.")
    if released is None:
        return 0.5 <= factor <= 2
    share, allowed = taken / told(RELEASE, released), TARGETS[job][1]
    # Later rules settle some claims that were inconclusive there.
    settled = {name: verdict for name, verdict in released["verdicts"].items() if verdict != "inconclusive"}
    changed = [name for name, verdict in settled.items() if now["verdicts"][name] != verdict]
    print(f"    It takes {share:.0%} of the time, and may take {allowed:.0%}. Changed verdicts: {changed or 'none'}.")
    return 0.5 <= factor <= 2 and share <= allowed and not changed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(JOBS)}")
    parser.add_argument("--alone", action="store_true", help=f"Leave out {RELEASE}.")
    options = parser.parse_args()
    jobs = options.jobs or list(JOBS)
    if unknown := set(jobs) - set(JOBS):
        parser.error(f"There is no job {min(unknown)}. Choose among {', '.join(JOBS)}.")
    counterparts = {} if options.alone else {job: TARGETS[job][0] for job in jobs if job in TARGETS}
    with TemporaryDirectory() as scratch, ThreadPoolExecutor(1) as beside:
        if counterparts:
            archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=ROOT)
            subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
        waiting = beside.submit(measured, Path(scratch, "src"), dict.fromkeys(counterparts.values()))
        now, released = measured(ROOT / "src", jobs), waiting.result()
    met = [meets_its_targets(job, now[job], released.get(counterparts.get(job, ""))) for job in jobs]
    sys.exit(int(not all(met)))


if __name__ == "__main__":
    main()
