"""Where a report is, and how another page points to it."""

import os
from pathlib import Path
from urllib.parse import quote

REPORT = "report.html"


def link_to(path: Path, start: Path) -> str:
    """Returns a link that is relative to the folder `start`, so that it still works when both are moved."""
    if path.resolve().anchor != start.resolve().anchor:  # They are on two drives.
        return path.resolve().as_uri()
    return quote(os.fsencode(Path(os.path.relpath(path.resolve(), start.resolve())).as_posix()))
