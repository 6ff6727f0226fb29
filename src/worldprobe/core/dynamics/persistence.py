"""Is the target persistent? It gets a donor's value at one step, the donor's later inputs follow, and so should the
outputs.

The donor shares the other targets, so its later truth is the right one. A *fit* is how much better some outputs fit
that truth than unrelated examples'. Over the later half of the horizon,

    share carried = (fit after the edit - fit with no edit) / (fit of the donor's own outputs - fit with no edit).
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from worldprobe.analysis.changes import Add, ByRow, Replace
from worldprobe.analysis.jackknife import Estimate, Jackknife
from worldprobe.analysis.seeds import generator_for
from worldprobe.core.causal.edits import Editor, TargetEdit
from worldprobe.core.causal.holders import Holder
from worldprobe.core.causal.own_part import OwnPart, slopes
from worldprobe.core.causal.search import EditSearch, EditTrial, why_control_hides
from worldprobe.core.causal.trial import CausalTest
from worldprobe.core.claims import Contrast, Evidence
from worldprobe.core.context import Context
from worldprobe.core.dataset import Dataset
from worldprobe.core.dynamics.histories import Histories, SplicedRows, Unsuited
from worldprobe.core.dynamics.pairing import Pairing, Partners
from worldprobe.core.log import MeasurementLog
from worldprobe.core.sites import Intervention, Site, site_words
from worldprobe.core.steps import evenly
from worldprobe.core.subject import Subject
from worldprobe.core.subspace import RANDOM_CONTROLS
from worldprobe.errors import listed
from worldprobe.store.activations import SiteName

LEAST_CARRIED = 0.5
_MOST_PAIRS = {"validation": 100, "test": 400}
_UNRELATED = 3
_MOST_PUSHED_SITES = 4
_MOST_NAMED_SITES = 3
# As shares of the donor's own fit: a history that hardly matters, and the least that is then at stake.
_HARDLY = 0.1
_LEAST_STAKE = 0.25
# The target's own directions are the finer edit. They are judged if they carry this much on validation examples.
_ENOUGH = 0.8
_NO_STAKE = "even with no splice, the outputs do not clearly fit their own truth better than another example's"


class _Donations(NamedTuple):
    """No example receives twice or gives twice. Each has some `unrelated` rows (m, several) at its step."""

    splices: SplicedRows
    unrelated: Tensor

    @classmethod
    def among(cls, histories: Histories, pairs: Partners, target: str, most: int) -> "_Donations":
        splices = pairs.splices
        labels = histories.values[target].labels
        splices = splices.take(labels[splices.earlier] != labels[splices.later])
        generator = generator_for(histories.data.seed, "donors")
        recipients, donors = (histories.example[rows].tolist() for rows in splices)
        kept: dict[int, int] = {}
        have_given = set()
        for pair in torch.randperm(len(donors), generator=generator).tolist():
            if len(kept) < most and recipients[pair] not in kept and donors[pair] not in have_given:
                kept[recipients[pair]] = pair
                have_given.add(donors[pair])
        splices = splices.take(torch.tensor([kept[recipient] for recipient in sorted(kept)]))
        # Each draw that is greatest among the rows of the right step names one of them.
        is_at_step = histories.step[splices.later, None] == histories.step[pairs.rows]
        is_other = (pairs.rows != splices.earlier[:, None]) & (pairs.rows != splices.later[:, None])
        draws = torch.rand(_UNRELATED, *is_at_step.shape, generator=generator) + 2 * is_at_step + is_other
        return cls(splices, pairs.rows[draws.argmax(dim=2).T])


def _kept_by_the_world(histories: Histories, target: str) -> float:
    """The share of the `target`'s variance at the later steps that its value at the splice explains linearly."""
    values = histories.values[target]
    shares = []
    for step in histories.cuts:
        if len(rows := histories.following(histories.rows_at(step, "train"), histories.horizon)) > 1:
            now, later = (one - one.mean(dim=0) for one in map(values.of, (rows[:, 0], rows[:, histories.late])))
            explained = now.double() @ slopes(now, later.flatten(1))
            shares.append(float((explained.square().sum() / later.square().sum()).nan_to_num(0)))
    return sum(shares) / max(len(shares), 1)


