"""Pushing `deter` towards night, and watching the dream."""

from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from worldprobe.analysis.geometry import unit
from worldprobe.analysis.jackknife import Estimate
from worldprobe.analysis.streaming import Moments, only
from worldprobe.dreamer.distributions import stream
from worldprobe.studies.agent.dreams import Dreams
from worldprobe.studies.agent.pictures import png
from worldprobe.studies.agent.study import Condition, Study
from worldprobe.studies.notes import Notes

STRENGTHS = (0.25, 0.5, 1.0, 2.0)
STEPS = (1, 3, 5, 10, 15)
_FEW_DRAWS = 8  # random directions at the settings that the verdict does not rest on
# The score leaves out the first steps, so that a push has to last.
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


class _Pushes:
    """Dreams that begin by day. Darkening is in units of `gap`, the real fall in brightness from noon to midnight."""

    def __init__(self, study: Study, model: Condition, rows: Tensor, gap: float) -> None:
        daytime = study.targets["darkness"][:, 0] < _DAYTIME
        self.dreams, self.gap = Dreams.of(study, model, rows & daytime, STEPS[-1], _STARTS), gap
        self.unsteered = self.dreams.frames(STEPS)

    def frames(self, push: Tensor, variant: str) -> Tensor:
        return self.dreams.frames(STEPS, lambda deter: deter + push.to(deter), _HELD[variant])

    def darkening(self, push: Tensor, variant: str) -> Tensor:
        """(steps, N)."""
        return (self.unsteered - self.frames(push, variant)).flatten(2).mean(2) / self.gap

    def score(self, darkening: Tensor) -> Estimate:
        return self.dreams.jackknife.mean(darkening[_SCORED].mean(0))


def _gap(study: Study) -> float:
    rows = study.sample(study.split.train, _REAL_FRAMES, "brightness").nonzero()[:, 0]
    brightness = (study.images(rows) / 255).flatten(1).mean(1)
    covariance = torch.stack([study.targets["darkness"][rows, 0], brightness]).cov()
    return -float(covariance[0, 1] / covariance[0, 0])


def _directions(study: Study, model: Condition) -> dict[str, Tensor]:
    """Each is as long as the change in the mean state from noon to midnight."""
    darkness, train = study.targets["darkness"], study.split.train
    covariance = Moments.of(only(model.states("deter"), train), darkness).covariance[:, 0]
    change = (covariance / darkness[train].var(correction=0)).float()
    return {"means": change, "probe": unit(study.ridge(model, "deter")["darkness"].direction()[0]) * change.norm()}


def run(study: Study, notes: Notes) -> Nightfall:
    gap, notes = _gap(study), notes.under(site="deter", split="episodes")
    return [_steer(study, model, gap, model.label(notes)) for model in study.models][-1]


def _random_pushes(study: Study, like: Tensor, count: int, purpose: str) -> Tensor:
    return unit(torch.randn(count, len(like), generator=stream(study.seed, purpose))) * like.norm()


def _choose(study: Study, trial: _Pushes, directions: dict[str, Tensor]) -> tuple[str, str, float]:
    """The source, variant and strength that lead random pushes by most. Darker than midnight counts for no more."""
    random, leads = _random_pushes(study, directions["means"], min(_FEW_DRAWS, study.draws), "trial pushes"), {}
    for variant, strength in product(_HELD, STRENGTHS):
        darkest = max(trial.score(trial.darkening(strength * push, variant)).value for push in random)
        for source, direction in directions.items():
            own = trial.score(trial.darkening(strength * direction, variant)).value
            leads[source, variant, strength] = min(own, 1) - darkest
    return max(leads, key=leads.__getitem__)


def _steer(study: Study, model: Condition, gap: float, notes: Notes) -> Nightfall:
    directions = _directions(study, model)
    source, variant, strength = _choose(study, _Pushes(study, model, study.split.validation, gap), directions)
    direction, pushes = directions[source], _Pushes(study, model, study.split.test, gap)
    vectors = torch.cat([direction[None], _random_pushes(study, direction, study.draws, "pushes")])
    notes = notes.under(source=source)
    notes.keep("night", direction)

    for manner, dose in product(_HELD, STRENGTHS):
        own, *random = (pushes.darkening(dose * vector, manner) for vector in vectors[: 1 + _FEW_DRAWS])
        for condition, darkening in (("model", own), ("random", torch.stack(random).mean(0))):
            notes.add("darkening", pushes.score(darkening), "time", condition=condition, variant=manner, strength=dose)

    notes = notes.under(variant=variant, strength=strength)
    own, *random = (pushes.darkening(strength * vector, variant) for vector in vectors)
    darkest = max(random, key=lambda one: pushes.score(one).value)
    for condition, darkening in (("model", own), ("random", torch.stack(random).mean(0)), ("strongest", darkest)):
        for step, values in zip(STEPS, darkening, strict=True):
            notes.add("darkening", pushes.dreams.jackknife.mean(values), "time", condition=condition, steps=step)
    notes.add("darkening", pushes.score(darkest), "time", condition="strongest")
    _exhibit_strips(study, pushes, strength * vectors[:2], variant, notes)
    return Nightfall(variant, pushes.score(own), pushes.score(darkest))


def _exhibit_strips(study: Study, pushes: _Pushes, vectors: Tensor, variant: str, notes: Notes) -> None:
    """For the first start of the first few episodes, whatever their scores."""
    rows = pushes.dreams.rows
    dreamt = {"unsteered": pushes.unsteered, "model": pushes.frames(vectors[0], variant)}
    dreamt["random"] = pushes.frames(vectors[1], variant)
    for start in range(0, min(len(rows), _STRIPS * _STARTS), _STARTS):
        lines = {"real": study.images(rows[start] + torch.tensor(STEPS))}
        lines |= {name: (255 * frames[:, start]).round().byte() for name, frames in dreamt.items()}
        sheet = torch.cat([torch.cat(list(line), 1) for line in lines.values()])
        place = {name: int(study.rows[name].iloc[int(rows[start])]) for name in ("episode", "episode_step")}
        notes.exhibit(
            "dreams", lines=list(lines), steps=list(STEPS), side=len(sheet) // len(lines), png=png(sheet), **place
        )
