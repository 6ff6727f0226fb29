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
from worldprobe.core.controls import Control, standard_controls
from worldprobe.core.dataset import Dataset
from worldprobe.core.dynamics.study import dynamics_claims
from worldprobe.core.standard import decode, standard_claims
from worldprobe.core.study import Study
from worldprobe.core.subject import Subject
from worldprobe.core.targets import Target
from worldprobe.papers.agent.experiments import dynamics, erasure, swapping
from worldprobe.papers.agent.experiments.claims import used
from worldprobe.papers.agent.experiments.conditions import RIDGE, AgentContext, by_episodes, episodes_by_split, pixels
from worldprobe.papers.agent.presets import AgentSettings
from worldprobe.papers.agent.targets import earlier

_RECENT_ACTIONS = 4


class _Actions(Subject):
    """How often each action has been taken in the episode, and which the last few were."""

    key, sites, name = "actions", ("actions",), "The actions"

    def batches(self, dataset: Dataset) -> list[Tensor]:
        return [torch.arange(len(dataset))]

    def read_batch(self, dataset: Dataset, number: int, rows: Tensor) -> dict[Any, Tensor]:
        table: pd.DataFrame = dataset.rows
        taken = one_hot(torch.tensor(table["action"].to_numpy())).float()
        # A row's action comes after its frame.
        total = taken.cumsum(0) - taken
        lags = [len(table), *range(1, _RECENT_ACTIONS + 1)]
        return {"actions": torch.cat([total - total[earlier(table, lag)] for lag in lags], dim=1)[rows]}


def _claims_about(target: str, is_alone: bool) -> dict[str, Claim]:
    """If it `is_alone`, no other target is held fixed, and no edit can tell it from what goes with it."""
    claims = standard_claims(target)
    del claims[f"{target}_beyond_output"]
    evidence, company = partial(used, target=target), ", together with what goes with it" if is_alone else ""
    claims[f"{target}_needed"] = Claim(f"The agent's predictions rely on {target}{company}.", evidence, "erase", rule=2)
    statement = f"The frame that it imagines follows a swap of {target}{company}."
    claims[f"{target}_steerable"] = Claim(statement, evidence, "swap", rule=3)
    return {title: replace(claim, each_checkpoint=True) for title, claim in claims.items()} | dynamics_claims([target])


def environment_study(
    episodes: Callable[[], tuple[Any, Mapping[str, Any]]],
    targets: tuple[str, ...],
    settings: AgentSettings,
    environment: Mapping[str, Any],
) -> Study:
    """`episodes` records the frames, and gives them with their truth. `environment` tells one run from another."""

    def dataset() -> Dataset:
        frames, truth = episodes()
        return by_episodes(frames, {name: Target(truth[name]) for name in targets}, settings.seed)

    def describe(context: AgentContext) -> dict[str, Any]:
        whole = context.dataset("history")
        return {"frames": {"steps": len(whole)}, "episodes": episodes_by_split(whole)}

    standard, actions = standard_controls(), _Actions()
    concepts = {name: (name,) for name in targets}
    return Study(
        "environment",
        {"history": dataset},
        question=f"Does it hold a linear model of {' and '.join(targets)}, where, and does it use it?",
        controls={
            "untrained": standard["untrained"],
            "baseline pixels": Control(pixels, "inputs"),
            "baseline actions": Control(lambda _, data: (actions, data), "inputs"),
            "shuffled": standard["shuffled"],
        },
        experiments={
            "decode": decode,
            "erase": partial(erasure.run, concepts),
            "swap": partial(swapping.run, concepts),
            **dynamics.experiments(concepts),
        },
        claims={
            title: claim for target in targets for title, claim in _claims_about(target, len(targets) == 1).items()
        },
        probes={"ridge": RIDGE},
        clusters="episodes",
        settings=asdict(settings),
        identity={"environment": dict(environment)},
        describe=describe,
    )