class _Carrying:
    """The `EditKind` whose effect is the gain in fit at the later steps. Its "losses" are fits (1 + horizon, n)."""

    metric = "share_carried"
    control_words = "the best random edit"
    may_lower_the_loss = False
    is_made_at_one_step = False

    def __init__(self, pairing: Pairing, part: OwnPart) -> None:
        self.histories = pairing.histories
        self._part = part
        pairing.require_no_clock(part.name)
        self.cases: dict[str, _Donations] = {}
        for split, most in _MOST_PAIRS.items():
            if (pairs := pairing.unlike(part.name, split)) is None:
                shared = f" and share {listed(rivals)}" if (rivals := pairing.rivals(part.name)) else ""
                raise Unsuited(f"{split} examples that differ in {part.name} at one step{shared}, and too few do")
            self.cases[split] = _Donations.among(self.histories, pairs, part.name, most)
        self.jackknife = self.histories.jackknife(*self.cases["test"].splices)
        self.baselines = {split: self._baselines(split) for split in self.cases}
        unedited, own = self.baselines["validation"]
        if not own.any():
            raise Unsuited(f"a loss that depends on {part.name} at each step, since otherwise no output can follow it")
        # Outputs that fade as they go on fit best at first, and that is then the measure of a full fit.
        first = slice(self.histories.first_output, self.histories.first_output + 1)
        self._best_steps = max((self.histories.late, first), key=lambda steps: float(own[steps].nanmean()))
        # The share of that fit which the later outputs owe to the history.
        self.remembered = float(self.effects(own, unedited).nanmean() / own[self._best_steps].nanmean())
        splices = self.cases["validation"].splices
        if self.remembered < _HARDLY:
            pairing.require_not_given_away(splices, part.name)
        # What a network has failed to keep is at stake too. That is no more than the world keeps, or the probe misses.
        unread = 1 - self.histories.share_read_later(splices.unspliced, part.name)
        lost = min(unread, _kept_by_the_world(self.histories, part.name))
        self._least_stake = max(lost, _LEAST_STAKE) if self.remembered < _HARDLY else lost

    @property
    def has_forgotten(self) -> bool:
        return self.remembered < self._least_stake

    @property
    def steps_at_stake(self) -> slice:
        """The steps by whose unspliced fit the share is measured. After forgetting, the later ones may fit nothing."""
        return self._best_steps if self.has_forgotten else self.histories.late

    def fits(self, split: str, edits: Callable[[Tensor], Sequence[Intervention]], is_spliced: bool = True) -> Tensor:
        """Returns the fits (1 + horizon, n) under the interventions that `edits` gives for each batch (b,) of cases."""
        splices = self.cases[split].splices if is_spliced else self.cases[split].splices.unspliced
        batches = self.histories.batches(len(splices.later))
        return torch.cat(
            [self.losses(self.histories.run(splices.take(one), edits(one)), split, one) for one in batches], dim=1
        )

    def _baselines(self, split: str) -> Tensor:
        """Returns the fits (2, 1 + horizon, n) after the splice with no edit, and of the donor's own outputs."""
        return torch.stack([self.fits(split, lambda _: (), is_spliced) for is_spliced in (True, False)])

    def examples(self, split: str) -> Tensor:
        return self._part.example[self.cases[split].splices.earlier]

    def rows(self, part: OwnPart, split: str) -> Tensor:
        return self.cases[split].splices.earlier

    def changes(self, part: OwnPart, rows: Tensor, split: str, cases: Tensor) -> Tensor:
        return part.values[self.cases[split].splices.later[cases]] - part.values[rows]

    def losses(self, outputs: Any, split: str, cases: Tensor) -> Tensor:
        splices, unrelated = self.cases[split]
        return self.histories.preferences(outputs, splices.later[cases], unrelated[cases], self._part.name)

    def effects(self, edited: Tensor, unedited: Tensor) -> Tensor:
        return (edited - unedited)[self.histories.late].mean(dim=0)

    def stakes(self, part: OwnPart, split: str) -> Tensor:
        unedited, own = self.baselines[split]
        if self.has_forgotten:
            return self._least_stake * own[self.steps_at_stake].mean(dim=0)
        return self.effects(own, unedited)


