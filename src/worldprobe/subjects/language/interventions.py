"""Changing a model's states, for as long as a `with` block lasts."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from worldprobe.analysis.changes import Add, Change
from worldprobe.core.fingerprints import content_key
from worldprobe.core.sites import changed_rows, checked_positions, site_words
from worldprobe.errors import InputError, quoted
from worldprobe.store.activations import SiteName
from worldprobe.subjects.language.direct import DirectCalls
from worldprobe.subjects.language.model import LanguageModel
from worldprobe.subjects.language.parts import block_of, checked_names, locate, running_order
from worldprobe.subjects.language.requests import Edit
from worldprobe.subjects.language.tokens import Encoded, checked_spans
from worldprobe.subjects.passes import own_pass
from worldprobe.subjects.positions import Span, step_ranges

log = logging.getLogger("worldprobe")


@dataclass(eq=False)
class Active:
    """An intervention that is on. Its `change` is one for all prompts, or one for each."""

    site: SiteName
    change: Change | Sequence[Change]
    at: str | tuple[int, ...]
    spans: list[Span] | None
    has_warned: bool = False

    def require_rows(self, count: int) -> None:
        if not callable(self.change) and len(self.change) != count:
            raise InputError(f"The intervention has {len(self.change)} rows, for {count} prompts. Give one each.")
        if self.spans is not None and len(self.spans) not in (1, count):
            raise InputError(f"There are {len(self.spans)} spans and {count} prompts. Give one each.")

    def warn_if_unseen(self, text: Encoded, edited: list[range], site: SiteName, read: range) -> None:
        """A change reaches later tokens only through a block's attention, and never reaches earlier ones."""
        before_the_end = [positions for positions in edited if positions.start < read.stop]
        if running_order(self.site) > running_order(site):
            reason = f"nothing past {site_words(site)} is read. Choose an earlier layer"
        elif not before_the_end:
            reason = "only earlier tokens are read. Choose an earlier token"
        elif block_of(self.site) == block_of(site) and all(one.stop <= read.start for one in before_the_end):
            reason = "no block follows to pass it on to the tokens that are read. Choose an earlier layer"
        else:
            return
        if not self.has_warned:
            self.has_warned = True
            log.warning("The change at %s has no effect on %s: %s.", site_words(self.site), quoted(text.text), reason)

    def in_direct_call(self, calls: DirectCalls, states: Tensor) -> Tensor:
        """The changed `states` (batch, tokens, d) of a pass that the user runs."""
        if self.spans is not None:
            raise InputError("A direct call of the model has no characters. Give positions as `at`, in place of spans.")
        self.require_rows(len(states))
        if self.at == "all":
            chosen = torch.ones(states.shape[:2], dtype=torch.bool)
        elif calls.goes_on():  # These tokens come after the prompt.
            chosen = torch.full(states.shape[:2], self.at == "last")
        else:
            chosen = torch.zeros(states.shape[:2], dtype=torch.bool)
            for row, columns in enumerate(calls.prompt_columns(*states.shape[:2])):
                for positions in step_ranges(self.at, len(columns), "a prompt"):
                    chosen[row, columns[positions.start : positions.stop]] = True
        if not chosen.any():
            return states
        rows, columns = chosen.nonzero(as_tuple=True)
        precise = states[rows, columns].to(torch.promote_types(states.dtype, torch.float32))
        return states.index_put((rows, columns), changed_rows(self.change, precise, rows).to(states))


def checked_active(site: SiteName, change: Change | Sequence[Change], at: Any, spans: Sequence[Span] | None) -> Active:
    active = Active(site, change, checked_positions(at), None if spans is None else checked_spans(spans))
    if spans is not None and active.at != "all":
        raise InputError("Give token positions as `at`, or characters as `spans`, and not both.")
    return active


@contextmanager
def intervening(
    lm: LanguageModel, site: SiteName, change: Change | Sequence[Change], at: Any, spans: Sequence[Span] | None
) -> Iterator[None]:
    """Make `change` at a `site` that has been checked, in worldprobe's own passes and in direct calls of the model."""
    active = checked_active(site, change, at, spans)
    calls = DirectCalls(lm)

    def visit(_: SiteName, states: Tensor) -> Tensor:
        return states if own_pass.get() else active.in_direct_call(calls, states)

    layers = range(0) if isinstance(site, str) else range(site, site + 1)
    with calls.watching(), lm._blocks.visiting(visit, layers, locate(lm, [site])):
        lm._steering.append(active)
        try:
            yield
        finally:
            lm._steering.remove(active)


def active_edits(
    lm: LanguageModel, text: Encoded, length: int, number: int, count: int, site: SiteName, read: range
) -> tuple[Edit, ...]:
    """Returns the edits that are on, for the prompt with this `number` among `count`.

    The prompt is the first `length` tokens of `text`. A warning is given if an edit cannot reach the positions `read`
    at the `site`.
    """
    edits = []
    for active in lm._steering:
        checked_names(active.site, lm.depth, lm.name)
        active.require_rows(count)
        spans = active.spans
        edited = [text.positions(spans[number % len(spans)])] if spans else step_ranges(active.at, length, "a prompt")
        active.warn_if_unseen(text, edited, site, read)
        change = active.change if callable(active.change) else active.change[number]
        edits += [Edit(active.site, positions, change) for positions in edited]
    return tuple(edits)


def interventions_key(steering: Sequence[Active]) -> list[Any]:
    def key(change: Any) -> Any:
        # Stored captures under steering are keyed by the vector itself.
        return change.vector.tolist() if isinstance(change, Add) else content_key(change)

    return [(active.site, active.at, key(active.change)) for active in steering]
