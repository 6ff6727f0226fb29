"""Removing position or time from `deter`, and what that costs the agent's predictions and does to its policy."""

from dataclasses import dataclass

import torch
from torch import Tensor

from worldprobe.analysis.erasure import Eraser, Whitening
from worldprobe.analysis.jackknife import Estimate
from worldprobe.analysis.streaming import collect, only
from worldprobe.dreamer.distributions import stream_seed
from worldprobe.studies.agent.dreams import Dreams
from worldprobe.studies.agent.study import Condition, Study
from worldprobe.studies.notes import Notes

HORIZON = 5
_CONCEPTS = {"position": ("position",), "time": ("time", "time_of_day")}
_STARTS = 8
_FITTED_NUMBERS = 2**26


@dataclass(frozen=True)
class Loss:
    """The rise in prediction error, as a share of the unedited error."""

    erased: Estimate
    strongest_control: Estimate


def run(study: Study, notes: Notes) -> Loss:
    """Returns the newest checkpoint's loss from erasing position."""
    notes = notes.under(variant="history", site="deter", split="episodes")
    return [_erase(study, model, model.label(notes)) for model in study.models][-1]["position"]


def _erase(study: Study, model: Condition, notes: Notes) -> dict[str, Loss]:
    dreams = Dreams.of(study, model, study.split.test, HORIZON, _STARTS)
    fitted = study.sample(study.split.train, _FITTED_NUMBERS // dreams.start.deter.shape[1], "erasure")
    whitening = Whitening.of(collect(only(model.states("deter"), fitted)))
    truth, mean = study.images(dreams.rows + HORIZON) / 255, dreams.jackknife.mean
    policy = dreams.imagination.policy(dreams.start).log_softmax(1)

    def outcome(eraser: Eraser | None) -> Tensor:
        """(2, N): the squared error of a pixel, and the divergence from the unedited policy."""
        changed = dreams.imagination.policy(dreams.edited(eraser)).log_softmax(1) if eraser else policy
        error = (dreams.frames([HORIZON], eraser)[0] - truth).square().flatten(1).mean(1)
        return torch.stack([error, (policy.exp() * (policy - changed)).sum(1)])

    unedited, losses = mean(outcome(None)[0]), {}
    notes.add("mse", unedited, condition="unedited")

    def extra(errors: Tensor) -> Estimate:
        return dreams.jackknife.estimate(mean(errors).replicates / unedited.replicates - 1)

    for item, names in _CONCEPTS.items():
        concept = torch.cat([study.targets[name] for name in names], 1)
        eraser = whitening.concept_eraser(concept[fitted])
        notes.keep(item, eraser.write)
        draws = range(study.draws // 2)
        seeds = [stream_seed(study.seed, "subspace", draw) for draw in draws]
        random = [outcome(whitening.random_eraser(eraser.rank, seed)) for seed in seeds]
        # Slow labels line up by chance with the states' largest directions, which a random subspace mostly misses.
        shuffled = [outcome(whitening.concept_eraser(concept[study.null_rows(draw)][fitted])) for draw in draws]
        outcomes = {
            "model": outcome(eraser),
            "random": torch.stack(random).mean(0),
            "shuffled": torch.stack(shuffled).mean(0),
            "strongest": max(random + shuffled, key=lambda one: float(one[0].mean())),
        }
        for condition, (errors, divergences) in outcomes.items():
            here = notes.under(condition=condition, dimensions=eraser.rank)
            here.add("mse", mean(errors), item)
            here.add("extra_error", extra(errors), item)
            here.add("divergence", mean(divergences), item)
        losses[item] = Loss(extra(outcomes["model"][0]), extra(outcomes["strongest"][0]))
    return losses
