"""Activation patching: a base question runs with some of its states taken from a source question."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from worldprobe.analysis.changes import ByRow, Replace
from worldprobe.machine.progress import progress
from worldprobe.store.activations import SiteName
from worldprobe.subjects.conditioned.contract import Conditioned, Query
from worldprobe.subjects.conditioned.interventions import active_edits, require_characters
from worldprobe.subjects.contract import STEPS, Batch
from worldprobe.subjects.language.pairs import align
from worldprobe.subjects.language.patching import LogitMetric, PatchedValues, Place
from worldprobe.subjects.language.tokens import Encoded
from worldprobe.subjects.positions import NOBODY, tokens_read
from worldprobe.subjects.visits import Chosen, Edits, Reading, Visits


class QuestionPair(NamedTuple):
    """The positions in its `places` count among the real steps of the sites. Every pair has as many places."""

    base: Query
    source: Query
    places: Sequence[Place]


class _Transplant(NamedTuple):
    site: int
    place: int
    steps: Tensor  # (m,), of the base.
    donors: Tensor  # (m, d)


def align_steps(
    network: Conditioned, site: SiteName, sides: Sequence[Sequence[Query]], at: Any, spans: Mapping[str, Any] | None
) -> dict[int | str, list[Place]]:
    """Does what `align` does, for the steps that the `site` has in the clean and the corrupt questions."""
    info = network.info(site)
    if spans is not None:
        require_characters(site, info)

    def steps_of(question: Query) -> Encoded:
        if info.stream == STEPS:
            return question.text
        count = int(network.batch_of([replace(question, answer=())]).masks[str(info.stream)].sum())
        return Encoded(question.text.text, tuple(range(count)), ())

    clean, corrupt = ([steps_of(question) for question in side] for side in sides)
    columns = align(clean, corrupt, at, spans)
    if "last" in columns and info.stream == STEPS and info.looks_ahead:  # Where `capture` reads.
        ends = ([tokens_read(text, "last", looks_ahead=True)[0] for text in side] for side in (clean, corrupt))
        columns["last"] = [[pair] for pair in zip(*ends, strict=True)]
    return columns


@torch.no_grad()
def patch_questions(
    network: Conditioned, pairs: Sequence[QuestionPair], sites: Sequence[SiteName], metric: LogitMetric
) -> PatchedValues:
    """The metric of each pair, with each of its places patched at each site in turn. The sites have one stream."""
    shape = len(pairs), len(sites), len(pairs[0].places)
    values = PatchedValues(torch.empty(len(pairs)), torch.empty(len(pairs)), torch.empty(shape))
    with progress("Patching", len(pairs)) as advance:
        for number, pair in enumerate(pairs):
            passes = _PairPasses(network, sites, metric, number, len(pairs))
            own, other = (sorted({step[side] for place in pair.places for step in place}) for side in (0, 1))
            values.base[number], held = passes.unpatched(pair.base, own)
            values.source[number], donors = passes.unpatched(pair.source, other)
            values.patched[number] = values.base[number]
            patches = list(_patches(pair.places, held, donors, own, other))
            for start in range(0, len(patches), network.batch_size):
                some = patches[start : start + network.batch_size]
                cells = [patch.site for patch in some], [patch.place for patch in some]
                values.patched[number][cells] = passes.patched(pair.base, some)
            advance(1)
    return values


def _patches(
    places: Sequence[Place], held: Sequence[Tensor], donors: Sequence[Tensor], own: list[int], other: list[int]
) -> Iterator[_Transplant]:
    """Yields the patches that change a state.

    For each site, `held` has the base's states at its `own` steps, and `donors` the source's at the `other` steps.
    """
    for column, place in enumerate(places):
        steps, their_steps = torch.tensor(place).T.contiguous()
        ours = torch.searchsorted(torch.tensor(own), steps)
        theirs = torch.searchsorted(torch.tensor(other), their_steps)
        for site, (before, after) in enumerate(zip(held, donors, strict=True)):
            if not torch.equal(before[ours], after[theirs]):
                yield _Transplant(site, column, steps, after[theirs])


class _PairPasses(NamedTuple):
    """The passes of the pair with this `number`, among `pairs`."""

    network: Conditioned
    sites: Sequence[SiteName]
    metric: LogitMetric
    number: int
    pairs: int

    def unpatched(self, question: Query, steps: Sequence[int]) -> tuple[Tensor, list[Tensor]]:
        """Returns the question's metric, and for each site the states (len(steps), d) at these `steps`."""
        batch = self.network.batch_of([question])
        readings = [
            Reading(self._chosen(batch, site, {0: torch.tensor(steps)}), len(steps), torch.device("cpu"))
            for site in self.sites
        ]
        return self._measured(batch, [], readings)[0], [reading.means() for reading in readings]

    def patched(self, base: Query, patches: Sequence[_Transplant]) -> Tensor:
        """Returns the metric of the `base` under each of the `patches`, with shape (len(patches),)."""
        batch = self.network.batch_of([base] * len(patches))
        edits = []
        for site in dict.fromkeys(patch.site for patch in patches):
            there = {row: patch for row, patch in enumerate(patches) if patch.site == site}
            chosen = self._chosen(batch, self.sites[site], {row: patch.steps for row, patch in there.items()})
            edits.append((chosen, ByRow(Replace, torch.cat([patch.donors for patch in there.values()]))))
        return self._measured(batch, edits, [])

    def _chosen(self, batch: Batch, site: SiteName, steps: Mapping[int, Tensor]) -> Chosen:
        """The `steps` of some of the batch's examples. Each state is a row of its own, numbered in that order."""
        info = self.network.info(site)
        taken = 0
        real = batch.masks[str(info.stream)]
        rows = torch.full(real.shape, NOBODY)
        for example, own in steps.items():
            rows[example, real[example].nonzero()[own, 0]] = torch.arange(taken, taken + len(own))
            taken += len(own)
        return Chosen(site, info, rows)

    def _measured(self, batch: Batch, edits: Edits, readings: Sequence[Reading]) -> Tensor:
        standing = active_edits(self.network, batch, [self.number] * batch.count, self.pairs)
        visits = Visits([*standing, *edits], readings)
        logits = torch.cat(self.network.answer_logits(visits.announced(batch), visits.sites, visits)).cpu()
        visits.require_complete()
        steps = torch.arange(batch.inputs[0].scored).repeat(batch.count)
        columns = slice(None) if self.metric.tokens is None else self.metric.tokens
        values = self.metric.of(logits[:, columns], torch.full_like(steps, self.number), steps)
        return values.float().view(batch.count, -1).sum(dim=1)
