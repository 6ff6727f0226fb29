"""Finding the examples and the steps among the arguments of a user's own call."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from worldprobe.core.layouts import Place
from worldprobe.subjects.contract import STEPS
from worldprobe.subjects.module.axes import example_layouts
from worldprobe.subjects.module.candidates import Candidate
from worldprobe.subjects.module.flow import reach
from worldprobe.subjects.module.graph import Graph, Source, TensorNode
from worldprobe.subjects.module.own_calls import Call
from worldprobe.subjects.module.trials import (
    Recording,
    StepTrials,
    TrialPasses,
    along,
    difference,
    if_it_runs,
    is_confined,
    record,
    with_other_values,
)


class CallTrials:
    """Passes with other values in the `main` argument, the first that the site is computed from.

    Its axis of `examples` is the first along which the network keeps the entries apart.
    """

    def __init__(self, call: Call, graph: Graph, meant: Sequence[Candidate], outputs: Sequence[Source]) -> None:
        self.call = call
        self._outputs = outputs
        self._sources = [
            *outputs,
            *(one.source for one in meant),
            *(one.opening.source for one in meant if one.opening),
        ]
        self._orders = {count: graph.orders(count) for one in call.tensors.values() for count in one.shape[:2]}
        self._sources += [order for orders in self._orders.values() for order in orders]
        self._site = meant[0].source
        self._base = self._recorded({})
        feeding = set(reach(meant[0].nodes[-1:], lambda node: node.parents))
        places = [at for at, tensor in call.tensors.items() if tensor.ndim and graph.inputs.get(at) in feeding]
        places = places or [at for at, tensor in call.tensors.items() if tensor.ndim]
        self.main = max(places, key=lambda at: call.tensors[at].ndim > 1, default=None)
        self.examples: int | None = None
        self.steps: int | None = None
        self.is_assumed = False
        self.trials = TrialPasses(1, self._base, self._base, 0)
        if self.main is not None:
            self._measure(self.main, _units_of(call.tensors[self.main], graph.inputs.get(self.main)))

    def _recorded(self, changes: dict[Place, Tensor]) -> Recording:
        return record(self.call.network, filter(None, self._sources), partial(self.call.again, changes))

    def _with_others(self, main: Place, axis: int, chosen: Tensor) -> Recording | None:
        given = self.call.tensors[main]
        return if_it_runs(lambda: self._recorded({main: with_other_values(given, along(given, (axis,), chosen))}))

    def _measure(self, main: Place, units: int | None) -> None:
        given = self.call.tensors[main]
        axes = [axis for axis in range(given.ndim) if axis != units]
        apart = ((axis, trials) for axis in axes[:2] if axis < 2 and (trials := self._apart_along(main, axis)))
        self.examples, self.trials = next(apart, (None, self.trials))
        if self.call.module is not self.call.network and given.ndim == 3 and min(given.shape[:2]) > 1:
            takes_steps_first = any(getattr(one, "batch_first", True) is False for one in self.call.network.modules())
            self.is_assumed = takes_steps_first and self.examples == 0 and next(apart, None) is not None
        self.steps = next((axis for axis in axes if axis != self.examples), None)
        if self.steps is not None and (length := given.shape[self.steps]) > 1:
            stream = StepTrials(STEPS, torch.ones(self.trials.count, length, dtype=torch.bool))
            is_later = torch.arange(length) >= stream.middle
            later, earlier = (self._with_others(main, self.steps, chosen) for chosen in (is_later, ~is_later))
            self.trials.streams.append(replace(stream, later=later, earlier=earlier, may_be_rows=given.ndim == 4))

    def _apart_along(self, main: Place, axis: int) -> TrialPasses | None:
        count = self.call.tensors[main].shape[axis]
        if count == 1:
            return self.trials if self._may_be_one_example(main, axis) else None
        # A causal network keeps its last step apart too, and a network that sorts leaves some rows in their places.
        orders = [self._base[order][0].cpu() for order in self._orders[count]]
        moved = [int(row) for order in orders[:1] for row in (order != torch.arange(count)).nonzero()]
        changed = moved[0] if moved else (count - 1) // 2
        other = self._with_others(main, axis, torch.arange(count) == changed)
        rows = [changed, *(int(order.argsort()[changed]) for order in orders)]
        if other is None or not _are_apart(self._base, other, [self._site, *self._outputs], count, rows):
            return None
        return TrialPasses(count, self._base, other, changed, orders=self._orders[count])

    def _may_be_one_example(self, main: Place, axis: int) -> bool:
        """Whether an `axis` of length 1 holds the examples. It is doubled for a trial, in which two steps would mix.

        The `main` argument is doubled alone, or else with all other arguments that have one entry there.
        """
        tensors = self.call.tensors
        for places in ([main], [at for at, one in tensors.items() if one.shape[axis : axis + 1] == (1,)]):
            doubled = {at: torch.cat([tensors[at]] * 2, dim=axis) for at in places}
            changed = with_other_values(doubled[main], along(doubled[main], (axis,), torch.tensor([True, False])))
            base, other = (if_it_runs(partial(self._recorded, one)) for one in (doubled, doubled | {main: changed}))
            if base is not None and other is not None:
                return _are_apart(base, other, [self._site, *self._outputs], 2, [0])
        return axis == 1 or tensors[main].ndim < 3 or self._apart_along(main, 1) is None


def _units_of(given: Tensor, node: TensorNode | None) -> int | None:
    """Returns the axis of an argument's units: the one that a layer has read so, or else the last of three or more."""
    # The trace has seen a packed sequence as its flat data, whose axes are not the argument's.
    if node is not None and len(node.shape) == given.ndim and node.units is not None:
        return node.units
    return given.ndim - 1 if given.is_floating_point() and given.ndim > 2 else None


def _are_apart(base: Recording, other: Recording, sources: Sequence[Source], count: int, rows: list[int]) -> bool:
    """Whether the site, the first of the `sources`, and each output that has rows moved in one of the `rows`."""
    allowed = [torch.arange(count)[:, None] == row for row in rows]
    for source in (one for one in sources if one in base):
        before = base[source][-1]
        after = other.get(source, [torch.empty(0)])[-1]
        layouts = list(example_layouts(before, count)) if before.shape == after.shape else []
        changes = (one.view(difference(before, after), count).reshape(count, -1) for one in layouts)
        if (layouts or source == sources[0]) and not any(
            is_confined(change, row) for change in changes for row in allowed
        ):
            return False
    return True
