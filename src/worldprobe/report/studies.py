"""Which code reports on which kind of run."""

from collections.abc import Callable
from typing import NamedTuple

from worldprobe.errors import InputError
from worldprobe.report.agent.contents import agent_contents
from worldprobe.report.agent.summary import agent_summary
from worldprobe.report.blocks import Contents
from worldprobe.report.spatial.contents import spatial_contents
from worldprobe.report.spatial.summary import spatial_summary
from worldprobe.runs.folder import Run


class Reporter(NamedTuple):
    summary: Callable[[Run], list[str]]  # Paragraphs. The first answers the study's question.
    contents: Callable[[Run], Contents]


_REPORTERS = {"spatial": Reporter(spatial_summary, spatial_contents), "agent": Reporter(agent_summary, agent_contents)}


def reporter(run: Run) -> Reporter:
    study = run.record.get("study")
    if study not in _REPORTERS:
        raise InputError(f"{run.path} holds a study of kind {study!r}, which has no report here. Upgrade worldprobe.")
    return _REPORTERS[study]
