"""The agent study's page: its sections in order, its key, and how the run was made."""

from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Any

from worldprobe.papers.agent.figures.chart import Chart, Topic
from worldprobe.papers.agent.figures.confounds import blocked_topic, players_topic, starts_topic
from worldprobe.papers.agent.figures.decoding import decoding_topic
from worldprobe.papers.agent.figures.moves import moves_topic
from worldprobe.papers.agent.figures.neurons import neurons_topic
from worldprobe.papers.agent.figures.paper import CITATION, PAPER, paper_topic, protocols_topic
from worldprobe.papers.agent.figures.use import erasure_topic, steering_topic
from worldprobe.report.blocks import Contents, Section
from worldprobe.report.citations import Citation
from worldprobe.report.view import RunView
from worldprobe.store.folder import Run

DREAMER = Citation(
    ["Hafner, Danijar", "Pasukonis, Jurgis", "Ba, Jimmy", "Lillicrap, Timothy"],
    "Mastering Diverse Domains through World Models",
    "2301.04104",
)
_TOPICS = (
    decoding_topic,
    blocked_topic,
    starts_topic,
    players_topic,
    protocols_topic,
    paper_topic,
    neurons_topic,
    moves_topic,
    steering_topic,
    erasure_topic,
)
_POLICIES = {"wander": "a policy that holds an action for several steps", "agent": "the newest checkpoint"}


def _environment(run: Run) -> str:
    return run.record.get("environment", {}).get("name", "Crafter")


def _method(run: Run) -> dict[str, str]:
    record = run.record
    settings = run.record["settings"]
    model = run.record["model"]
    episodes = ", ".join(f"{len(members)} {split}" for split, members in record["episodes"].items())
    return {
        "Agent": f"{model['name'] or 'the one in the package'}, after {model['updates']:,} updates",
        "Checkpoints": "at steps " + "; ".join(f"{step:,}" for step in model["steps"]),
        "Fingerprints of the weights": ", ".join(model["weights"]),
        "Widths of the sites": ", ".join(f"{site} {width:,}" for site, width in model["widths"].items()),
        "Environment": _environment(run),
        "Preset": settings["preset"],
        "Episodes": f"{episodes}; {record['frames']['steps']:,} steps, played by {_POLICIES[settings['policy']]}",
        "Device": record["device"],
        "Intervals": "95%, by leaving out whole test episodes",
    }


def splits(run: Run) -> str:
    counts = {split: len(members) for split, members in run.record["episodes"].items()}
    return (
        f"The agent watched {sum(counts.values())} episodes in the environment {_environment(run)}, played by "
        f"{_POLICIES[run.record['settings']['policy']]}: {counts['train']} for training, {counts['validation']} for "
        f"validation and {counts['test']} for testing. Intervals leave out one test episode at a time."
    )


def procedures(run: Run) -> list[str]:
    if "paper" not in run.record["experiments"]:
        return []
    frames = run.record["frames"]["lone"]
    return [
        f"For the paper's protocol, the agent also read {frames:,} single frames, each without the frames before it. "
        "Ridge regression and an MLP were fitted to a random 80% of those frames, and scored on the rest."
    ]


def citations(run: Run) -> list[Citation]:
    """Another environment has to do with the paper only if its protocol was run."""
    follows_the_paper = run.record["study"] == "agent" or "paper" in run.record["experiments"]
    return [CITATION, DREAMER] if follows_the_paper else [DREAMER]


def environment_contents(run: Run) -> Contents:
    return agent_contents(run, [paper_topic, erasure_topic] if "lone" in run.record["frames"] else [erasure_topic])


def agent_contents(run: Run, makers: Sequence[Callable[[RunView], Topic]] = _TOPICS) -> Contents:
    source = RunView(run)
    topics = [topic(source) for topic in makers]
    several = len(source.steps) > 1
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
    shared = {"preset": settings["preset"], "policy": settings["policy"], "number of episodes": settings["episodes"]}
    return shared | run.record.get("environment", {})
