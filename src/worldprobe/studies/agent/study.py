"""The agent study: its experiments, and the claims that each one settles."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import worldprobe as wp
from worldprobe.analysis import MLPSearch, NonlinearSearch, derive_seed
from worldprobe.studies.agent import claims, erasure, history, moves, neurons, paper, steering
from worldprobe.studies.agent.conditions import (
    MAIN,
    RIDGE,
    AgentContext,
    episode_numbers,
    papers_frames,
    pixels,
    with_history,
)
from worldprobe.studies.agent.presets import PRESETS, AgentSettings

WEIGHT_DECAYS = (0.01, 0.03, 0.1, 0.3)
EXPERIMENTS = {
    "paper": wp.Experiment(paper.run, ["paper"]),
    "history": wp.Experiment(history.run, ["history"]),
    "protocols": wp.Experiment(history.run_protocols, ["history", "lone"]),
    "neurons": wp.Experiment(neurons.run, ["history"]),
    "moves": wp.Experiment(moves.run, ["history"]),
    "steer": wp.Experiment(steering.run, ["history"]),
    "erase": wp.Experiment(erasure.run, ["history"]),
}
_CAUSAL = {
    "position": wp.Claim("The agent's predictions rely on position.", claims.position_causal, "erase", rule=2),
    "time": wp.Claim("A push along the time of day makes night fall in a dream.", claims.time_causal, "steer", rule=2),
}


def _claims_about(target: str) -> dict[str, wp.Claim]:
    name = target.capitalize()
    rivals = "an untrained agent, or from the actions" if target == "position" else "an untrained agent"
    statements = {
        claims.decodable: f"{name} is read on unseen episodes.",
        claims.linear: f"{name} is held linearly: non-linear parts add little.",
        claims.learned: f"{name} is read better than from {rivals}.",
        claims.beyond_screen: f"The agent holds more of {target} than the screen shows.",
    }
    read = {
        one.__name__: wp.Claim(text, partial(one, target=target), "history", rule=2) for one, text in statements.items()
    }
    return {f"{target}_{kind}": claim for kind, claim in (read | {"causal": _CAUSAL[target]}).items()}


CLAIMS = {title: claim for target in MAIN for title, claim in _claims_about(target).items()}


def agent_study(
    episodes: Callable[[], Any], single_frames: Callable[[], Any], settings: AgentSettings, given: str | None, out: Path
) -> wp.Study:
    """The frames are recorded when they are first needed. `given` is how the user named the agent."""
    seed = settings.seed
    study: wp.Study = wp.Study(
        "agent",
        {
            "history": lambda: with_history(episodes(), seed),
            "lone": lambda: study.dataset("history").replace(at="lone"),
            "paper": lambda: papers_frames(single_frames(), seed),
        },
        question="Does it hold a linear model of space and time?",
        controls={"untrained": wp.standard_controls()["untrained"], "pixels": pixels},
        experiments=EXPERIMENTS,
        claims={
            name: replace(one, command=settings.command(given, one.experiment, out)) for name, one in CLAIMS.items()
        },
        probes={
            "ridge": RIDGE,
            "mlp": MLPSearch(WEIGHT_DECAYS, derive_seed(seed, "mlp"), robust=False),
            "nonlinear": NonlinearSearch(seed, RIDGE),
        },
        clusters="episodes",
        shared=PRESETS[settings.preset].draws,
        settings=asdict(settings),
        identity={},
        describe=_describe,
    )
    return study


def _describe(context: AgentContext) -> dict[str, Any]:
    whole, single = context.dataset("history"), context.dataset("paper")
    splits = {"train": whole.train, "validation": whole.validation, "test": whole.test}
    return {
        "frames": {"steps": len(whole), "lone": len(single), "lone_from": single.inputs.origin},
        "episodes": {name: episode_numbers(whole)[rows].unique().tolist() for name, rows in splits.items()},
    }
