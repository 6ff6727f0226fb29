"""A change to one site of a module, in the calls that the user makes."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from worldprobe.analysis.changes import Change
from worldprobe.core.sites import changed_rows
from worldprobe.errors import InputError
from worldprobe.store.activations import SiteName
from worldprobe.subjects.contract import STEPS
from worldprobe.subjects.module.own_calls import Call, following_calls
from worldprobe.subjects.module.padding import Padding, is_ignored, possible_paddings
from worldprobe.subjects.module.rollouts import CallChain
from worldprobe.subjects.module.sighting import Sighting, SiteFinder
from worldprobe.subjects.module.taps import Tap, watching
from worldprobe.subjects.positions import step_numbers

ChangeFor = Callable[[int], Change | Sequence[Change]]
"""Gives the change, once the width of the states is known."""

_NAME_THE_AXES = 'Name them, as in axes="steps examples units".'


class _ModuleEdit:
    """`at` is steps, or None for all. `width` is that of the change's vectors, if it shows one.

    Without `has_units` the change treats all numbers alike, so their axes need not be known.
    """

    def __init__(
        self, finder: SiteFinder, change_for: ChangeFor, width: int | None, has_units: bool, at: Sequence[int] | None
    ) -> None:
        self._finder, self._site, self._at = finder, finder.site, at
        self._change_for, self._width, self._has_units = cache(change_for), width, has_units
        self._paddings: dict[Padding, bool] = {}  # Whether the network passes over each.
        self._steps_before = 0  # In earlier calls of the same chain.
        self._longest = 0

    def follow(self, chain: CallChain, call: Call) -> Generator[None, Any, None]:
        found = self._finder.find(call)
        if not found.taps:
            output = yield
            if self._at is not None:
                chain.note(call, output, has_site=False)
            return
        taps, count, steps_seen = self._taps(found), found.count(call), [0]
        wanted = self._wanted_steps(chain, call, found, taps)

        def visit(name: SiteName, states: Tensor, first: int) -> Tensor:
            tap = taps[str(name)]
            first = tap.calls.start if len(taps) > 1 and tap.layout.steps is None and len(tap.calls) == 1 else first
            steps_seen[0] = max(steps_seen[0], first + states.shape[1])
            is_chosen = torch.ones(states.shape[:2], dtype=torch.bool)
            if wanted is not None:
                is_chosen &= (wanted[:, :, None] == first + torch.arange(states.shape[1])).any(dim=1)
            return self._changed(tap, states, is_chosen, found.is_assumed)

        with watching(call.network, taps, count, visit, first=True):
            output = yield
        if self._at is not None:
            chain.note(call, output, has_site=True, keeps_state=found.keeps_state)
            if not found.is_one_step:
                step_numbers(self._at, steps_seen[0], self._site)
        self._steps_before += steps_seen[0]
        self._longest = max(self._longest, self._steps_before)

    def _taps(self, found: Sighting) -> dict[str, Tap]:
        """A site that runs several times is changed in each call. Calls that have no steps are its steps."""
        taps = {name: tap if self._at is None else self._with_steps(tap) for name, tap in found.taps.items()}
        numbered = {name: tap for name, tap in taps.items() if any(name.startswith(f"{other}#") for other in taps)}
        whole = {name: tap for name, tap in taps.items() if name not in numbered}
        have_steps = all(tap.layout.steps is not None for tap in numbered.values())
        are_calls = any(tap.info.carried and tap.layout.steps is None for tap in whole.values())
        return numbered if numbered and (not whole or (have_steps and not are_calls)) else whole

    def _with_steps(self, tap: Tap) -> Tap:
        """A tensor with one axis beside its examples and its units has its steps there, as after a convolution."""
        if tap.info.stream is not None or len(shape := tap.info.pooling.shape) != 2:
            return tap
        if tap.units is None and 1 not in shape:
            raise InputError(f"Nothing shows which axis of {self._site} holds its steps. {_NAME_THE_AXES}")
        units = shape.index(max(shape)) if tap.units is None else tap.units
        others = [axis for axis in range(2 + (tap.layout.examples is not None)) if axis != tap.layout.examples]
        return replace(tap, layout=replace(tap.layout, steps=others[1 - units]), units=0)

    def _wanted_steps(self, chain: CallChain, call: Call, found: Sighting, taps: dict[str, Tap]) -> Tensor | None:
        """(1 or examples, k): the steps of this call that are to be changed. None for all."""
        goes_on = self._at is not None and chain.goes_on(call) and found.is_one_step
        self._steps_before = self._steps_before if goes_on else 0
        if self._at is None:
            return None
        if goes_on and min(self._at) < 0:
            raise InputError(f"{self._site} takes one step at each call, so its last is not known. Count `at` from 0.")
        if (real := self._real_steps(call, found, taps)) is not None:
            places = [
                real & (real.cumsum(dim=1) - 1 == (at if at >= 0 else real.sum(dim=1, keepdim=True) + at))
                for at in self._at
            ]
            return torch.stack([one.int().argmax(dim=1).where(one.any(dim=1), -1) for one in places], dim=1)
        total = 0 if min(self._at) >= 0 else 1 if found.is_one_step else _steps_in(call, found, taps)
        return torch.tensor([[at + total if at < 0 else at - self._steps_before for at in self._at]])

    def _real_steps(self, call: Call, found: Sighting, taps: dict[str, Tap]) -> Tensor | None:
        """(examples, steps), if the call's arguments have padding that the network passes over."""
        if found.main is None or found.examples is None or any(tap.info.stream != STEPS for tap in taps.values()):
            return None
        count, steps = found.count(call), call.tensors[found.main].shape[found.steps or 0]
        for packed in (one for one in (*call.args, *call.kwargs.values()) if isinstance(one, PackedSequence)):
            return torch.arange(steps) < nn.utils.rnn.pad_packed_sequence(packed)[1][:, None]
        turned = {at for at, one in call.tensors.items() if found.examples and one.shape[:2] == (steps, count)}
        inputs = {at: (one.transpose(0, 1) if at in turned else one).cpu() for at, one in call.tensors.items()}
        inputs = {at: one for at, one in inputs.items() if one.shape[:1] == (count,)}

        def again(changed: Any) -> Any:
            own = {at: one.to(call.tensors[at].device) for at, one in changed.items()}
            return call.again({at: one.transpose(0, 1) if at in turned else one for at, one in own.items()})

        for padding in possible_paddings(inputs, steps) if found.main in inputs and found.steps in (0, 1) else ():
            if padding not in self._paddings:
                axes = {at: 1 for at, one in inputs.items() if one.shape[1:2] == (steps,)}
                with call.in_private():
                    is_named = padding == Padding((1, "attention_mask"), "flags")
                    self._paddings[padding] = is_named or is_ignored(padding, axes, inputs, again)
            if self._paddings[padding]:
                return padding.real(inputs, steps)
        return None

    def _changed(self, tap: Tap, states: Tensor, is_chosen: Tensor, is_assumed: bool) -> Tensor:
        """Of `states` (examples, steps, ...), at those that `is_chosen` (examples, steps) marks."""
        shape = tuple(states.shape[2:]) or (1,)
        pooling = replace(tap.info.pooling, shape=shape)
        units = tap.units if len(shape) > 1 else 0
        if units is None and (
            len(long := [axis for axis, size in enumerate(shape) if size > 1]) == 1 or not self._has_units
        ):
            units = long[-1] if long else 0
        is_whole_row = self._width == pooling.width and (units is None or self._width != shape[units])
        if units is None and not is_whole_row:
            raise InputError(f"Nothing shows which axis of {self._site} holds its units. {_NAME_THE_AXES}")
        change = self._change_for(pooling.width if units is None or is_whole_row else shape[units])
        if not callable(change) and len(change) != len(states):
            raise InputError(
                f"The intervention has {len(change)} rows, and {self._site} has {len(states)}. Give one each."
            )
        if is_assumed and (self._at is not None or not callable(change)):
            raise InputError(
                f"Nothing in this call shows which axis of {self._site} holds the examples. {_NAME_THE_AXES}"
            )
        if not is_chosen.any():
            return states
        rows, is_chosen = is_chosen.nonzero()[:, 0], is_chosen.to(states.device)
        maps = states[is_chosen].reshape(-1, *shape)
        if units is None or is_whole_row:
            changed = pooling.changed(maps, partial(changed_rows, change, rows=rows))
        else:
            places = maps.movedim(1 + units, -1)
            flat = places.flatten(0, -2).to(torch.promote_types(states.dtype, torch.float32))
            changed = changed_rows(change, flat, rows.repeat_interleave(len(flat) // len(rows)))
            changed = changed.view(places.shape).movedim(-1, 1 + units).to(states)
        return states.index_put((is_chosen,), changed.reshape(-1, *states.shape[2:]))

    def require_made(self) -> None:
        if self._finder.absence and not self._longest:
            raise InputError(self._finder.absence)
        if not self._longest:
            raise InputError(
                f"Nothing was changed, since {self._site} never ran inside the block. Call the network there, and "
                "not its `forward` directly, or name a site that runs."
            )
        if late := [at for at in self._at or () if not -self._longest <= at < self._longest]:
            raise InputError(
                f"Step {late[0]} was never changed, since no sequence at {self._site} had more than {self._longest} "
                "steps. Calls of one step form a sequence only if each is given the state that the last returned. "
                "Otherwise open the block around the one call that is to be changed."
            )


def _steps_in(call: Call, found: Sighting, taps: dict[str, Tap]) -> int:
    """It takes a pass, since a loop does not say beforehand how long it is."""
    ends = [
        len(taps)
        if len(taps) > 1 and all(tap.info.stream is None and tap.layout.steps is None for tap in taps.values())
        else 0
    ]

    def count(_: SiteName, states: Tensor, first: int) -> Tensor:
        ends.append(first + states.shape[1])
        return states

    with call.in_private(), torch.no_grad(), watching(call.network, taps, found.count(call), count, reads_only=True):
        call.again()
    return max(ends)


@contextmanager
def intervening_in(
    network: nn.Module,
    site: Any,
    change_for: ChangeFor,
    at: str | tuple[int, ...],
    *,
    width: int | None,
    has_units: bool,
    axes: Sequence[str],
) -> Iterator[None]:
    steps = None if at == "all" else (-1,) if isinstance(at, str) else at
    edit = _ModuleEdit(SiteFinder(network, str(site), axes), change_for, width, has_units, steps)
    with following_calls(network, partial(edit.follow, CallChain(network))):
        yield
    edit.require_made()
