"""The agent study on Crafter: its experiments, and the claims that each one settles."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from worldprobe.analysis import NonlinearSearch
from worldprobe.core.claims import Claim, Evidence
from worldprobe.core.controls import Control, standard_controls
from worldprobe.core.experiment import Experiment
from worldprobe.core.standard import decoding, standard_claims
from worldprobe.core.study import Study
from worldprobe.dreamer.episodes import Episodes, SingleFrames
from worldprobe.papers.agent.experiments import (
    claims,
    confounds,
    dynamics,
    erasure,
    history,
    moves,
    neurons,
    paper,
    steering,
    swapping,
)
from worldprobe.papers.agent.experiments.conditions import (
    MAIN,
    RIDGE,
    AgentContext,
    episodes_by_split,
    papers_frames,
    pixels,
    with_history,
)
from worldprobe.papers.agent.presets import AgentSettings, other_policy
from worldprobe.store.folder import CONTROLS

_CONCEPTS = {"position": ("position",), "time": ("time", "time_of_day")}


def _experiments(policy: str) -> dict[str, Experiment]:
    return {
        "paper": Experiment(partial(paper.run, ("untrained", "pixels")), ["paper"]),
        "history": Experiment(history.run, ["history"]),
        "protocols": Experiment(history.run_protocols, ["history", "lone"]),
        "neurons": Experiment(neurons.run, ["history"]),
        "moves": Experiment(moves.run, ["history"]),
        "blocked": Experiment(confounds.run_blocked, ["history"]),
        "starts": Experiment(confounds.run_starts, ["anywhere"]),
        "players": Experiment(
            partial(confounds.run_players, (policy, other_policy(policy))), ["history", "other player"]
        ),
        "steer": Experiment(steering.run, ["history"]),
        "erase": Experiment(partial(erasure.run, _CONCEPTS), ["history"]),
        "swap": Experiment(partial(swapping.run, _CONCEPTS), ["history"]),
        **dynamics.experiments(_CONCEPTS, each_checkpoint=False),
    }


def _claims_about(target: str) -> dict[str, Claim]:
    standard = {title.removeprefix(f"{target}_"): claim for title, claim in standard_claims(target).items()}

    def presuming(evidence: Callable[..., Evidence]) -> Callable[[AgentContext], Evidence]:
        return partial(claims.if_decodable, evidence, target=target)

    evidence: dict[str, Callable[[AgentContext], Evidence]] = {
        "decodable": partial(claims.decodable, target=target),
        "linear": presuming(decoding.linear),
        "learned": presuming(decoding.learned),
        "beyond_inputs": presuming(claims.beyond_inputs),
    }
    own = {kind: replace(standard[kind], evidence=one, experiment="history") for kind, one in evidence.items()}
    # Stored runs of this study give the number 1 to another rule.
    own["beyond_inputs"] = replace(own["beyond_inputs"], rule=standard["beyond_inputs"].rule + 1)
    statement = f"The agent holds more of {target} than the screen shows."
    own["beyond_screen"] = Claim(statement, presuming(claims.beyond_screen), "history", rule=2)
    used = presuming(claims.used)
    if target == "position":
        own["blocked"] = Claim("Its position stays where a move is blocked.", presuming(claims.blocked), "blocked")
        own["causal"] = Claim("The agent's predictions rely on position.", used, "erase", rule=3)
    else:
        own["causal"] = Claim("Steering the time of day makes night fall in what it imagines.", used, "steer", rule=3)
    own["steerable"] = Claim(f"When {target} is swapped, the frame that it imagines follows.", used, "swap", rule=3)
    return {f"{target}_{kind}": replace(claim, each_checkpoint=True) for kind, claim in own.items()}


CLAIMS = {title: claim for target in MAIN for title, claim in _claims_about(target).items()}


class CrafterFrames(Protocol):
    """The sets of frames that the study reads. Each is recorded when its method is first called."""

    def episodes(self) -> Episodes: ...

    def single_frames(self) -> SingleFrames: ...

    def started_anywhere(self) -> Episodes: ...

    def by_the_other_player(self) -> Episodes: ...


def agent_study(recordings: CrafterFrames, settings: AgentSettings, given: str | None, out: Path) -> Study:
    """`given` is how the user named the agent, for the commands that the report suggests."""
    seed = settings.seed
    study: Study = Study(
        "agent",
        {
            "history": lambda: with_history(recordings.episodes(), seed),
            "lone": lambda: study.dataset("history").replace(at="lone"),
            "paper": lambda: papers_frames(recordings.single_frames(), seed),
            "anywhere": lambda: confounds.started_anywhere(recordings.started_anywhere(), seed),
            "other player": lambda: confounds.by_the_other_player(recordings.by_the_other_player(), seed),
        },
        question="Does it hold a linear model of space and time?",
        controls={
            "untrained": standard_controls()["untrained"],
            "pixels": Control(pixels, "inputs", "the pixels alone"),
        },
        experiments=_experiments(settings.policy),
        claims={
            name: replace(one, command=settings.command(given, one.experiment, out))
            for name, one in (CLAIMS | dynamics.claims(MAIN)).items()
        },
        probes={
            "ridge": RIDGE,
            "mlp": paper.mlp(seed),
            "nonlinear": NonlinearSearch(seed, RIDGE),
        },
        clusters="episodes",
        settings=asdict(settings),
        identity={},
        describe=_describe,
    )
    return study


def _describe(context: AgentContext) -> dict[str, Any]:
    whole = context.dataset("history")
    return {
        "frames": {"steps": len(whole)} | paper.frames_record(context),
        "episodes": episodes_by_split(whole),
        # The experiments measure these for themselves.
        CONTROLS: {
            "shuffled": {"role": "null", "description": "shuffled labels"},
            "actions": {"role": "inputs", "description": "the sum of the actions"},
            "step": {"role": "inputs", "description": "the step number alone"},
        },
    }
