"""The agent study's page: its sections in order, its key, and how the run was made."""

from pathlib import PurePath
from typing import Any

from worldprobe.report.agent.chart import Chart
from worldprobe.report.agent.decoding import decoding_topic
from worldprobe.report.agent.moves import moves_topic
from worldprobe.report.agent.neurons import neurons_topic
from worldprobe.report.agent.paper import PAPER, paper_topic, protocols_topic
from worldprobe.report.agent.use import erasure_topic, steering_topic
from worldprobe.report.blocks import Contents, Section
from worldprobe.report.view import RunView
from worldprobe.store.folder import Run

_TOPICS = (decoding_topic, protocols_topic, paper_topic, neurons_topic, moves_topic, steering_topic, erasure_topic)
_POLICIES = {"wander": "a policy that holds a direction for several steps", "agent": "the newest checkpoint"}


def _method(run: Run) -> dict[str, str]:
    record, settings, model = run.record, run.record["settings"], run.record["model"]
    episodes = ", ".join(f"{len(members)} {split}" for split, members in record["episodes"].items())
    return {
        "Agent": f"{model['name'] or 'the one in the package'}, after {model['updates']:,} updates",
        "Checkpoints": "at steps " + "; ".join(f"{step:,}" for step in model["steps"]),
        "Fingerprints of the weights": ", ".join(model["weights"]),
        "Widths of the sites": ", ".join(f"{site} {width:,}" for site, width in model["widths"].items()),
        "Preset": settings["preset"],
        "Episodes": f"{episodes}; {record['frames']['steps']:,} steps, played by {_POLICIES[settings['policy']]}",
        "Device": record["device"],
        "Intervals": "95%, by leaving out whole test episodes",
    }


def agent_contents(run: Run) -> Contents:
    source = RunView(run)
    topics, several = [topic(source) for topic in _TOPICS], len(source.steps) > 1
    sections = [
        Section(
            [topic.experiment],
            topic.title,
            topic.opening,
            [part.panel(source) if isinstance(part, Chart) else part for part in topic.parts],
        )
        for topic in topics
    ]
    if several:
        charts = [part for topic in topics for part in topic.parts if isinstance(part, Chart)]
        opening = "Every checkpoint sees the same frames. The verdicts are about the newest."
        sections.append(
            Section(["training"], "Across training", opening, [one.training_panel(source) for one in charts])
        )
    key = PAPER if "paper" in run.record["experiments"] else []
    name = run.record["model"]["name"]
    subject = f"DreamerV3, {(PurePath(name).name or name) if name else 'the agent in the package'}"
    return Contents(subject, source.steps if several else [], sections, _method(run), "Training step", key)


def terms(run: Run) -> dict[str, Any]:
    settings = run.record["settings"]
    return {"preset": settings["preset"], "policy": settings["policy"], "number of episodes": settings["episodes"]}