class _GoingOn(Subject):
    """The model as the causal test sees it here: each row goes on with the inputs after its donor's row."""

    def __init__(self, kind: _Carrying) -> None:
        self._histories = kind.histories
        self._donors = torch.zeros(len(self._histories.data), dtype=torch.long)
        for splices, _ in kind.cases.values():
            self._donors[splices.earlier] = splices.later

    def batches(self, dataset: Dataset) -> Sequence[Tensor]:
        return self._histories.batches(len(dataset))

    def run(self, dataset: Dataset, interventions: Sequence[Intervention] = ()) -> Any:
        rows = self._histories.data._places_of(dataset)
        return self._histories.run(SplicedRows(rows, self._donors[rows]), interventions)


class _OwnDirections(CausalTest):
    """The causal test's push along the target's own directions, at one or more of the `sites`."""

    def __init__(self, context: Context, part: OwnPart, kind: _Carrying, sites: Sequence[SiteName]) -> None:
        super().__init__(context, part, kind)
        self._editor = Editor(_GoingOn(kind), kind)
        spread = evenly(torch.arange(len(sites)), _MOST_PUSHED_SITES)
        self.holders = [Holder(context.model, part, sites[place]) for place in spread]
        self.edit: TargetEdit = self._chosen(self.holders)
        self.site = self.edit.site
        self.words = f"A swap of rank {self.edit.rank} at {self.edit.words}"

    def strongest_control(self) -> int:
        return self._search.strongest_control(self.edit)

    def fits(self, split: str, controls: Sequence[int] = ()) -> Tensor:
        """Returns the fits (1 + len(controls), 1 + horizon, n) after the edit, and after each of these `controls`."""
        return self._editor.losses(self.edit, split, controls)[1:]


class _WholeState:
    """The donor's whole state at the `sites`. A control moves each state as far, as two unrelated states differ."""

    def __init__(self, kind: _Carrying, sites: Sequence[SiteName]) -> None:
        self._kind = kind
        self._sites = sites
        names = list(map(site_words, sites))
        self.site = listed(names) if len(names) <= _MOST_NAMED_SITES else f"{len(names)} sites from {names[0]} on"
        self.words = f"A swap of the whole state of {self.site}"

    @cached_property
    def _states(self) -> dict[str, list[dict[SiteName, Tensor]]]:
        """For each split, the states (n, d) of the recipients and of the donors."""
        read = partial(self._kind.histories.held_at, sites=self._sites)
        return {split: list(map(read, cases.splices)) for split, cases in self._kind.cases.items()}

    def _edits(self, split: str, control: int | None, cases: Tensor) -> list[Intervention]:
        own, donors = self._states[split]
        if control is None:
            return [Intervention(Site(site, "read"), ByRow(Replace, donors[site][cases])) for site in self._sites]
        generator = generator_for(self._kind.histories.data.seed, "whole-state control", control)
        one, other = torch.randint(len(self._kind.cases[split].unrelated), (2, len(cases)), generator=generator)
        edits = []
        for site in self._sites:
            size = (donors[site] - own[site])[cases].norm(dim=1, keepdim=True)
            direction = torch.nn.functional.normalize(donors[site][one] - donors[site][other])
            edits.append(Intervention(Site(site, "read"), ByRow(Add, size * direction)))
        return edits

    def strongest_control(self) -> int:
        unedited = self._kind.baselines["validation"][0]

        def effects(trials: Sequence[EditTrial[str]], cases: Tensor) -> dict[EditTrial[str], Tensor]:
            fits = (self._kind.fits("validation", partial(self._edits, "validation", one.control)) for one in trials)
            return {trial: self._kind.effects(one, unedited)[cases] for trial, one in zip(trials, fits, strict=True)}

        return EditSearch(effects, torch.ones(unedited.shape[1], dtype=torch.bool)).strongest_control(self.site)

    def fits(self, split: str, controls: Sequence[int] = ()) -> Tensor:
        """Returns the fits (1 + len(controls), 1 + horizon, n) after the swap, and after each of these `controls`."""
        return torch.stack([self._kind.fits(split, partial(self._edits, split, one)) for one in (None, *controls)])


def _ratio(jackknife: Jackknife, above: Tensor, below: Tensor) -> Estimate:
    """Estimates the mean of `above` (n,) over the mean of `below` (n,)."""
    means = [jackknife.mean(one.nan_to_num(0, 0, 0)).replicates for one in (above, below)]
    return jackknife.estimate((means[0] / means[1]).nan_to_num(0, 0, 0))


