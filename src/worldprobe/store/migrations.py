"""Reading a run of an earlier release as one of today's. Nothing on disk changes, and nor does a verdict."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from worldprobe.store.findings import USUAL_TYPES, Findings

Record = dict[str, Any]

_NAMED_CONTROLS = {
    "untrained": ("twin", "the same network untrained"),
    "embeddings": ("inputs", "the input embeddings alone"),
    "inputs": ("inputs", "the inputs so far"),
    "outputs": ("outputs", "the outputs"),
    "shuffled": ("null", "shuffled labels"),
    "pixels": ("inputs", "the pixels alone"),
    "actions": ("inputs", "the sum of the actions"),
    "step": ("inputs", "the step number alone"),
}


def roles_by_name(conditions: Iterable[str]) -> dict[str, Record]:
    """Release 0.1.0 recorded no roles. The first word of a control's name gave its role."""
    roles = {}
    for name in conditions:
        kind = name.partition(" ")[0]
        if kind == "baseline":
            roles[name] = {"role": "inputs", "description": f"the {name}"}
        elif kind in _NAMED_CONTROLS:
            role, description = _NAMED_CONTROLS[kind]
            roles[name] = {"role": role, "description": description}
    return roles


def upgrade_record(record: Record) -> Record:
    topic = record.get("world", {}).get("topic", "space and time")
    if record.get("study") == "table":
        topic = " and ".join(target["name"] for target in record["table"]["targets"])
    return record | {"question": f"Does it hold a linear model of {topic}?", "types": USUAL_TYPES, "files": {}}


def require_whole_format_1(measurements: Path, record: Record, rows: int) -> None:
    """Checks a table that has no checksum: it must end its last line, and have the rows of its experiments' files."""
    parts = [measurements.with_name("experiments") / f"{name}.safetensors" for name in record["experiments"]]
    stored = sum(len(Findings.load(part).measurements) for part in parts if Findings.key_of(part))
    if rows < stored or not measurements.read_bytes().endswith(b"\n"):
        raise ValueError


def upgrade_exhibits(record: Record, exhibits: dict[str, list[Record]]) -> dict[str, list[Record]]:
    """Format 1 does not list its scans. They are the same for all runs of one study."""
    scans = {"spatial": _spatial_scans, "agent": _agent_scans, "table": _table_scans}.get(record["study"])
    usual: Record = {"item": "all", "columns": [], "chance": None, "condition": "model", "probe": "ridge"}
    if scans is None:
        return exhibits
    return exhibits | {"scans": [usual | scan["where"] | scan for scan in scans(record, exhibits)]}


def _chosen(record: Record, claim: str) -> Record:
    verdict = record["verdicts"][claim]
    return {"site": None if "site" not in verdict else str(verdict["site"]), "checkpoint": verdict.get("checkpoint")}


def _spatial_scans(record: Record, _: Any) -> Iterator[Record]:
    for experiment, claim, title, chance in [
        ("decode", "decodable", "the stated relation", 1 / len(record["phrases"]["space"])),
        ("binding", "bound", "the named object's side", 0.5),
    ]:
        where = {"experiment": experiment, "variant": "layers"}
        yield {"title": title, "where": where, "metric": "accuracy", "chance": chance} | _chosen(record, claim)
    where = {"experiment": "inverse", "variant": "held_out", "source": "ridge"}
    scan = {"title": "the ridge weights as axes", "where": where, "metric": "frame_margin", "probe": None}
    yield scan | _chosen(record, "geometric")


def _agent_scans(record: Record, _: Any) -> Iterator[Record]:
    for target, columns in [("position", ["x", "y"]), ("time", [])]:
        scan = {"title": target, "item": target, "columns": columns, "metric": "r2"}
        yield scan | {"where": {"experiment": "decode", "variant": "history"}} | _chosen(record, f"{target}_decodable")


def _table_scans(record: Record, exhibits: dict[str, list[Record]]) -> Iterator[Record]:
    targets = {target["name"]: target for target in record["table"]["targets"]}
    for chosen in exhibits["chosen"]:
        target = targets[chosen["target"]]
        metric = "accuracy" if target["kind"] == "class" else "skill" if record["settings"]["hold_out"] else "r2"
        scan = {"title": target["name"], "item": target["name"], "columns": target["columns"], "metric": metric}
        yield chosen | scan | {"where": {"experiment": "decode"}}


def upgrade_probes(record: Record) -> Record:
    """In format 1 only a table had probes. They read the span of its names, and knew the model by its weights."""
    source = record["source"]
    targets = record["targets"]
    crossing = record.get("crosses_180", [False] * len(targets))
    reading = {} if source["model"] is None else {"at": source["at"], "span": "read"}
    key = "activations" if source["model"] is None else "weights"
    named = {"study": "table", "name": source["model"] or "Given activations", "identity": {key: source.get(key)}}
    return {
        "source": named | {name: source.get(name) for name in ("model", "revision", "dtype", "text", "template")},
        "targets": [
            target | reading | {"crosses_180": crosses, "shape": [] if target["classes"] else [len(target["columns"])]}
            for target, crosses in zip(targets, crossing, strict=True)
        ],
    }
