"""Removing a target from `deter`, and what that costs the agent's predictions and does to its policy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from worldprobe.analysis import Eraser, Whitening, collect, derive_seed, only
from worldprobe.analysis.jackknife import Estimate
from worldprobe.core.claims import Contrast, Evidence
from worldprobe.core.context import Condition
from worldprobe.core.log import MeasurementLog
from worldprobe.papers.agent.experiments.conditions import AgentContext, blocks_of, null_rows, sample_rows, truth
from worldprobe.papers.agent.experiments.rollouts import Rollouts

HORIZON = 5
_STARTS = 8
_EXTRA_ERROR = 0.01
_FITTED_NUMBERS = 2**26


@dataclass(frozen=True)
class ErasureLoss:
    """The rise in prediction error, as a share of the unedited error."""

    erased: Estimate
    strongest_control: Estimate


Concepts = Mapping[str, Sequence[str]]
"""For each erasure, the targets that it removes together."""


def run(concepts: Concepts, context: AgentContext, log: MeasurementLog) -> dict[Condition, dict[str, ErasureLoss]]:
    log = log.under(variant="history", site="deter", split="episodes")
    return {model: _erase(concepts, context, model, log.under(**model.labels)) for model in context.models}


def needed(context: AgentContext, target: str) -> Evidence:
    loss, control = context.outcome[context.model][target], f"the worst of {context.shared} other erasures"
    finding = (
        f"Erasing {target} from deter changes the prediction error by {loss.erased.value:+z.1%}, against "
        f"{loss.strongest_control.value:+z.1%} for {control}"
    )
    return Evidence([Contrast(control, loss.erased, loss.strongest_control, _EXTRA_ERROR)], finding, "deter")


def _erase(concepts: Concepts, context: AgentContext, model: Condition, log: MeasurementLog) -> dict[str, ErasureLoss]:
    dataset = model.dataset()
    rollouts = Rollouts(model, dataset.test, HORIZON, _STARTS)
    fitted = sample_rows(dataset.train, _FITTED_NUMBERS // rollouts.start["deter"].shape[1], context.seed, "erasure")
    whitening = Whitening.of(collect(only(blocks_of(model, "deter"), fitted)))
    real, mean = dataset.inputs.images(rollouts.rows + HORIZON) / 255, rollouts.jackknife.mean
    policy = rollouts.log_policy()

    def outcome(eraser: Eraser | None) -> Tensor:
        """(2, N): the squared error of a pixel, and the divergence from the unedited policy."""
        changed = rollouts.log_policy(eraser)
        error = (rollouts.frames([HORIZON], eraser)[0] - real).square().flatten(1).mean(1)
        return torch.stack([error, (policy.exp() * (policy - changed)).sum(1)])

    unedited, losses = mean(outcome(None)[0]), {}
    log.add("mse", unedited, condition="unedited")

    def extra(errors: Tensor) -> Estimate:
        return rollouts.jackknife.estimate(mean(errors).replicates / unedited.replicates - 1)

    for item, names in concepts.items():
        concept = torch.cat([truth(context, name) for name in names], 1)
        eraser = whitening.concept_eraser(concept[fitted])
        log.save(item, eraser.write)
        draws = range(context.shared // 2)
        seeds = [derive_seed(context.seed, "subspace", draw) for draw in draws]
        random = [outcome(whitening.random_eraser(eraser.rank, seed)) for seed in seeds]
        # Slow labels line up by chance with the states' largest directions, which a random subspace mostly misses.
        nulls = (concept[null_rows(dataset, context.seed, draw)] for draw in draws)
        shuffled = [outcome(whitening.concept_eraser(null[fitted])) for null in nulls]
        outcomes = {
            "model": outcome(eraser),
            "random": torch.stack(random).mean(0),
            "shuffled": torch.stack(shuffled).mean(0),
            "strongest": max(random + shuffled, key=lambda one: float(one[0].mean())),
        }
        for condition, (errors, divergences) in outcomes.items():
            here = log.under(condition=condition, dimensions=eraser.rank)
            here.add("mse", mean(errors), item)
            here.add("extra_error", extra(errors), item)
            here.add("divergence", mean(divergences), item)
        labels = log.labels | {"item": item, "metric": "extra_error"}
        losses[item] = ErasureLoss(
            *(extra(outcomes[name][0]).labelled(**labels | {"condition": name}) for name in ("model", "strongest"))
        )
    return losses
