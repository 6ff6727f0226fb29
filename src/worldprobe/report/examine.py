"""The general study's page: what it says first, and how the run was made."""

import math
from collections.abc import Mapping
from typing import Any

from worldprobe.report.answers import RunFacts, standard_overview
from worldprobe.report.blocks import Contents, Overview
from worldprobe.report.prose import listed
from worldprobe.report.provenance import ContentKey, language_model_facts
from worldprobe.report.view import RunView
from worldprobe.store.folder import Run

_KINDS = {"number": ("a number", "numbers"), "class": ("a class", "classes"), "angle": ("an angle", "angles")}


def _target_in_words(target: Mapping[str, Any]) -> str:
    count = math.prod(target["shape"][2 if target["per_step"] else 1 :])
    one, many = _KINDS.get(target["kind"], ("a value", "values"))
    values = one if count == 1 else f"{count:,} {many}"
    return f"{target['name']} ({values} for each {'step' if target['per_step'] else 'example'})"


def what_was_examined(run: Run) -> str:
    model = run.record["model"]
    examples = run.record["examples"]
    sentences = [f"The network was {model['name']}, with {model['parameters']:,} parameters."]
    if inputs := examples.get("inputs"):
        sentences.append(f"Its input for each example was {inputs}.")
    targets = list(map(_target_in_words, examples["targets"]))
    sentences.append(f"The {'target was' if len(targets) == 1 else 'targets were'} {listed(targets, 'and')}.")
    return " ".join(sentences)


def splits(run: Run) -> str:
    examples = run.record["examples"]
    counts = "{train:,} training, {validation:,} validation and {test:,} test examples".format(**examples["split"])
    together = "block of time" if examples["has_time"] else "group" if examples["has_groups"] else "example"
    sentences = [
        what_was_examined(run),
        f"There were {counts}. Each {together} stayed whole in one split, and so did equal inputs.",
    ]
    if spans := [name for name in examples.get("spans", []) if name != "read"]:
        sentences.append(
            f"The texts were also read at {listed(spans, 'and')}, and validation examples chose the position."
        )
    if loss := examples.get("loss"):
        sentences.append(f"The loss was {loss}.")
    return " ".join(sentences)


def examine_overview(run: Run) -> Overview:
    return standard_overview(RunFacts(RunView(run)), run.record["model"].get("notes", []))


def examine_contents(run: Run) -> Contents:
    model = run.record["model"]
    examples = run.record["examples"]
    if "depth" in model:
        facts = language_model_facts(run)
    else:
        facts = {
            "Network": f"{model['name']}, with {model['parameters']:,} parameters",
            "Fingerprint of the weights": model["weights"],
            "Sites": ". ".join(f"{site}: {reading}" for site, reading in model["readings"].items()),
            "Device and precision": f"{run.record['device']}, {run.record['settings']['dtype']}",
        }
    facts["Targets"] = ", ".join(map(_target_in_words, examples["targets"]))
    if spans := examples.get("spans"):
        facts["Spans"] = ", ".join(spans)
    step = run.record["settings"]["checkpoint"]
    return Contents(model["name"] + ("" if step is None else f", at step {step:,} of training"), [], [], facts)


def terms(run: Run) -> dict[str, Any]:
    examples = run.record["examples"]
    return {
        "list of targets": ", ".join(one["name"] for one in examples["targets"]),
        "inputs and truth": ContentKey(examples["content"]),
    }
