"""For each study: the terms that two runs must share, and the scores to follow through depth or training."""

from typing import Any

from worldprobe.report.agent.source import TARGETS, at_step
from worldprobe.report.rows import Rows
from worldprobe.report.table.source import Source
from worldprobe.runs.folder import Run

Courses = dict[str, dict[float, Rows]]
"""For each title, the rows of every condition at each relative depth or training step."""


def _by_depth(rows: Rows, depth: int) -> dict[float, Rows]:
    return {round(int(site) / depth, 4): rows.where(site=site) for site in rows.distinct("site")}


def spatial_terms(run: Run) -> dict[str, Any]:
    world = run.record["world"]
    return {"world": f"{world['topic']} ({world['relations_key'][:6]})", "preset": run.record["settings"]["preset"]}


def spatial_courses(run: Run) -> Courses:
    rows, depth = Rows.of(run.measurements.query("item == 'all'")), run.record["model"]["depth"]
    probed = rows.where(variant="layers", probe="ridge")
    return {
        "Accuracy for the stated relation": _by_depth(probed.where(experiment="decode"), depth),
        "Accuracy for the named object's side": _by_depth(probed.where(experiment="binding"), depth),
        "The ridge weights' score as axes": _by_depth(rows.where(source="ridge", metric="frame_margin"), depth),
    }


def table_terms(run: Run) -> dict[str, Any]:
    table, settings = run.record["table"], run.record["settings"]
    return {
        "list of targets": ", ".join(target["name"] for target in table["targets"]),
        "key of prompts and values": table["content"][:6],
        "split": table["split"],
        "sample": settings["rows"] or "all rows",
        "reading": settings["at"] or "given activations",
    }


def table_courses(run: Run) -> Courses:
    source = Source(run)
    if not isinstance(source.sites[-1], int):
        return {}
    depth, rows = run.record["model"].get("depth", source.sites[-1]) or 1, source.decoded.where(probe="ridge")
    names = {"r2": "R²", "skill": "Skill", "accuracy": "Accuracy"}
    return {
        f"{names[source.headline(target)]} for {target['name']}": _by_depth(
            rows.where(item=target["name"], metric=source.headline(target)), depth
        )
        for target in source.targets
    }


def agent_terms(run: Run) -> dict[str, Any]:
    settings = run.record["settings"]
    return {"preset": settings["preset"], "policy": settings["policy"], "number of episodes": settings["episodes"]}


def agent_courses(run: Run) -> Courses:
    rows = Rows.of(run.measurements).where(
        experiment="decode", variant="history", site="deter", probe="ridge", metric="r2"
    )
    return {
        f"R² for {item}": {step: at_step(rows.where(item=item), step) for step in run.record["model"]["steps"]}
        for item in TARGETS
    }