def _why_it_shows_nothing(kind: _Carrying, edited: Tensor, has_failed: bool) -> str | None:
    """An obstacle to the verdict, if there is one, from the test cases' fits (1 + horizon, n) after the edit."""
    unedited, own = kind.baselines["test"]
    if not all(fits.isfinite().all() for fits in (edited, unedited, own)):
        return "the loss is inf or NaN after some of the splices. Mend the loss"
    if not kind.jackknife.mean(own[kind.steps_at_stake].mean(dim=0)).bounds(Contrast.tail)[0] > 0:
        return _NO_STAKE
    # The first outputs after the edit show whether it has taken hold at all.
    first = kind.histories.first_output
    at_once = _ratio(kind.jackknife, (edited - unedited)[first], (own - unedited)[first]).value
    if has_failed and at_once < LEAST_CARRIED:
        return f"even the first outputs after the edit move only {at_once:z.0%} of the way, so it may have missed"
    return None


def persistence(context: Context, pairing: Pairing, target: str, log: MeasurementLog) -> Evidence:
    histories = pairing.histories
    part = OwnPart(histories.data, target, {name: values.target for name, values in histories.values.items()})
    kind = _Carrying(pairing, part)
    sites = histories.sites_to_edit(target)
    pushed = _OwnDirections(context, part, kind, sites)
    whole = _WholeState(kind, sites)
    chosen = pushed if pushed.merit(pushed.edit) >= _ENOUGH else whole
    edited, at_random = chosen.fits("test", [chosen.strongest_control()])
    unedited, own = kind.baselines["test"]

    fits = {("model", "chosen"): edited, ("random", "chosen"): at_random}
    fits |= {} if chosen is pushed else {("model", "own directions"): pushed.fits("test")[0]}
    for (condition, variant), curve in (fits | {("unedited", "chosen"): unedited}).items():
        for horizon in range(histories.first_output, len(curve)):
            fit = _ratio(kind.jackknife, curve[horizon], own[horizon])
            log.add("donor_fit", fit, target, condition=condition, variant=variant, horizon=horizon)
    share, random_share, *finer = (
        log.add(
            kind.metric,
            _ratio(kind.jackknife, kind.effects(curve, unedited), kind.stakes(part, "test")),
            target,
            condition=condition,
            variant=variant,
            site=chosen.site if variant == "chosen" else pushed.site,
        )
        for (condition, variant), curve in fits.items()
    )
    contrasts = [
        Contrast(kind.control_words, share, random_share, LEAST_CARRIED),
        Contrast("the splice with no edit", share, 0, LEAST_CARRIED),
    ]
    has_failed = any(contrast.verdict == "not supported" for contrast in contrasts)
    obstacle = _why_it_shows_nothing(kind, edited, has_failed) or why_control_hides(contrasts[0])
    if obstacle == _NO_STAKE:
        # A share of a stake that may be 0 can be any number, so none is given.
        finding = f"{chosen.words} was made at one step"
        return Evidence(contrasts, finding, chosen.site, obstacle, random_controls=RANDOM_CONTROLS, has_stake=False)
    sentences = [
        f"{chosen.words}, made at one step, takes the outputs {share.value:z.0%} of the way to the donor's truth "
        f"{pairing.late_words}, against {random_share.value:z.0%} for the best of {RANDOM_CONTROLS} random edits of "
        "that size",
    ]
    if rivals := pairing.rivals(target):
        sentences.append(f"The donor has the same {listed(rivals)}")
    if finer:
        sentences.append(f"A swap of only the directions of {target} gives {finer[0].value:z.0%}")
    if kind.has_forgotten:
        sentences.append(
            f"By then all earlier steps together give the outputs only {kind.remembered:z.0%} of a full fit"
        )
    elif has_failed and not obstacle:
        sentences.append("The later outputs do depend on the earlier steps, so the network works that out afresh")
    if has_failed and not obstacle:
        sentences.append(pairing.caveat)
    quoted = {"its own directions alone": finer[0]} if finer else {}
    finding = ". ".join(sentences)
    return Evidence(contrasts, finding, chosen.site, obstacle, quoted=quoted, random_controls=RANDOM_CONTROLS)
