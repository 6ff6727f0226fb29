"""Is the target needed? It is erased at each site, beside random erasures of the same rank.

An erasure that does no harm is made again, in every place from which the outputs could still take the target.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from worldprobe.analysis.erasure import Eraser, Whitening
from worldprobe.analysis.jackknife import Estimate
from worldprobe.analysis.seeds import derive_seed, generator_for
from worldprobe.core.claims import Contrast, Evidence
from worldprobe.core.context import Context
from worldprobe.core.log import MeasurementLog
from worldprobe.core.sites import Intervention, Site, site_words
from worldprobe.core.standard.decoding import if_decodable
from worldprobe.core.standard.holders import CLEAR, FAINT, STAGES, Holders, faint_obstacle, places_words, site_label
from worldprobe.core.steps import example_numbers, sample_examples
from worldprobe.core.subject import EditMissed
from worldprobe.core.subspace import RANDOM_CONTROLS
from worldprobe.core.task_loss import Loss, TaskLoss, task_loss
from worldprobe.machine.progress import progress
from worldprobe.store.activations import SiteName

CURVE_CONTROLS = 2
_MOST_EXAMPLES = {"train": 1_000, "validation": 400, "test": 1_000}
_MOST_FITTED_ROWS = 20_000
_LOSSES = ("with nothing erased", "with the target erased", "after the worst random erasure", "a constant output")
_SMALLEST_SHARE, _RUINOUS_SHARE = 0.1, 0.5
# An eraser magnifies directions in which the states hardly vary. Without a bound, a recurrent state feeds on that.
_LEAST_SHRINKAGE = 0.1

Trial = list[Intervention]


class _Erased(NamedTuple):
    """At some `places`. The shares are of the `gap` between the model's loss and a constant output's."""

    places: Sequence[Site]
    share: Estimate
    random_share: Estimate
    gap: Estimate
    losses: dict[str, Estimate]
    miss: str | None = None  # Why it may have left the target within the outputs' reach.

    @property
    def contrast(self) -> Contrast:
        return Contrast("the worst random erasure", self.share, self.random_share, _SMALLEST_SHARE)

    @property
    def obstacle(self) -> str | None:
        if not self.gap.bounds(Contrast.tail)[0] > 0:
            return "the network is not shown to beat a constant output, so it has nothing to lose"
        if self.contrast.verdict == "not supported" and min(self.share.value, self.random_share.value) > _RUINOUS_SHARE:
            return "any erasure of that rank can ruin the task, so this one shows nothing"
        return self.miss

    @property
    def is_harmless(self) -> bool:
        return self.contrast.verdict == "not supported" and not self.obstacle


def _erasers(states: Tensor, target: Tensor, randoms: int, seed: int) -> list[Eraser]:
    """For `states` (m, d): that of the `target` (m, k), and then random ones."""
    whitening = Whitening.of(states, _LEAST_SHRINKAGE)
    eraser = whitening.concept_eraser(target)
    seeds = [derive_seed(seed, "random eraser", number) for number in range(randoms)]
    return [eraser, *(whitening.random_eraser(eraser.rank, seed) for seed in seeds)]


class _Erasures:
    """Of one target, wherever it is read: at each real step if it has steps."""

    def __init__(self, context: Context, target: str, loss: TaskLoss) -> None:
        self.scan, self._subject, self._loss = context.model.scan(target), context.model.subject, loss
        self._data = context.model.read(context._dataset_of(target))
        self._example, self.seed = example_numbers(self._data), self._data.seed
        generator, masks = generator_for(context.seed, "erasure"), self.scan._task.masks
        self._rows = {
            split: sample_examples(self._data, getattr(self._data, split), most, generator)
            for split, most in _MOST_EXAMPLES.items()
        }
        train = masks["train"].nonzero()[:, 0]
        self._fitted = train[torch.randperm(len(train), generator=generator)[:_MOST_FITTED_ROWS]]
        _, steps = self._example[self._rows["test"]].unique_consecutive(return_counts=True)
        self.jackknife = self._data._jackknife_at(self._rows["test"][steps.cumsum(0) - 1])

    def trials(self, site: SiteName, randoms: int) -> list[Trial]:
        """The target's erasure at one site, and then random ones."""
        states = self._data.activations.take(self._fitted)[site]
        erasers = _erasers(states, self.scan.target.encoded[self._fitted], randoms, self.seed)
        return [[Intervention(Site(site, "read"), eraser)] for eraser in erasers]

    def _batches(self, split: str) -> list[tuple[Any, Tensor]]:
        """Each as a dataset, with the numbers of its examples."""
        rows = self._rows[split]
        part = self._data.take(rows)
        return [(part.take(batch), self._example[rows[batch]].unique()) for batch in self._subject.batches(part)]

    def losses(self, split: str, trials: Sequence[Trial]) -> Tensor:
        """(trials, examples)."""
        parts = [
            torch.stack([self._loss.true_loss(outputs, examples) for outputs in self._subject._run_each(batch, trials)])
            for batch, examples in self._batches(split)
        ]
        return torch.cat(parts, dim=1)

    @cached_property
    def _unedited_and_constant(self) -> Tensor:
        """The losses (2, test examples) of the model, and of the best constant output."""
        batch, examples = self._batches("train")[0]
        constant, parts = self._loss.best_constant(self._subject.run(batch), examples), []
        for batch, examples in self._batches("test"):
            outputs = self._subject.run(batch)
            both = (outputs, constant(outputs, len(examples)))
            parts.append(torch.stack([self._loss.true_loss(one, examples) for one in both]))
        return torch.cat(parts, dim=1)

    @cached_property
    def _gap(self) -> Estimate:
        unedited, constant = self._unedited_and_constant
        return self.jackknife.mean(constant - unedited)

    def share(self, losses: Tensor) -> Estimate:
        """Of the gap, that these `losses` (test examples,) have lost."""
        lost = self.jackknife.mean(losses - self._unedited_and_constant[0])
        return self.jackknife.estimate(lost.replicates / self._gap.replicates)

    def tested(self, trials: Sequence[Trial], log: MeasurementLog) -> _Erased:
        """The first of the `trials`, beside the one of the others that does the most harm on validation examples."""
        own, *randoms = trials
        worst = randoms[int(self.losses("validation", randoms).mean(dim=1).argmax())]
        erased, at_random = self.losses("test", [own, worst])
        unedited, constant = self._unedited_and_constant
        places, name = [edit.site for edit in own], self.scan.name
        here = log.under(site=site_label(places), dimensions=own[0].change.rank)  # type: ignore[union-attr]
        every = {"unedited": unedited, "model": erased, "random": at_random, "constant": constant}
        losses = {kind: here.add("loss", self.jackknife.mean(one), name, condition=kind) for kind, one in every.items()}
        shares = [here.add("share_lost", self.share(every[kind]), name, condition=kind) for kind in ("model", "random")]
        return _Erased(places, shares[0], shares[1], self._gap, losses)


