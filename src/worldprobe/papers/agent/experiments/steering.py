"""Steering `deter` towards night, and watching what the agent then imagines."""

from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from worldprobe.analysis import Add, Moments, generator_for, only, unit
from worldprobe.analysis.jackknife import Estimate
from worldprobe.core.context import Condition
from worldprobe.core.log import MeasurementLog
from worldprobe.papers.agent.experiments.conditions import AgentContext, blocks_of, sample_rows, truth
from worldprobe.papers.agent.experiments.pictures import png
from worldprobe.papers.agent.experiments.rollouts import Rollouts

STRENGTHS = (0.25, 0.5, 1.0, 2.0)
STEPS = (1, 3, 5, 10, 15)
_FEW_DRAWS = 8  # random directions at the settings that the verdict does not rest on
# The score leaves out the first steps, so that the steering has to last.
_SCORED = slice(2, None)
_HELD = {"once": False, "held": True}
_DAYTIME = 0.1  # the most darkness at a start
_STARTS, _STRIPS, _REAL_FRAMES = 2, 3, 2_000


@dataclass(frozen=True)
class Nightfall:
    """At the setting that the validation episodes chose."""

    variant: str
    darkening: Estimate
    darkest_random: Estimate


class _Steered:
    """Rollouts that begin by day. Darkening is in units of `gap`, the real fall in brightness from noon to midnight."""

    def __init__(self, context: AgentContext, model: Condition, rows: Tensor, gap: float) -> None:
        daytime = truth(context, "darkness")[:, 0] < _DAYTIME
        self.rollouts, self.gap = Rollouts(model, rows & daytime, STEPS[-1], _STARTS), gap
        self.unsteered = self.rollouts.frames(STEPS)

    def frames(self, vector: Tensor, variant: str) -> Tensor:
        return self.rollouts.frames(STEPS, Add(vector), _HELD[variant])

    def darkening(self, vector: Tensor, variant: str) -> Tensor:
        """(steps, N)."""
        return (self.unsteered - self.frames(vector, variant)).flatten(2).mean(2) / self.gap

    def score(self, darkening: Tensor) -> Estimate:
        return self.rollouts.jackknife.mean(darkening[_SCORED].mean(0))


def _gap(context: AgentContext) -> float:
    rows = sample_rows(context.model.dataset().train, _REAL_FRAMES, context.seed, "brightness").nonzero()[:, 0]
    brightness = (context.model.dataset().inputs.images(rows) / 255).flatten(1).mean(1)
    covariance = torch.stack([truth(context, "darkness")[rows, 0], brightness]).cov()
    return -float(covariance[0, 1] / covariance[0, 0])


def _directions(context: AgentContext, model: Condition) -> dict[str, Tensor]:
    """Each is as long as the change in the mean state from noon to midnight."""
    darkness, train = truth(context, "darkness"), context.model.dataset().train
    covariance = Moments.of(only(blocks_of(model, "deter"), train), darkness).covariance[:, 0]
    change = (covariance / darkness[train].var(correction=0)).float()
    return {"means": change, "probe": unit(model.scan("darkness").probe("deter").weights[:, 0]) * change.norm()}


def run(context: AgentContext, log: MeasurementLog) -> dict[Condition, Nightfall]:
    gap, log = _gap(context), log.under(site="deter", split="episodes")
    return {model: _steer(context, model, gap, log.under(**model.labels)) for model in context.models}


def _random_vectors(context: AgentContext, like: Tensor, count: int, purpose: str) -> Tensor:
    return unit(torch.randn(count, len(like), generator=generator_for(context.seed, purpose))) * like.norm()


def _choose(context: AgentContext, trial: _Steered, directions: dict[str, Tensor]) -> tuple[str, str, float]:
    """The source, variant and strength that lead random vectors by most. Darker than midnight counts for no more."""
    random, leads = _random_vectors(context, directions["means"], min(_FEW_DRAWS, context.shared), "trial pushes"), {}
    for variant, strength in product(_HELD, STRENGTHS):
        darkest = max(trial.score(trial.darkening(strength * vector, variant)).value for vector in random)
        for source, direction in directions.items():
            own = trial.score(trial.darkening(strength * direction, variant)).value
            leads[source, variant, strength] = min(own, 1) - darkest
    return max(leads, key=leads.__getitem__)


def _steer(context: AgentContext, model: Condition, gap: float, log: MeasurementLog) -> Nightfall:
    directions = _directions(context, model)
    source, variant, strength = _choose(context, _Steered(context, model, model.dataset().validation, gap), directions)
    direction, steered = directions[source], _Steered(context, model, model.dataset().test, gap)
    vectors = torch.cat([direction[None], _random_vectors(context, direction, context.shared, "pushes")])
    log = log.under(source=source)
    log.save("night", direction)

    for manner, coefficient in product(_HELD, STRENGTHS):
        own, *random = (steered.darkening(coefficient * vector, manner) for vector in vectors[: 1 + _FEW_DRAWS])
        for condition, darkening in (("model", own), ("random", torch.stack(random).mean(0))):
            log.add(
                "darkening", steered.score(darkening), "time", condition=condition, variant=manner, strength=coefficient
            )

    log = log.under(variant=variant, strength=strength)
    own, *random = (steered.darkening(strength * vector, variant) for vector in vectors)
    darkest = max(random, key=lambda one: steered.score(one).value)
    for condition, darkening in (("model", own), ("random", torch.stack(random).mean(0)), ("strongest", darkest)):
        for step, values in zip(STEPS, darkening, strict=True):
            log.add("darkening", steered.rollouts.jackknife.mean(values), "time", condition=condition, steps=step)
    log.add("darkening", steered.score(darkest), "time", condition="strongest")
    _plot_strips(context, steered, strength * vectors[:2], variant, log)
    labels = log.labels | {"item": "time", "metric": "darkening", "steps": None}
    strongest = steered.score(darkest).labelled(**labels | {"condition": "strongest"})
    return Nightfall(variant, steered.score(own).labelled(**labels), strongest)


def _plot_strips(context: AgentContext, steered: _Steered, vectors: Tensor, variant: str, log: MeasurementLog) -> None:
    """For the first start of the first few episodes, whatever their scores."""
    rows = steered.rollouts.rows
    imagined = {"unsteered": steered.unsteered, "model": steered.frames(vectors[0], variant)}
    imagined["random"] = steered.frames(vectors[1], variant)
    for start in range(0, min(len(rows), _STRIPS * _STARTS), _STARTS):
        lines = {"real": context.model.dataset().inputs.images(rows[start] + torch.tensor(STEPS))}
        lines |= {name: (255 * frames[:, start]).round().byte() for name, frames in imagined.items()}
        sheet = torch.cat([torch.cat(list(line), 1) for line in lines.values()])
        place = {
            name: int(context.model.dataset().rows[name].iloc[int(rows[start])]) for name in ("episode", "episode_step")
        }
        log.plot_data(
            "dreams", lines=list(lines), steps=list(STEPS), side=len(sheet) // len(lines), png=png(sheet), **place
        )
