"""The agent study in any environment, on targets that the user names."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from worldprobe.core.claims import Claim
from worldprobe.core.controls import Control, Controlled, standard_controls
from worldprobe.core.dataset import Dataset
from worldprobe.core.dynamics.rule import Transition
from worldprobe.core.experiment import Experiment
from worldprobe.core.log import MeasurementLog
from worldprobe.core.scan import Search
from worldprobe.core.standard import decode, standard_claims
from worldprobe.core.study import Study
from worldprobe.core.subject import Subject
from worldprobe.core.targets import Target
from worldprobe.dreamer.episodes import Episodes, SingleFrames
from worldprobe.papers.agent.experiments import dynamics, erasure, paper, swapping
from worldprobe.papers.agent.experiments.claims import used
from worldprobe.papers.agent.experiments.conditions import (
    RIDGE,
    AgentContext,
    by_episodes,
    episodes_by_split,
    papers_frames,
    pixels,
)
from worldprobe.papers.agent.presets import AgentSettings
from worldprobe.papers.agent.targets import earlier

_RECENT_ACTIONS = 4


class _Actions(Subject):
    """How often each action has been taken in the episode, and which the last few were."""

    key = "actions"
    sites = ("actions",)
    name = "The actions"

    def batches(self, dataset: Dataset) -> list[Tensor]:
        return [torch.arange(len(dataset))]

    def read_batch(self, dataset: Dataset, number: int, rows: Tensor) -> dict[Any, Tensor]:
        table: pd.DataFrame = dataset.rows
        taken = one_hot(torch.tensor(table["action"].to_numpy())).float()
        # A row's action comes after its frame.
        total = taken.cumsum(0) - taken
        lags = [len(table), *range(1, _RECENT_ACTIONS + 1)]
        return {"actions": torch.cat([total - total[earlier(table, lag)] for lag in lags], dim=1)[rows]}


_ACTIONS = _Actions()


def _actions(subject: Subject, dataset: Dataset) -> Controlled:
    """A single frame has no actions before it."""
    return (_ACTIONS, dataset) if dataset.at == "history" else None


def _decode_with_history(context: AgentContext, log: MeasurementLog) -> None:
    """Its rows have the labels that tell them from those of the paper's protocol."""
    decode(context, log.under(variant="history", split="episodes"))


def _claims_about(target: str, is_alone: bool) -> dict[str, Claim]:
    """If it `is_alone`, no other target is held fixed, and no edit can tell it from what goes with it."""
    claims = standard_claims(target)
    evidence = partial(used, target=target)
    company = ", together with what goes with it" if is_alone else ""
    claims[f"{target}_needed"] = Claim(f"The agent's predictions rely on {target}{company}.", evidence, "erase", rule=2)
    statement = f"The frame that it imagines follows a swap of {target}{company}."
    claims[f"{target}_steerable"] = Claim(statement, evidence, "swap", rule=3)
    claims |= dynamics.claims([target])
    # The control has the outputs of the newest checkpoint alone.
    return {title: replace(one, each_checkpoint=title != f"{target}_beyond_output") for title, one in claims.items()}


def environment_study(
    episodes: Callable[[], tuple[Episodes, Mapping[str, Any]]],
    targets: tuple[str, ...],
    settings: AgentSettings,
    environment: Mapping[str, Any],
    *,
    single_frames: Callable[[], SingleFrames] | None = None,
    transition: Transition | None = None,
) -> Study:
    """`episodes` records the frames, and gives them with their truth. `environment` tells one run from another.

    With `single_frames`, whose rows have an x and a y, the study also has the paper's protocol. With the
    environment's `transition`, `lawful` is tested on detours.
    """

    def dataset() -> Dataset:
        frames, truth = episodes()
        return by_episodes(frames, {name: Target(truth[name]) for name in targets}, settings.seed)

    def describe(context: AgentContext) -> dict[str, Any]:
        whole = context.dataset("history")
        frames = {"steps": len(whole)} | (paper.frames_record(context) if single_frames else {})
        return {"frames": frames, "episodes": episodes_by_split(whole)}

    standard = standard_controls()
    concepts = {name: (name,) for name in targets}
    datasets: dict[str, Callable[[], Dataset]] = {"history": dataset}
    probes: dict[str, Search] = {"ridge": RIDGE}
    experiments = {
        "decode": Experiment(decode, ["history"]),
        "erase": Experiment(partial(erasure.run, concepts), ["history"]),
        "swap": Experiment(partial(swapping.run, concepts), ["history"]),
        **dynamics.experiments(concepts, each_checkpoint=True, transition=transition),
    }
    if single_frames is not None:
        datasets["paper"] = lambda: papers_frames(single_frames(), settings.seed)
        probes["mlp"] = paper.mlp(settings.seed)
        experiments["decode"] = Experiment(_decode_with_history, ["history"])
        experiments["paper"] = Experiment(partial(paper.run, ("untrained", "baseline pixels")), ["paper"])
    return Study(
        "environment",
        datasets,
        question=f"Does it hold a linear model of {' and '.join(targets)}, where, and does it use it?",
        controls={
            "untrained": standard["untrained"],
            "baseline pixels": Control(pixels, "inputs"),
            "baseline actions": Control(_actions, "inputs"),
            "outputs": standard["outputs"],
            "shuffled": standard["shuffled"],
        },
        experiments=experiments,
        claims={
            title: claim for target in targets for title, claim in _claims_about(target, len(targets) == 1).items()
        },
        probes=probes,
        clusters="episodes",
        settings=asdict(settings),
        identity={"environment": dict(environment)},
        describe=describe,
    )
