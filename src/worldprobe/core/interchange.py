"""Interchange interventions: part of one example's state is swapped for a donor's, and the outputs should follow.

A swap that merely ruins the state also brings a confident network's loss closer to any donor's truth. So the outputs
are held against the donor's truth and against an unrelated example's, and only the difference counts.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from worldprobe.analysis.changes import ByRow, Replace, Swap
from worldprobe.analysis.jackknife import Estimate, Jackknife
from worldprobe.analysis.seeds import generator_for
from worldprobe.core.causal.own_part import OwnPart, state_slopes
from worldprobe.core.context import Condition, observations_of
from worldprobe.core.dataset import jackknife_at
from worldprobe.core.scan import task_of
from worldprobe.core.sites import Intervention, Site
from worldprobe.core.steps import Steps, example_numbers, last_steps
from worldprobe.core.subject import Resume, states_or_miss
from worldprobe.core.task_loss import TaskLoss
from worldprobe.errors import InputError
from worldprobe.store.activations import SiteName

MOST_PAIRS = {"train": 2_000, "validation": 400, "test": 1_000}
# In training any of them is the donor. Otherwise the first is, and the others are unrelated examples.
_DONORS = 8
_SHORTFALL = 0.02


class _Pairs(NamedTuple):
    """Row numbers of the recipients, one to an example, and of their `donors` from other examples at that step."""

    rows: Tensor  # (m,)
    donors: Tensor  # (m, several)


class _DonorRings:
    """The `rows` (m,) of each `step` (n,) stand in a ring, in the order given. A row's donors are those that follow it.

    A place is an index into `rows`, which are sorted by step. `sizes` (m,) has the size of each place's ring.
    """

    def __init__(self, rows: Tensor, step: Tensor) -> None:
        self.rows = rows[step[rows].argsort(stable=True)]
        _, ring, sizes = step[self.rows].unique_consecutive(return_inverse=True, return_counts=True)
        self.sizes = sizes[ring]
        self._starts = (sizes.cumsum(0) - sizes)[ring]

    def pairs_at(self, places: Tensor) -> _Pairs:
        """The rows at these `places` (b,) with their donors. Each must be in a ring of three or more."""
        start = self._starts[places, None]
        size = self.sizes[places, None]
        seat = places[:, None] - start
        # The first donor is one seat ahead. A small ring repeats its other seats, but never that one or the row's own.
        ahead = torch.cat([torch.ones_like(size), 2 + torch.arange(_DONORS - 1) % (size - 2)], dim=1)
        return _Pairs(self.rows[places], self.rows[start + (seat + ahead) % size])


def _one_of_each(labels: Tensor, generator: torch.Generator) -> Tensor:
    """For each distinct one of the `labels` (m,), from the least up, the index of a random entry that has it."""
    shuffled = torch.randperm(len(labels), generator=generator)
    by_label = shuffled[labels[shuffled].argsort(stable=True)]
    _, counts = labels[by_label].unique_consecutive(return_counts=True)
    return by_label[counts.cumsum(0) - 1]


class SwapLosses(NamedTuple):
    """Each pair's loss (m,) against its `own` truth, its `donor`'s, an `unrelated` example's, and a `typical` one."""

    own: Tensor
    donor: Tensor
    unrelated: Tensor
    typical: Tensor

    @property
    def preference(self) -> Tensor:
        return self.typical - self.donor

    @property
    def own_preference(self) -> Tensor:
        return (self.donor + self.typical) / 2 - self.own


