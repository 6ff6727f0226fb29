"""The report as one page."""

from worldprobe.runs.folder import Run


def render_page(run: Run) -> str:
    return ""
