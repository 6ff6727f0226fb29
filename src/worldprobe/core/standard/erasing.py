"""Is the target needed? It is erased at each site, beside random erasures of the same rank."""

from collections.abc import Sequence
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
from worldprobe.core.steps import example_numbers, sample_examples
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


class _Erased(NamedTuple):
    """At the chosen site. The shares are of the `gap` between the model's loss and a constant output's."""

    site: SiteName
    share: Estimate
    random_share: Estimate
    gap: Estimate
    losses: dict[str, Estimate]


class _Erasures:
    """Of one target, wherever it is read: at each real step if it has steps."""

    def __init__(self, context: Context, target: str, loss: TaskLoss) -> None:
        self.scan, self._subject, self._loss = context.model.scan(target), context.model.subject, loss
        self._data = context.model.read(context._dataset_of(target))
        self._example = example_numbers(self._data)
        generator, masks = generator_for(context.seed, "erasure"), self.scan._task.masks
        self._rows = {
            split: sample_examples(self._data, getattr(self._data, split), most, generator)
            for split, most in _MOST_EXAMPLES.items()
        }
        train = masks["train"].nonzero()[:, 0]
        self._fitted = train[torch.randperm(len(train), generator=generator)[:_MOST_FITTED_ROWS]]
        _, steps = self._example[self._rows["test"]].unique_consecutive(return_counts=True)
        self.jackknife = self._data._jackknife_at(self._rows["test"][steps.cumsum(0) - 1])

    def erasers(self, site: SiteName, randoms: int) -> list[Eraser]:
        """The target's, and then random ones."""
        whitening = Whitening.of(self._data.activations.take(self._fitted)[site], _LEAST_SHRINKAGE)
        eraser = whitening.concept_eraser(self.scan.target.encoded[self._fitted])
        seeds = [derive_seed(self._data.seed, "random eraser", number) for number in range(randoms)]
        return [eraser, *(whitening.random_eraser(eraser.rank, seed) for seed in seeds)]

    def _batches(self, split: str) -> list[tuple[Any, Tensor]]:
        """Each as a dataset, with the numbers of its examples."""
        rows = self._rows[split]
        part = self._data.take(rows)
        return [(part.take(batch), self._example[rows[batch]].unique()) for batch in self._subject.batches(part)]

    def losses(self, split: str, site: SiteName, erasers: Sequence[Eraser]) -> Tensor:
        """(erasers, examples)."""
        trials = [[Intervention(Site(site, "read"), eraser)] for eraser in erasers]
        parts = [
            torch.stack([self._loss.true_loss(outputs, examples) for outputs in self._subject._run_each(batch, trials)])
            for batch, examples in self._batches(split)
        ]
        return torch.cat(parts, dim=1)

    def unedited_and_constant(self) -> Tensor:
        """The losses (2, test examples) of the model, and of the best constant output."""
        batch, examples = self._batches("train")[0]
        constant, parts = self._loss.best_constant(self._subject.run(batch), examples), []
        for batch, examples in self._batches("test"):
            outputs = self._subject.run(batch)
            both = (outputs, constant(outputs, len(examples)))
            parts.append(torch.stack([self._loss.true_loss(one, examples) for one in both]))
        return torch.cat(parts, dim=1)


def _erase_target(erasures: _Erasures, log: MeasurementLog) -> _Erased:
    scan, jackknife = erasures.scan, erasures.jackknife
    unedited, constant = erasures.unedited_and_constant()
    gap, judged, harms = jackknife.mean(constant - unedited), scan._readable_sites(), {}

    def share(losses: Tensor) -> Estimate:
        return jackknife.estimate(jackknife.mean(losses - unedited).replicates / gap.replicates)

    with progress(f"Erasing {scan.name}", len(scan.sites)) as advance:
        for site in scan.sites:
            erasers, here = erasures.erasers(site, CURVE_CONTROLS), log.under(variant="by site", site=site)
            tested = erasures.losses("test", site, erasers)
            here.add("share_lost", share(tested[0]), scan.name, condition="model")
            here.add("share_lost", share(tested[1:].mean(dim=0)), scan.name, condition="random")
            if site in judged and len(judged) > 1:
                validated = erasures.losses("validation", site, erasers)
                harms[site] = float((validated[0].mean() - validated[1:].mean()).nan_to_num(-torch.inf))
            advance(1)

    site = max(judged, key=lambda site: harms.get(site, 0))
    eraser, *randoms = erasures.erasers(site, RANDOM_CONTROLS)
    worst = randoms[int(erasures.losses("validation", site, randoms).mean(dim=1).argmax())]
    erased, at_random = erasures.losses("test", site, [eraser, worst])
    here = log.under(variant="chosen", site=site, dimensions=eraser.rank)
    every = {"unedited": unedited, "model": erased, "random": at_random, "constant": constant}
    losses = {name: here.add("loss", jackknife.mean(one), scan.name, condition=name) for name, one in every.items()}
    shares = [here.add("share_lost", share(every[name]), scan.name, condition=name) for name in ("model", "random")]
    log.plot_data("judged", target=scan.name, sites=list(map(str, judged)))
    return _Erased(site, shares[0], shares[1], gap, losses)


def erase(context: Context, log: MeasurementLog, function: Loss) -> dict[str, _Erased]:
    loss = task_loss(context, function)
    with torch.no_grad():
        return {name: _erase_target(_Erasures(context, name, loss), log) for name in context._targets}


def needed(context: Context, target: str) -> Evidence:
    found: _Erased = context.outcome[target]
    unedited, erased, at_random, constant = (f"{estimate.value:.3g}" for estimate in found.losses.values())
    finding = (
        f"Erasing it at {site_words(found.site)} takes the loss from {unedited} to {erased}, against {at_random} for "
        f"the worst of {RANDOM_CONTROLS} random erasures and {constant} for a constant output"
    )
    contrast = Contrast("the worst random erasure", found.share, found.random_share, _SMALLEST_SHARE)
    obstacle = None
    if not found.gap.bounds(Contrast.tail)[0] > 0:
        obstacle = "the network is not shown to beat a constant output, so it has nothing to lose"
    elif contrast.verdict == "not supported" and min(found.share.value, found.random_share.value) > _RUINOUS_SHARE:
        obstacle = "any erasure of that rank can ruin the task, so this one shows nothing"
    quoted = dict(zip(_LOSSES, found.losses.values(), strict=True))
    return if_decodable(context, target, Evidence([contrast], finding, found.site, obstacle, quoted=quoted))
