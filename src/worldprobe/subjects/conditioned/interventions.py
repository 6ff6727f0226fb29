"""The interventions that are on, as edits to a batch of questions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from worldprobe.analysis.changes import Change
from worldprobe.core.sites import changed_states
from worldprobe.errors import InputError
from worldprobe.store.activations import SiteName
from worldprobe.subjects.conditioned.contract import Conditioned
from worldprobe.subjects.contract import STEPS, Batch, SiteInfo
from worldprobe.subjects.hooks import hooked
from worldprobe.subjects.language.interventions import Active, checked_active
from worldprobe.subjects.language.tokens import Encoded
from worldprobe.subjects.passes import own_pass
from worldprobe.subjects.positions import NOBODY, Span, step_ranges, tokens_read
from worldprobe.subjects.visits import Chosen, Edits


@contextmanager
def intervening(
    network: Conditioned, site: SiteName, change: Change | Sequence[Change], at: Any, spans: Sequence[Span] | None
) -> Iterator[None]:
    """Make `change` at a `site` that has been checked, in worldprobe's own passes and in direct calls of the model."""
    active = checked_active(site, change, at, spans)
    info = network.info(site)
    if spans is not None:
        require_characters(site, info)

    def in_direct_call(states: Tensor, _: int) -> Tensor:
        # The hooks go before transformers' own, and so run from the innermost block out. The last makes all changes.
        there = [one for one in network.active if one.site == site]
        if own_pass.get() or active is not there[0]:
            return states
        rows = states.flatten(0, -2).float()
        for one in there:
            if info.part_of is not None or one.at != "all" or one.spans is not None or not callable(one.change):
                raise InputError(
                    f"A direct call of the model does not tell which of its states the change at {site} is for. Use "
                    "worldprobe's capture, generate or score inside the block."
                )
            rows = changed_states(one.change, rows)
        return rows.to(states).view(states.shape)

    with hooked([(network.point(site if info.part_of is None else info.part_of), in_direct_call)], first=True):
        network.active.append(active)
        try:
            yield
        finally:
            network.active.remove(active)


def require_characters(site: SiteName, info: SiteInfo) -> None:
    if info.stream != STEPS:
        raise InputError(
            f"The steps of {site} are {info.stream}, which no span of the text covers. Give positions as `at`."
        )


def active_edits(network: Conditioned, batch: Batch, numbers: Sequence[int], count: int) -> Edits:
    """Returns the edits that are on, for a batch whose rows are the prompts with these `numbers` among `count`."""
    prompts = network.batch_of([replace(question, answer=()) for question in batch.inputs])
    edits = []
    for active in network.active:
        active.require_rows(count)
        info = network.info(active.site)
        real = batch.masks[str(info.stream)]
        lengths = prompts.masks[str(info.stream)].sum(dim=1).tolist()
        rows = torch.full(real.shape, NOBODY)
        for row, number in enumerate(numbers):
            columns = real[row].nonzero()[:, 0]
            for steps in _steps_of(active, info, batch.inputs[row].text, lengths[row], number):
                rows[row, columns[steps.start : steps.stop]] = number
        edits.append((Chosen(active.site, info, rows), active.change))
    return edits


def _steps_of(active: Active, info: SiteInfo, text: Encoded, length: int, number: int) -> list[range]:
    """Returns the steps that are edited. They count among the site's real steps, of which the prompt has `length`."""
    if active.spans:
        return [text.positions(active.spans[number % len(active.spans)])]
    if active.at == "last" and info.stream == STEPS and info.looks_ahead:
        return [tokens_read(text, "last", looks_ahead=True)]  # Where `capture` reads, before the closing token.
    return step_ranges(active.at, length, "a prompt" if info.stream == STEPS else str(info.stream))
