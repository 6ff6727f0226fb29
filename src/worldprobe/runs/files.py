"""Writing files so that they appear whole or not at all, and claiming folders."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from worldprobe.errors import InputError

_LOCK = ".worldprobe.lock"
_PARTIAL = ".partial"


def write_whole(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}{_PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if partial.exists():
            partial.unlink()
        raise InputError(
            f"Could not write {path}: {error.strerror}. Make room there, then run the same command again; "
            "finished work is kept."
        ) from error


def digest(*parts: object) -> str:
    """A short key for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def folder_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", name)


def require_disk(folder: Path, needed: int, fix: str) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(f"{folder} needs about {needed / 2**30:.2f} GiB more, and {free / 2**30:.2f} is free. {fix}")


@contextmanager
def claim(folder: Path, marker: str) -> Iterator[None]:
    """Hold `folder` against other processes. It must be new, empty, or ours, which the file `marker` shows."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        leftovers = {_LOCK, f".{marker}{_PARTIAL}"}
        others = sorted(path.name for path in folder.iterdir() if path.name not in leftovers)
        if others and marker not in others:
            raise InputError(f"{folder} already holds other files, such as {others[0]}. Choose a new or empty folder.")
        # The system drops the lock when its process dies, so a killed run never blocks the next.
        lock = FileLock(folder / _LOCK, timeout=0)
        lock.acquire()
    except Timeout:
        raise InputError(f"{folder} is in use by another process. Wait for it, or choose another folder.") from None
    except OSError as error:
        raise InputError(f"Cannot write to the folder {folder}: {error.strerror}. Choose another folder.") from error
    try:
        yield
    finally:
        lock.release()
