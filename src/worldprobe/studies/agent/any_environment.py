"""The agent study in any environment, on targets that the user names."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import one_hot

import worldprobe as wp
from worldprobe.studies.agent import erasure, swapping
from worldprobe.studies.agent.conditions import RIDGE, AgentContext, by_episodes, episodes_by_split, pixels
from worldprobe.studies.agent.presets import PRESETS, AgentSettings
from worldprobe.studies.agent.targets import earlier

_RECENT_ACTIONS = 4


class _Actions(wp.Subject):
    """How often each action has been taken in the episode, and which the last few were."""

    key, sites, name = "actions", ("actions",), "The actions"

    def batches(self, dataset: wp.Dataset) -> list[Tensor]:
        return [torch.arange(len(dataset))]

    def read_batch(self, dataset: wp.Dataset, number: int, rows: Tensor) -> dict[Any, Tensor]:
        table: pd.DataFrame = dataset.rows
        taken = one_hot(torch.tensor(table["action"].to_numpy())).float()
        # A row's action comes after its frame.
        total = taken.cumsum(0) - taken
        lags = [len(table), *range(1, _RECENT_ACTIONS + 1)]
        return {"actions": torch.cat([total - total[earlier(table, lag)] for lag in lags], dim=1)[rows]}


def _presuming_decodable(evidence: Callable[..., wp.Evidence], context: AgentContext, target: str) -> wp.Evidence:
    decodable = wp.standard_claims(target)[f"{target}_decodable"].evidence(context)
    return replace(evidence(context, target), presumes=decodable.contrasts)


def _claims_about(target: str) -> dict[str, wp.Claim]:
    claims = wp.standard_claims(target)
    del claims[f"{target}_beyond_output"]
    uses = {
        "needed": (f"The agent's predictions rely on {target}.", erasure.needed, "erase"),
        "steerable": (f"When {target} is swapped, the frame that it imagines follows.", swapping.steerable, "swap"),
    }
    for kind, (statement, evidence, experiment) in uses.items():
        presuming = partial(_presuming_decodable, evidence, target=target)
        claims[f"{target}_{kind}"] = wp.Claim(statement, presuming, experiment)
    return {title: replace(claim, each_checkpoint=True) for title, claim in claims.items()}


def environment_study(
    episodes: Callable[[], tuple[Any, Mapping[str, Any]]],
    targets: tuple[str, ...],
    settings: AgentSettings,
    environment: Mapping[str, Any],
) -> wp.Study:
    """`episodes` records the frames, and gives them with their truth. `environment` tells one run from another."""

    def dataset() -> wp.Dataset:
        frames, truth = episodes()
        return by_episodes(frames, {name: wp.Target(truth[name]) for name in targets}, settings.seed)

    def describe(context: AgentContext) -> dict[str, Any]:
        whole = context.dataset("history")
        return {"frames": {"steps": len(whole)}, "episodes": episodes_by_split(whole)}

    standard, actions = wp.standard_controls(), _Actions()
    return wp.Study(
        "environment",
        {"history": dataset},
        question=f"Does it hold a linear model of {' and '.join(targets)}, where, and does it use it?",
        controls={
            "untrained": standard["untrained"],
            "baseline pixels": pixels,
            "baseline actions": lambda _, data: (actions, data),
            "shuffled": standard["shuffled"],
        },
        experiments={
            "decode": wp.decode,
            "erase": partial(erasure.run, {name: (name,) for name in targets}),
            "swap": partial(swapping.run, targets),
        },
        claims={title: claim for target in targets for title, claim in _claims_about(target).items()},
        probes={"ridge": RIDGE},
        clusters="episodes",
        shared=PRESETS[settings.preset].draws,
        settings=asdict(settings),
        identity={"environment": dict(environment)},
        describe=describe,
    )
