"""A change to one submodule's states, in the passes that the user runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from worldprobe.analysis.changes import Change
from worldprobe.core.layouts import Layout, Place, map_tensors, tensors_in
from worldprobe.core.sites import changed_rows
from worldprobe.errors import InputError, require_known
from worldprobe.subjects.borrowing import plain_attention
from worldprobe.subjects.module.recurrent import OUTPUT, VisitStep, can_unroll, state_names, unrolled
from worldprobe.subjects.module.taps import replaced
from worldprobe.subjects.passes import uncompiled

ChangeFor = Callable[[int], Change | Sequence[Change]]
"""Gives the change, once the width of the states is known."""

# The changes that are on for each recurrent module. They share one unrolling, or the last would undo the others.
_UNROLLING: dict[nn.Module, list[Callable[[int], VisitStep]]] = {}


class _ModuleEdit:
    """`at` is "all", "last" or steps. A site with no axis of steps takes one step at each call."""

    def __init__(self, site: str, change_for: ChangeFor, at: str | tuple[int, ...]) -> None:
        self._site, self._change_for, self._at = site, cache(change_for), (-1,) if at == "last" else at
        self.steps_done = 0

    def __call__(self, states: Tensor, total: int | None) -> Tensor:
        """`states` (rows, steps, ..., d) are the next of the pass's `total` steps, if that is known."""
        steps = self.steps_done + torch.arange(states.shape[1])
        self.steps_done += states.shape[1]
        if not isinstance(self._at, str):
            if total is None and min(self._at) < 0:
                raise InputError(f"{self._site} has no axis of steps, so its calls are its steps. Count `at` from 0.")
            if total is not None and (outside := [at for at in self._at if not -total <= at < total]):
                raise InputError(
                    f"There is no step {outside[0]} among the {total} of {self._site}. Choose an earlier one."
                )
            chosen = torch.isin(steps, torch.tensor([at + (total or 0) if at < 0 else at for at in self._at]))
        else:
            chosen = torch.ones(len(steps), dtype=torch.bool)
        change = self._change_for(states.shape[-1])
        if not callable(change) and len(change) != len(states):
            raise InputError(
                f"The intervention has {len(change)} rows, and {self._site} has {len(states)}. Give one each."
            )
        if not chosen.any():
            return states
        part = states[:, chosen]
        flat = part.flatten(0, -2).to(torch.promote_types(states.dtype, torch.float32))
        rows = torch.arange(len(states)).repeat_interleave(len(flat) // len(states))
        changed = changed_rows(change, flat, rows).view(part.shape).to(states)
        return states.index_copy(1, chosen.nonzero()[:, 0].to(states.device), changed)


def _edited_output(module: nn.Module, edit: _ModuleEdit, part: str, output: Any) -> Any:
    tensors = {".".join(map(str, place)): place for place in tensors_in(output)}
    part = "1" if part == "c" and isinstance(module, nn.LSTMCell) else part or next(iter(tensors), "")
    require_known("part", part, tensors, f" in the output of {type(module).__name__}")
    is_packed = isinstance(output, tuple) and isinstance(output[0], PackedSequence)
    steps_first = not is_packed and not getattr(getattr(module, "self_attn", module), "batch_first", True)
    has_channels = isinstance(module, nn.Conv1d | nn.BatchNorm1d)

    def visit(place: Place, tensor: Tensor) -> Tensor:
        if place != tensors[part]:
            return tensor
        # A feature map's units are its channels.
        channels_first = tensor.ndim > 3 or (has_channels and tensor.ndim == 3)
        states = tensor.movedim(1, -1) if channels_first else tensor
        layout = Layout(0) if tensor.ndim != 3 else Layout(1, 0) if steps_first else Layout(0, 1)
        view = layout.view(states, 0)
        changed = layout.restore(edit(view, None if layout.steps is None else edit.steps_done + view.shape[1]))
        return replaced(module, tensor, changed.movedim(-1, 1).contiguous() if channels_first else changed)

    return map_tensors(visit, output)


def _unrolled_output(rnn: nn.Module, args: tuple, kwargs: dict[str, Any], _: Any) -> Any:
    given = args[0] if args else kwargs["input"]
    steps = len(given.batch_sizes) if isinstance(given, PackedSequence) else given.shape[int(bool(rnn.batch_first))]
    visits = [begin(steps) for begin in _UNROLLING[rnn]]

    def visit(state: str, states: Tensor) -> Tensor:
        for one in visits:
            states = one(state, states)
        return states

    return unrolled(rnn, visit, *args, **kwargs)


@contextmanager
def _carried_on(rnn: nn.Module, edit: _ModuleEdit, state: str) -> Iterator[None]:
    def begin(steps: int) -> VisitStep:
        total = edit.steps_done + steps
        return lambda name, states: (
            edit(states[:, None], total if steps > 1 else None)[:, 0] if name == state else states
        )

    hook = None if rnn in _UNROLLING else rnn.register_forward_hook(_unrolled_output, with_kwargs=True, prepend=True)
    _UNROLLING.setdefault(rnn, []).append(begin)
    try:
        yield
    finally:
        _UNROLLING[rnn].remove(begin)
        if hook:
            hook.remove()
            del _UNROLLING[rnn]


@contextmanager
def intervening_in(network: nn.Module, site: Any, change_for: ChangeFor, at: str | tuple[int, ...]) -> Iterator[None]:
    name, _, part = str(site).partition(":")
    modules = dict(network.named_modules(remove_duplicate=False))
    require_known("submodule", name, modules)
    module, edit = modules[name], _ModuleEdit(str(site), change_for, at)
    if can_unroll(module):
        require_known("state", part, state_names(module), f" in {name}")
    with (
        uncompiled(),
        plain_attention(),
        network.register_forward_pre_hook(lambda *_: setattr(edit, "steps_done", 0)),
        _carried_on(module, edit, part or OUTPUT)
        if can_unroll(module)
        else module.register_forward_hook(lambda _, __, output: _edited_output(module, edit, part, output)),
    ):
        yield
