"""Writing files so that they appear whole or not at all, and claiming folders."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_whole(path, json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """Read one of our JSON files, whose `format` must be one that this release knows."""
    try:
        content = json.loads(path.read_bytes())
        content["format"] = int(content["format"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is missing, or worldprobe did not write it. Check the path, or choose another folder."
        ) from error
    return versioned(content, newest, path)


def versioned(content: dict[str, Any], newest: int, path: Path) -> dict[str, Any]:
    if (version := content["format"]) > newest:
        raise InputError(f"{path} has format {version}, and this release reads up to {newest}. Upgrade worldprobe.")
    return content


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
