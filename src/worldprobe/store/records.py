"""The versioned JSON record in each of our folders, and whether a folder's run is the one asked for."""

import json
import platform
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from worldprobe.errors import InputError
from worldprobe.store.files import write_whole


class AnotherRun(InputError):
    """The folder holds a run that is not the one asked for, or one whose record cannot be read."""


def another_run(folder: Path, difference: str) -> AnotherRun:
    return AnotherRun(f"{folder} holds another run ({difference}). Choose another folder with --out.")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_whole(path, json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """Read one of our JSON files, whose `format` must be one that this release knows."""
    try:
        content = json.loads(path.read_bytes())
        content["format"] = int(content["format"])
    except OSError as error:
        problem = "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read: {error.strerror}"
        raise InputError(f"{path} {problem}. Check the path, or choose another folder.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise AnotherRun(
            f"{path} is damaged, or worldprobe did not write it. Restore it from a copy, or choose another folder."
        ) from error
    return versioned(content, newest, path)


def versioned(content: dict[str, Any], newest: int, path: Path) -> dict[str, Any]:
    if (version := content["format"]) > newest:
        raise InputError(f"{path} has format {version}, and this release reads up to {newest}. Upgrade worldprobe.")
    return content


def require_same(folder: Path, held: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    changes = [f"{name} is {held.get(name)}, not {value}" for name, value in wanted.items() if held.get(name) != value]
    if changes:
        raise another_run(folder, "; ".join(changes))


def library_versions(*libraries: str) -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in ("worldprobe", *libraries)}