def _erased_at_one_site(erasures: _Erasures, log: MeasurementLog) -> _Erased:
    scan, judged, harms = erasures.scan, erasures.scan._readable_sites(), {}
    with progress(f"Erasing {scan.name}", len(scan.sites)) as advance:
        for site in scan.sites:
            trials, here = erasures.trials(site, CURVE_CONTROLS), log.under(variant="by site", site=site)
            tested = erasures.losses("test", trials)
            here.add("share_lost", erasures.share(tested[0]), scan.name, condition="model")
            here.add("share_lost", erasures.share(tested[1:].mean(dim=0)), scan.name, condition="random")
            if site in judged and len(judged) > 1:
                validated = erasures.losses("validation", trials)
                harms[site] = float((validated[0].mean() - validated[1:].mean()).nan_to_num(-torch.inf))
            advance(1)
    log.plot_data("judged", target=scan.name, sites=list(map(str, judged)))
    site = max(judged, key=lambda site: harms.get(site, 0))
    return erasures.tested(erasures.trials(site, RANDOM_CONTROLS), log.under(variant="chosen"))


def _erased_wherever_held(erasures: _Erasures, holders: Holders, alone: _Erased, log: MeasurementLog) -> _Erased:
    """What stands in the place of a harmless erasure at one site `alone`.

    Each eraser is fitted to the states that the earlier ones leave, as in concept scrubbing (Belrose and others, 2023).
    """
    trials: list[Trial] = [[] for _ in range(1 + RANDOM_CONTROLS)]
    own, tried = trials[0], alone.places
    for variant, least in STAGES.items():
        for place in holders.holding(least, own):
            if holders.holding(least, own, only=place):  # An erasure before it may have emptied it.
                seed = derive_seed(erasures.seed, "further place", len(own))
                erasers = _erasers(*holders.training_rows(place, own), RANDOM_CONTROLS, seed)
                for trial, eraser in zip(trials, erasers, strict=True):
                    trial.append(Intervention(place, eraser))
        if [edit.site for edit in own] in ([], tried):
            continue
        together = erasures.tested(trials, log.under(variant=variant))
        if not together.is_harmless:
            return together if least == CLEAR else alone._replace(miss=faint_obstacle(together.places))
        tried = together.places
    if left := holders.holding(FAINT, own):
        return alone._replace(miss=f"it cannot be erased from {places_words(left)}, which the outputs read")
    return alone


def _erase_target(context: Context, target: str, loss: TaskLoss, log: MeasurementLog) -> _Erased:
    erasures = _Erasures(context, target, loss)
    alone = _erased_at_one_site(erasures, log)
    try:
        if alone.is_harmless:
            return _erased_wherever_held(erasures, Holders(context, target, loss), alone, log)
    except EditMissed as miss:
        return alone._replace(miss=str(miss))
    return alone


def erase(context: Context, log: MeasurementLog, function: Loss) -> dict[str, _Erased]:
    loss = task_loss(context, function)
    with torch.no_grad():
        return {name: _erase_target(context, name, loss, log) for name in context._targets}


def needed(context: Context, target: str) -> Evidence:
    found: _Erased = context.outcome[target]
    unedited, erased, at_random, constant = (f"{estimate.value:.3g}" for estimate in found.losses.values())
    finding = (
        f"Erasing it at {site_words(site_label(found.places))} takes the loss from {unedited} to {erased}, against "
        f"{at_random} for the worst of {RANDOM_CONTROLS} random erasures and {constant} for a constant output"
    )
    quoted = dict(zip(_LOSSES, found.losses.values(), strict=True))
    evidence = Evidence([found.contrast], finding, site_label(found.places), found.obstacle, quoted=quoted)
    return if_decodable(context, target, evidence)
