"""Choosing a study's experiments, and running those that a folder does not yet hold."""

import hashlib
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from worldprobe.errors import require_known
from worldprobe.runs.allocator import reusing_memory
from worldprobe.runs.findings import Findings
from worldprobe.runs.folder import RunFolder

log = logging.getLogger("worldprobe")


def choose(names: Sequence[str], experiments: Sequence[str], groups: Mapping[str, Sequence[str]]) -> list[str]:
    """Experiments and groups of them, to experiments in the order that they run."""
    for name in names or [""]:
        require_known("experiment", name, [*experiments, *groups])
    wanted = {member for name in names for member in groups.get(name, [name])}
    return [name for name in experiments if name in wanted]


def code_key(*packages: str) -> str:
    """Changes with any code that a measurement depends on, so that a finished experiment is never stale."""
    files = [path for package in packages for path in (Path(__file__).parents[1] / package).rglob("*.py")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files))).hexdigest()


def run_unfinished(folder: RunFolder, experiments: Sequence[str], key: str, run: Callable[[str], Findings]) -> None:
    for number, name in enumerate(experiments, start=1):
        start, finished = time.monotonic(), Findings.key_of(folder.part(name)) == key
        if not finished:
            with reusing_memory():
                run(name).save(folder.part(name), key)
        outcome = "kept from before" if finished else f"{time.monotonic() - start:.0f} s"
        log.info("[%d/%d] %s: %s", number, len(experiments), name, outcome)
