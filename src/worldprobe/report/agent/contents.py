"""The agent study's page: its sections in order, its key, and how the run was made."""

from pathlib import PurePath

from worldprobe.report.agent.chart import Chart
from worldprobe.report.agent.holdings import holdings_topic
from worldprobe.report.agent.moves import moves_topic
from worldprobe.report.agent.neurons import neurons_topic
from worldprobe.report.agent.paper import PAPER, paper_topic, protocols_topic
from worldprobe.report.agent.source import CONDITIONS, MLPS, Source
from worldprobe.report.agent.use import erasure_topic, steering_topic
from worldprobe.report.blocks import Contents, Section
from worldprobe.report.provenance import versions
from worldprobe.runs.folder import Run

_TOPICS = (holdings_topic, protocols_topic, paper_topic, neurons_topic, moves_topic, steering_topic, erasure_topic)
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
        "Seed": str(settings["seed"]),
        "Episodes": f"{episodes}; {record['frames']['steps']:,} steps, played by {_POLICIES[settings['policy']]}",
        "Device": record["device"],
        "Experiments": ", ".join(record["experiments"]),
        "Intervals": "95%, by leaving out whole test episodes",
        "Versions": versions(run),
    }


def agent_contents(run: Run) -> Contents:
    source = Source(run)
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
    present = source.rows.distinct("condition")
    key = [series for name, series in CONDITIONS.items() if name in present]
    key += [*MLPS.values()] * ("history" in run.record["experiments"])
    key += [*PAPER] * ("paper" in run.record["experiments"])
    name = run.record["model"]["name"]
    subject = f"DreamerV3, {(PurePath(name).name or name) if name else 'the agent in the package'}"
    question = "Does it hold a linear model of space and time?"
    return Contents(question, subject, source.steps * several, key, sections, _method(run), "Training step")
