"""What an agent run found, in plain words."""

from worldprobe.papers.agent.figures.view import SITES
from worldprobe.report.answers import RunFacts, standard_overview
from worldprobe.report.blocks import Overview
from worldprobe.report.view import RunView
from worldprobe.store.folder import Run

# At its official settings, DreamerV3 makes one update for every two steps of Crafter.
_OFFICIAL_UPDATES = 550_000


def _training(run: Run) -> str:
    model = run.record["model"]
    trained = f"This agent has trained for {model['steps'][-1]:,} steps and {model['updates']:,} updates."
    if run.record["study"] != "agent" or model["updates"] > _OFFICIAL_UPDATES / 4:
        return trained
    return (
        f"{trained} That is little: a full DreamerV3 makes {_OFFICIAL_UPDATES:,} updates in 1.1 million steps, and may "
        "hold much more."
    )


def agent_overview(run: Run) -> Overview:
    view = RunView(run)
    paragraphs = [_training(run)]
    if view.exhibit("constant", condition="model", site="deter"):
        paragraphs.append(
            "Nonaka and others show the agent single frames, and read nothing from its recurrent state (deter). "
            "On single frames deter is constant, so that says nothing about the agent."
        )
    return standard_overview(RunFacts(view, SITES), paragraphs)
