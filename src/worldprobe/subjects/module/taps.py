"""Hooks that read or change a network's states at its sites."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from worldprobe.core.layouts import Layout, Place, map_tensors
from worldprobe.subjects.module.recurrent import OUTPUT, unrolled
from worldprobe.subjects.pooling import Pooling


@dataclass(frozen=True)
class Tap:
    """Where a site's states lie: at a `place` in the output of a submodule's `call`.

    With no `call`, each call goes on from the steps of the one before, as a cell in a loop does.
    """

    name: str
    module: str
    place: Place
    call: int | None
    layout: Layout
    pooling: Pooling
    has_steps: bool
    looks_ahead: bool = False  # Whether a step's states depend on later inputs.
    state: str | None = None  # Of a recurrent module that can be run step by step.


VisitTap = Callable[[Tap, Tensor, int], Tensor]
"""Sees a tap's states (examples, steps, ...) and the first step's number, and returns the states to go on with."""


def replaced(module: nn.Module, output: Tensor, changed: Tensor) -> Tensor:
    """Whoever calls a module that works in place may ignore what it returns, so there the `output` itself changes."""
    works_in_place = getattr(module, "inplace", False) and "Dropout" not in type(module).__name__
    return output.copy_(changed) if works_in_place and not output.requires_grad else changed


class _Hook:
    """For one submodule, during one pass."""

    def __init__(self, taps: Sequence[Tap], count: int, visit: VisitTap, is_editing: bool) -> None:
        self._taps, self._count, self._visit = taps, count, visit
        self._states = {tap.state: tap for tap in taps if tap.state is not None}
        # Its own kernel is faster, and serves where only the output is read.
        self._unrolls = bool(self._states) and (is_editing or set(self._states) != {OUTPUT})
        self._calls = 0
        self._steps_done: dict[str, int] = defaultdict(int)

    def __call__(self, module: Any, args: tuple, kwargs: dict[str, Any], output: Any) -> Any:
        due = {tap.place: tap for tap in self._taps if tap.call in (None, self._calls)}
        self._calls += 1
        if self._unrolls:
            output = unrolled(module, self._visit_step, *args, **kwargs)
            due = {place: tap for place, tap in due.items() if tap.state is None}

        def visit(place: Place, tensor: Tensor) -> Tensor:
            if place not in due:
                return tensor
            view = due[place].layout.view(tensor, self._count)
            if (changed := self._visited(due[place], view)) is view:
                return tensor
            return replaced(module, tensor, due[place].layout.restore(changed))

        return map_tensors(visit, output) if due else output

    def _visited(self, tap: Tap, view: Tensor) -> Tensor:
        first = self._steps_done[tap.name]
        self._steps_done[tap.name] += view.shape[1]
        return self._visit(tap, view, first)

    def _visit_step(self, state: str, states: Tensor) -> Tensor:
        tap = self._states.get(state)
        is_due = tap is not None and tap.call in (None, self._calls - 1)
        return self._visited(tap, states[:, None])[:, 0] if tap and is_due else states


@contextmanager
def watching(network: nn.Module, taps: Sequence[Tap], count: int, visit: VisitTap, is_editing: bool) -> Iterator[None]:
    """For one pass of `count` examples."""
    with ExitStack() as hooks:
        for name in dict.fromkeys(tap.module for tap in taps):
            hook = _Hook([tap for tap in taps if tap.module == name], count, visit, is_editing)
            hooks.enter_context(network.get_submodule(name).register_forward_hook(hook, with_kwargs=True))
        yield
