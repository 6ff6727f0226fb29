"""The general study's page: what it says first, and how the run was made."""

from typing import Any

from worldprobe.report.answers import RunFacts, standard_overview
from worldprobe.report.blocks import Contents, Overview
from worldprobe.report.prose import listed
from worldprobe.report.provenance import language_model_facts
from worldprobe.report.view import RunView
from worldprobe.store.folder import Run


def splits(run: Run) -> str:
    examples = run.record["examples"]
    counts = "{train:,} training, {validation:,} validation and {test:,} test examples".format(**examples["split"])
    together = "block of time" if examples["has_time"] else "group" if examples["has_groups"] else "example"
    sentences = f"There were {counts}. Each {together} stayed whole in one split, and so did equal inputs."
    if spans := [name for name in examples.get("spans", []) if name != "read"]:
        sentences += f" The texts were also read at {listed(spans, 'and')}, and validation examples chose the position."
    return sentences


def examine_overview(run: Run) -> Overview:
    return standard_overview(RunFacts(RunView(run)), run.record["model"].get("notes", []))


def examine_contents(run: Run) -> Contents:
    model, examples = run.record["model"], run.record["examples"]
    if "depth" in model:
        facts = language_model_facts(run)
    else:
        facts = {
            "Network": f"{model['name']}, with {model['parameters']:,} parameters",
            "Fingerprint of the weights": model["weights"],
            "Sites": ". ".join(f"{site}: {reading}" for site, reading in model["readings"].items()),
            "Device and precision": f"{run.record['device']}, {run.record['settings']['dtype']}",
        }
    targets = [
        f"{one['name']} ({one['kind']}, for each {'step' if one['per_step'] else 'example'}, {tuple(one['shape'])})"
        for one in examples["targets"]
    ]
    facts["Targets"] = ", ".join(targets)
    if spans := examples.get("spans"):
        facts["Spans"] = ", ".join(spans)
    step = run.record["settings"]["checkpoint"]
    return Contents(model["name"] + ("" if step is None else f", at step {step:,} of training"), [], [], facts)


def terms(run: Run) -> dict[str, Any]:
    examples = run.record["examples"]
    return {
        "list of targets": ", ".join(one["name"] for one in examples["targets"]),
        "key of inputs and truth": examples["content"][:6],
    }
