"""The general study's page: its three answers in plain words, and how the run was made."""

from typing import Any

from worldprobe.report.blocks import Contents
from worldprobe.report.provenance import language_model_facts
from worldprobe.report.view import site_name
from worldprobe.store.folder import Run

_LEARNED = {
    "supported": "Training put it there.",
    "not supported": "A control reads it about as well, so training gets no credit for it.",
    "inconclusive": "It is not clear that it beats the controls.",
}
_LINEAR = {"not supported": "Part of the code is not linear."}
_BEYOND = {"not supported": "The outputs alone show about as much."}
_NEEDED = {
    "supported": "The network uses it: erasing it at {} hurts the task.",
    "not supported": "Erasing it costs the task little more than a random erasure does.",
    "inconclusive": "It is not clear whether erasing it hurts the task.",
}
_STEERABLE = {
    "supported": "When it is swapped at {}, the outputs follow.",
    "not supported": "The outputs follow a swap of it little better than they follow the controls.",
    "inconclusive": "It is not clear whether the outputs follow a swap of it.",
}


def _answer(name: str, verdicts: dict[str, Any]) -> str:
    def said(kind: str, wording: dict[str, str]) -> str:
        verdict = verdicts[f"{name}_{kind}"]
        return wording.get(verdict["verdict"], "").format(site_name(verdict.get("site", "")))

    decodable = verdicts[f"{name}_decodable"]
    if decodable["verdict"] == "not supported":
        return f"A linear probe finds too little sign of {name} at any site."
    if decodable["verdict"] != "supported":
        return f"This run does not settle whether a linear probe reads {name}."
    held = [said("learned", _LEARNED), said("linear", _LINEAR), said("beyond_output", _BEYOND)]
    used = [said("needed", _NEEDED), said("steerable", _STEERABLE)]
    opening = f"A linear probe reads {name}, best at {site_name(decodable['site'])}."
    return " ".join(filter(None, [opening, *held, *(used if any(used) else ["Its use was not tested."])]))


def examine_summary(run: Run) -> list[str]:
    examples, verdicts = run.record["examples"], run.record["verdicts"]
    counts = examples["split"]
    split = "There are {train:,} training, {validation:,} validation and {test:,} test examples.".format(**counts)
    answers = [_answer(target["name"], verdicts) for target in examples["targets"]]
    return [*answers, " ".join([split, *run.record["model"].get("notes", [])])]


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
    together = "block of time" if examples["has_time"] else "group" if examples["has_groups"] else "example"
    facts |= {
        "Targets": ", ".join(targets),
        "Splits and intervals": f"Each {together} stays whole, and equal inputs stay together",
    }
    step = run.record["settings"]["checkpoint"]
    return Contents(model["name"] + ("" if step is None else f", at step {step:,} of training"), [], [], facts)


def terms(run: Run) -> dict[str, Any]:
    examples = run.record["examples"]
    return {
        "list of targets": ", ".join(one["name"] for one in examples["targets"]),
        "key of inputs and truth": examples["content"][:6],
    }
