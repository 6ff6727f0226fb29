"""Which steps `at` means in each of the user's calls, and the check that they were reached."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from worldprobe.errors import InputError
from worldprobe.store.activations import SiteName
from worldprobe.subjects.contract import STEPS
from worldprobe.subjects.module.axes import NAME_THE_AXES
from worldprobe.subjects.module.inputs import Inputs
from worldprobe.subjects.module.own_calls import Call
from worldprobe.subjects.module.padding import Padding, is_declared, is_ignored, possible_paddings
from worldprobe.subjects.module.rollouts import CallChain
from worldprobe.subjects.module.sighting import Sighting
from worldprobe.subjects.module.taps import Tap, watching
from worldprobe.subjects.positions import NOBODY, step_numbers, steps_among


def counted_taps(site: str, taps: Mapping[str, Tap], needs_steps: bool) -> dict[str, Tap]:
    """Returns taps that cover each call of a site once.

    Calls with steps of their own count those, and others are steps.
    """
    taps = {name: _with_steps(site, tap) if needs_steps else tap for name, tap in taps.items()}
    by_call = {name: tap for name, tap in taps.items() if name.rpartition("#")[0] in taps}
    together = {name: tap for name, tap in taps.items() if name not in by_call}
    have_steps = bool(by_call) and all(tap.layout.steps is not None for tap in by_call.values())
    return by_call if have_steps and not any(tap.info.carried for tap in together.values()) else together


def first_step(taps: Mapping[str, Tap], name: SiteName, first: int) -> int:
    """Where a site's calls differ in shape, each has a tap, and is the step of that call's number."""
    tap = taps[str(name)]
    return tap.calls.start if len(taps) > 1 and tap.layout.steps is None and len(tap.calls) == 1 else first


def _with_steps(site: str, tap: Tap) -> Tap:
    """A tensor with one axis beside its examples and its units has its steps there, as after a convolution."""
    shape = tap.info.pooling.shape
    if tap.info.stream is not None or len(shape) != 2:
        return tap
    if tap.units_axis is None:
        raise InputError(f"Nothing shows which axis of {site} holds its steps. {NAME_THE_AXES}")
    axes = range(2 if tap.layout.examples is None else 3)
    others = [axis for axis in axes if axis != tap.layout.examples]
    return replace(tap, layout=replace(tap.layout, steps=others[1 - tap.units_axis]), units=0)


class StepCount:
    """Follows the steps `at` of one `site` through the calls of a block."""

    def __init__(self, site: str, at: Sequence[int], chain: CallChain) -> None:
        self._site = site
        self._at = at
        self.chain = chain
        self._is_padding: dict[Padding, bool] = {}
        self._steps_before = 0  # In earlier calls of the same rollout.
        self._steps_seen = 0  # In the latest call.
        self._longest = 0
        self._has_prompt = False  # Whether the sequence began with a call of several steps.

    def begin(self, call: Call, found: Sighting, taps: Mapping[str, Tap]) -> None:
        self._steps_before += self._steps_seen
        self._steps_seen = 0
        if not (self.chain.goes_on(call) and found.is_one_step):
            self._require_long_enough()
            self._steps_before = 0
            self._has_prompt = not found.is_one_step
        elif min(self._at) < 0 and not self._has_prompt:
            raise InputError(f"{self._site} takes one step at each call, so its last is not known. Count `at` from 0.")
        self._wanted = self._wanted_in(call, found, taps)

    def _wanted_in(self, call: Call, found: Sighting, taps: Mapping[str, Tap]) -> Tensor:
        """Returns the steps to be changed, counted from the start of this call, with shape (1 or examples, len(at))."""
        has_the_inputs_steps = all(tap.info.stream == STEPS for tap in taps.values())
        if has_the_inputs_steps and not found.is_one_step and (real := self._real_steps(call, found)) is not None:
            chosen = [steps_among(real, at) for at in self._at]
            return torch.stack([one.int().argmax(dim=1).where(one.any(dim=1), NOBODY) for one in chosen], dim=1)
        total = _steps_in(call, found, taps) if min(self._at) < 0 and not found.is_one_step else 1
        return torch.tensor([[at + total if at < 0 else at - self._steps_before for at in self._at]])

    def chosen_among(self, steps: Tensor) -> Tensor:
        """Returns a mask (1 or examples, k) of the wanted ones among these `steps` (k,) of the running call."""
        self._steps_seen = max(self._steps_seen, int(steps[-1]) + 1)
        self._longest = max(self._longest, self._steps_before + self._steps_seen)
        return (self._wanted[:, :, None] == steps).any(dim=1)

    def end(self, call: Call, found: Sighting, output: Any) -> None:
        self.chain.note(call, output, has_site=True, keeps_state=found.keeps_state)

    def _require_long_enough(self) -> None:
        """Checks the sequence that has ended. An episode of single steps may end early."""
        if self._has_prompt and (steps := self._steps_before + self._steps_seen):
            step_numbers(self._at, steps, self._site)

    def require_reached(self) -> None:
        self._require_long_enough()
        if late := [at for at in self._at if not -self._longest <= at < self._longest]:
            raise InputError(
                f"Step {late[0]} was never reached, since the longest sequence at {self._site} ended at step "
                f"{self._longest - 1}. Calls of one step form a sequence only if each is given the state that the last "
                "returned. Otherwise open the block around the one call that is meant."
            )

    def _real_steps(self, call: Call, found: Sighting) -> Tensor | None:
        """Returns a mask (examples, steps) of the real steps, if the call has padding that the network passes over."""
        if found.main is None or {found.examples, found.steps} != {0, 1}:
            return None
        count = found.size(call).count
        steps = call.tensors[found.main].shape[found.steps or 0]
        for given in (*call.args, *call.kwargs.values()):
            if isinstance(given, PackedSequence):
                return torch.arange(steps) < pad_packed_sequence(given)[1][:, None]
        turned = {at for at, one in call.tensors.items() if found.examples and one.shape[:2] == (steps, count)}

        def turning(tensors: Inputs) -> Inputs:
            return {at: one.transpose(0, 1) if at in turned else one for at, one in tensors.items()}

        def again(changed: Inputs) -> Any:
            return call.again({at: one.to(call.tensors[at].device) for at, one in turning(changed).items()})

        inputs = {at: one.cpu() for at, one in turning(call.tensors).items() if one.shape[:1] == (count,)}
        axes = {at: 1 for at, one in inputs.items() if one.shape[1:2] == (steps,)}
        for padding in possible_paddings(inputs, steps):
            if padding not in self._is_padding:
                with call.in_private():
                    is_marked = is_declared(padding, inputs, call.network)
                    self._is_padding[padding] = is_marked or is_ignored(padding, axes, inputs, again)
            if self._is_padding[padding]:
                return padding.real(inputs, steps)
        return None


def _steps_in(call: Call, found: Sighting, taps: Mapping[str, Tap]) -> int:
    """Counts the steps of a call. That takes a pass, since a loop does not say beforehand how long it is."""
    ends = [0]

    def count(name: SiteName, states: Tensor, first: int) -> Tensor:
        ends.append(first_step(taps, name, first) + states.shape[1])
        return states

    with call.in_private(), watching(call.network, taps, found.size(call), count, reads_only=True):
        call.again()
    return max(ends)
