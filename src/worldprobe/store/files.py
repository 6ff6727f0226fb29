"""Writing files so that they appear whole or not at all, and claiming folders."""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from filelock import FileLock, Timeout

from worldprobe.errors import InputError
from worldprobe.keys import digest

_LOCK = ".worldprobe.lock"
_PARTIAL = ".partial"
# In bytes. Most file systems allow 255, and a default folder's name joins two such parts and a key.
_LONGEST_PART = 100
# What desktops, notebooks and file servers leave in any folder that they show, in lower case.
_LITTER = (
    *(".ds_store", "._*", ".localized", "icon\r", "__macosx", ".spotlight-v100", ".fseventsd", ".trashes"),
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "system volume information"),
    *(".directory", "lost+found", ".nfs*", "@eadir", ".ipynb_checkpoints", ".gitkeep"),
)
_REMEDIES = {
    errno.ENOSPC: "Make room there",
    errno.EDQUOT: "Make room within your quota",
    errno.EACCES: "Get permission to write there, or use a folder or a copy of your own",
    errno.EPERM: "Get permission to write there, or use a folder or a copy of your own",
    errno.EROFS: "Use a folder or a copy on a disk that can be written to",
    errno.ENAMETOOLONG: "Choose a shorter name",
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f), or use another disk",
    errno.EMFILE: "Raise the limit on open files (ulimit -n)",
    errno.EISDIR: "Move away the folder that has this name",
    errno.ENOTDIR: "Choose a path that does not lead through a file",
    errno.EEXIST: "Move away the file that stands where a folder is needed, or choose another path",
}


def _remedy(error: OSError) -> str:
    return _REMEDIES.get(error.errno or 0, "Check that the path and its disk are sound")


def _shortened(name: str) -> str:
    """A long name ends in a key, so that two that start alike stay apart."""
    encoded = os.fsencode(name)
    if len(encoded) <= _LONGEST_PART:
        return name
    key = digest(name)[:6]
    return f"{encoded[: _LONGEST_PART - len(key) - 1].decode(errors='ignore')}-{key}"


def readable(text: str) -> str:
    """Text that may hold a file's name, with the bytes that are not UTF-8 spelt out, so that it can be stored."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


@contextmanager
def openable(path: Path) -> Iterator[Path]:
    """A path to the same file for safetensors and pyarrow, which cannot open one that is not UTF-8."""
    if readable(str(path)) == str(path):
        yield path
    else:
        with path.open("rb") as file:
            yield Path(f"/dev/fd/{file.fileno()}")


def write_whole(path: Path, content: bytes) -> None:
    partial = path.parent / f".{_shortened(path.name)}{_PARTIAL}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise InputError(
            f"Could not write {path}: {error.strerror}. {_remedy(error)}, then run the same command again; "
            "finished work is kept."
        ) from error


def folder_name(name: str) -> str:
    return _shortened(re.sub(r"[^\w.-]+", "-", name))


def require_disk(folder: Path, needed: int, fix: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(f"{folder} needs about {needed / 2**30:.2f} GiB more, and {free / 2**30:.2f} is free. {fix}")


def _is_litter(path: Path) -> bool:
    return any(fnmatchcase(path.name.lower(), pattern) for pattern in _LITTER)


@contextmanager
def claim(folder: Path, marker: str) -> Iterator[None]:
    """Hold `folder` against other processes. It must be new, empty, or ours, which the file `marker` shows."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        leftovers = {_LOCK, f".{marker}{_PARTIAL}"}
        others = sorted(path.name for path in folder.iterdir() if path.name not in leftovers and not _is_litter(path))
        if others and marker not in others:
            raise InputError(f"{folder} already holds other files, such as {others[0]}. Choose a new or empty folder.")
        # The system drops the lock when its process dies, so a killed run never blocks the next.
        lock = FileLock(folder / _LOCK, timeout=0)
        lock.acquire()
    except Timeout:
        raise InputError(f"{folder} is in use by another process. Wait for it, or choose another folder.") from None
    except OSError as error:
        raise InputError(f"Cannot write to the folder {folder}: {error.strerror}. {_remedy(error)}.") from error
    try:
        yield
    finally:
        lock.release()