class Interchange:
    """Swaps of one target, in the model or its twin. The seed fixes the pairs, so both get the same.

    With the target's own `part`, a donor's state is first moved to where it would lie if it had the recipient's rivals.
    """

    def __init__(self, condition: Condition, target: str, loss: TaskLoss, part: OwnPart | None = None) -> None:
        self._part = part
        self.scan = condition.scan(target)
        self.subject = condition.subject
        self.data = observations_of(condition, target)
        self._target = target
        self._loss = loss
        self._example = example_numbers(self.data)
        self._is_per_step = isinstance(self.data.inputs, Steps)
        self._step = self.data.inputs.step if self._is_per_step else torch.zeros_like(self._example)
        self.pairs = {split: self._draw(split) for split in MOST_PAIRS}
        self._donors: dict[tuple[str, SiteName], Tensor] = {}
        self._unedited: dict[str, SwapLosses] = {}
        self._resumed: dict[SiteName, Resume] = {}

    def in_another(self, condition: Condition) -> "Interchange":
        """Returns the same swaps in another `condition`, such as a twin."""
        return Interchange(condition, self._target, self._loss, self._part)

    def _draw(self, split: str) -> _Pairs:
        """Draws one row from each of some examples of the `split`, in the examples' order, and gives it its donors."""
        generator = generator_for(self.data.seed, f"{split} pairs")
        usable = task_of(self.scan).masks[split]
        rows = (usable if self._part is None else usable & self._part.known).nonzero()[:, 0]
        rings = _DonorRings(rows[torch.randperm(len(rows), generator=generator)], self._step)
        example = self._example[rings.rows]
        may_receive = rings.sizes >= 3  # It takes a recipient, a donor and an unrelated example.
        if self._is_per_step and not self._loss.has_steps and self._loss.mask is not None:
            # Such a loss cannot score one step alone, and only a swap at the last leaves the others as they were.
            may_receive &= self._step[rings.rows] == last_steps(self._loss.mask)[example]
        candidates = may_receive.nonzero()[:, 0]
        if not len(candidates):
            raise InputError(f"No three {split} examples share a step, so none can be swapped. Give more examples.")
        recipients = candidates[_one_of_each(example[candidates], generator)]
        drawn = torch.randperm(len(recipients), generator=generator)[: MOST_PAIRS[split]]
        return rings.pairs_at(recipients[drawn.sort().values])

    def _donor_states(self, split: str, site: SiteName) -> Tensor:
        """The donors' states (m, several, d), on the network's device. Outside training each pair has one donor."""
        if (split, site) not in self._donors:
            rows, places = self.pairs[split].donors[:, : _DONORS if split == "train" else 1].unique(return_inverse=True)
            states = self._states(rows, site)[places]
            if self._part is not None and self._part.rival_names:
                differences = self._part.rivals[self.pairs[split].rows, None] - self._part.rivals[rows[places]]
                states = states + differences.to(states) @ self._slopes_of_rivals(self._part, site)
            self._donors[split, site] = states
        return self._donors[split, site]

    def _slopes_of_rivals(self, part: OwnPart, site: SiteName) -> Tensor:
        """The slopes (j, d) with which the states move with the rivals, while the target stays as it is."""
        rows = self.pairs["train"].rows
        columns = torch.cat([part.rivals[rows], part.target_curves[rows]], dim=1)
        return state_slopes(columns, self._states(rows, site))[: part.rivals.shape[1]]

    def _states(self, rows: Tensor, site: SiteName) -> Tensor:
        """The states (len(rows), d) at this `site`. A carried state that was not scanned is read afresh."""
        if site in self.data.activations.sites:
            return self.data.activations.take(rows)[site].to(self.subject.device)
        part = self.data.take(rows)
        batches = self.subject.batches(part)
        states = [states_or_miss(self.subject, part.take(batch), [site])[site] for batch in batches]
        return torch.cat(states)[torch.cat(list(batches)).argsort()]

    def _losses_against(self, outputs: Any, rows: Tensor, sources: Tensor) -> Iterator[Tensor]:
        """Yields the loss (b,) of the `rows` (b,) if the target were as in each of the `sources` (several, b)."""
        examples = self._example[rows]
        name = self._target
        truth = self._loss.truth_of(examples)
        place = (torch.arange(len(rows)), self._step[rows]) if self._is_per_step else slice(None)
        values = self._loss.values_of(name)
        given_by = self._example[sources]
        for theirs in values[given_by, self._step[sources]] if self._is_per_step else values[given_by]:
            truth[name][place] = theirs
            losses = self._loss(outputs, examples, truth)
            has_steps = self._is_per_step and losses.ndim == 2
            yield losses[place] if has_steps else self._loss.for_each_example(losses, examples)

    def losses_of(self, outputs: Any, split: str, pairs: Tensor) -> SwapLosses:
        """Returns the losses of the `outputs` for these `pairs` (b,) of the `split`."""
        rows, donors = (one[pairs] for one in self.pairs[split])
        own, donor, *others = self._losses_against(outputs, rows, torch.cat([rows[None], donors.T]))
        return SwapLosses(own, donor, others[0], torch.stack(others).mean(dim=0))

    def _losses_after(self, split: str, trials: Callable[[Tensor], Sequence[list[Intervention]]]) -> list[SwapLosses]:
        """Returns the losses after each of the sets of interventions that `trials` gives for some pairs (b,)."""
        part = self.data.take(self.pairs[split].rows)
        found = []
        batches = self.subject.batches(part)
        for batch in batches:
            every = self.subject._run_each(part.take(batch), trials(batch))
            found.append(torch.stack([torch.stack(self.losses_of(outputs, split, batch)) for outputs in every]))
        return [SwapLosses(*one) for one in torch.cat(found, dim=2)[:, :, torch.cat(list(batches)).argsort()]]

    def losses(self, split: str, site: SiteName, bases: Sequence[Tensor]) -> list[SwapLosses]:
        """Returns the losses after a swap at `site` within each of the `bases` (d, r)."""
        donors = self._donor_states(split, site)[:, 0]
        place = Site(site, "read")
        return self._losses_after(
            split, lambda pairs: [[Intervention(place, Swap(one.to(donors), donors[pairs]))] for one in bases]
        )

    def whole_site_losses(self, split: str, site: SiteName) -> SwapLosses:
        """Returns the losses after the donors' whole states are put in at `site`."""
        donors = self._donor_states(split, site)[:, 0]
        place = Site(site, "read")
        return self._losses_after(split, lambda pairs: [[Intervention(place, ByRow(Replace, donors[pairs]))]])[0]

    def unedited(self, split: str) -> SwapLosses:
        if split not in self._unedited:
            self._unedited[split] = self._losses_after(split, lambda _: [[]])[0]
        return self._unedited[split]

    @property
    def moves_the_loss(self) -> bool:
        own, *others = self.unedited("validation")
        return not all(torch.allclose(own, other, atol=0, equal_nan=True) for other in others)

    def merits(self, site: SiteName, bases: Sequence[Tensor]) -> list[float]:
        """How far each swap lowers the loss against the donors' truth, on the validation pairs."""
        before = self.unedited("validation").donor
        lowered = [(before - one.donor).mean() for one in self.losses("validation", site, bases)]
        return torch.stack(lowered).nan_to_num(-torch.inf).tolist()

    def validation_share(self, losses: SwapLosses) -> float:
        """How much of the way to the donors' outputs a swap has gone, on the validation pairs."""
        before = self.unedited("validation")
        share = (losses.preference - before.preference).nanmean() / before.own_preference.nanmean().abs()
        return float(share.nan_to_num(0, 0, 0))

    @cached_property
    def attainable_loss(self) -> float:
        """A mean loss against the donors' truth at which a swap is as good as the donors' own inputs.

        It is the unedited loss against the own truth, at the low end of its interval, plus a fiftieth of the way that
        a swap has to go. Those are measured on the validation pairs.
        """
        own, donor, *_ = self.unedited("validation")
        return float(own.mean() - 2 * own.std() / len(own) ** 0.5 + _SHORTFALL * (donor - own).mean())

    def training_loss(self, site: SiteName) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """The mean loss against the donors' truth, of a basis (d, r), training pairs (b,) and a donor for each."""
        rows, donors = self.pairs["train"]
        states = self._donor_states("train", site)
        if site not in self._resumed:  # All ranks share what comes before the site. One site's is kept at a time.
            self._resumed = {site: self.subject._resumed(self.data.take(rows), Site(site, "read"))}
        resume = self._resumed[site]

        def loss(basis: Tensor, pairs: Tensor, donor: Tensor) -> Tensor:
            outputs = resume(pairs, Swap(basis.to(states), states[pairs, donor]))
            return next(self._losses_against(outputs, rows[pairs], donors[pairs, donor][None])).mean()

        return loss

    @cached_property
    def jackknife(self) -> Jackknife:
        """The jackknife over the test pairs. A pair is left out with its own cluster, and with its donor's."""
        rows, donors = self.pairs["test"]
        return Jackknife(jackknife_at(self.data, rows).kept * jackknife_at(self.data, donors[:, 0]).kept)

    @cached_property
    def full_move(self) -> Estimate:
        """How much better the unedited outputs fit their own truth than another example's."""
        return self.jackknife.mean(self.unedited("test").own_preference)

    @cached_property
    def best_donor_preference(self) -> Estimate:
        """The donor preference of a perfect swap. It is a half under a loss that always prefers the smaller truth."""
        before = self.unedited("test")
        return self._rate_below(before.own, before.unrelated)

    def scores(self, losses: SwapLosses) -> dict[str, Estimate]:
        """Returns the scores of a swap with these `losses` on the test pairs, by metric."""
        moved = self.jackknife.mean(losses.preference - self.unedited("test").preference)
        return {
            "share_followed": self.jackknife.estimate(moved.replicates / self.full_move.replicates),
            "donor_preference": self._rate_below(losses.donor, losses.unrelated),
            "interchange_accuracy": self._rate_below(losses.donor, losses.own),
            "loss": self.jackknife.mean(losses.donor),
        }

    def _rate_below(self, one: Tensor, other: Tensor) -> Estimate:
        """The share of pairs in which `one` loss (m,) is below the `other`, among those in which the two differ."""
        return self.jackknife.only(one != other).rate(one < other)
