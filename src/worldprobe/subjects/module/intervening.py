"""A change to one site of a module, in the calls that the user makes."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from worldprobe.analysis.changes import Change
from worldprobe.core.sites import changed_rows
from worldprobe.errors import InputError
from worldprobe.store.activations import SiteName
from worldprobe.subjects.module.axes import NAME_THE_AXES
from worldprobe.subjects.module.own_calls import Call, following_calls
from worldprobe.subjects.module.own_steps import StepCount, counted_taps, first_step
from worldprobe.subjects.module.rollouts import CallChain
from worldprobe.subjects.module.sighting import SiteFinder
from worldprobe.subjects.module.taps import Tap, watching
from worldprobe.subjects.passes import own_pass


@dataclass(frozen=True)
class GivenChange:
    """`for_width` gives the change, once the width of the states is known. `width` is its vectors', if it shows one.

    One that is `uniform` treats all units alike, so their axis need not be known.
    """

    for_width: Callable[[int], Change | Sequence[Change]]
    width: int | None
    uniform: bool


class _ModuleEdit:
    def __init__(self, finder: SiteFinder, change: GivenChange, steps: StepCount | None) -> None:
        self._finder = finder
        self._site = finder.site
        self._change = change
        self._steps = steps
        self._has_run = False

    def follow(self, call: Call) -> Generator[None, Any, None]:
        found = self._finder.find(call)
        if not found.taps:
            output = yield
            if self._steps:
                self._steps.chain.note(call, output, has_site=False)
            return
        taps = counted_taps(self._site, found.taps, needs_steps=self._steps is not None)
        if self._steps:
            self._steps.begin(call, found, taps)

        def visit(name: SiteName, states: Tensor, first: int) -> Tensor:
            steps = first_step(taps, name, first) + torch.arange(states.shape[1])
            self._has_run = True  # Not at the call's end, since a hook may stop it early.
            is_chosen = torch.ones(states.shape[:2], dtype=torch.bool)
            if self._steps:
                is_chosen &= self._steps.chosen_among(steps)
            return self._changed(taps[str(name)], states, is_chosen, found.is_assumed)

        with watching(call.network, taps, found.size(call), visit, first=True):
            output = yield
        if self._steps:
            self._steps.end(call, found, output)

    def _changed(self, tap: Tap, states: Tensor, is_chosen: Tensor, is_assumed: bool) -> Tensor:
        """Returns the `states` (examples, steps, ...), changed where `is_chosen` (examples, steps) marks them."""
        pooling = replace(tap.info.pooling, shape=tuple(states.shape[2:]) or (1,))
        units = self._units_axis(replace(tap, info=replace(tap.info, pooling=pooling)))
        change = self._change.for_width(pooling.width if units is None else pooling.shape[units])
        if not callable(change) and len(change) != len(states):
            raise InputError(
                f"The intervention has {len(change)} rows, and {self._site} has {len(states)}. Give one each."
            )
        if own_pass.get() and (self._steps or not callable(change)):
            raise InputError("worldprobe packs the texts that it runs. Give intervene the loaded model and a layer.")
        if is_assumed and (self._steps or not callable(change)):
            raise InputError(
                f"Nothing in this call shows which axis of {self._site} holds the examples. {NAME_THE_AXES}"
            )
        if not is_chosen.any():
            return states
        rows = is_chosen.nonzero()[:, 0]
        is_chosen = is_chosen.to(states.device)
        maps = states[is_chosen].reshape(-1, *pooling.shape)
        if units is None:
            changed = pooling.changed(maps, partial(changed_rows, change, rows=rows))
        else:
            places = maps.movedim(1 + units, -1)
            flat = places.flatten(0, -2).to(torch.promote_types(states.dtype, torch.float32))
            changed = changed_rows(change, flat, rows.repeat_interleave(len(flat) // len(rows)))
            changed = changed.view(places.shape).movedim(-1, 1 + units).to(states)
        return states.index_put((is_chosen,), changed.reshape(-1, *states.shape[2:]))

    def _units_axis(self, tap: Tap) -> int | None:
        """The axis of one step's states along which the change works. None if it is made for the row of a whole map."""
        pooling = tap.info.pooling
        units = tap.units_axis
        if self._change.width == pooling.width and (units is None or pooling.shape[units] != pooling.width):
            return None
        if units is None and not self._change.uniform:
            raise InputError(f"Nothing shows which axis of {self._site} holds its units. {NAME_THE_AXES}")
        return units or 0

    def require_made(self) -> None:
        if not self._has_run:
            raise InputError(
                self._finder.absence
                or f"Nothing was changed, since {self._site} never ran inside the block. Call it or the network there, "
                "and not only its `forward`, or name a site that runs."
            )
        if self._steps:
            self._steps.require_reached()


@contextmanager
def intervening_in(
    network: nn.Module, site: str, change: GivenChange, at: str | tuple[int, ...], axes: Sequence[str]
) -> Iterator[None]:
    """`at` is "all", "last" or some steps."""
    steps = None if at == "all" else StepCount(site, (-1,) if isinstance(at, str) else at, CallChain(network))
    edit = _ModuleEdit(SiteFinder(network, site, axes), change, steps)
    with following_calls(network, edit.follow):
        yield
    edit.require_made()
