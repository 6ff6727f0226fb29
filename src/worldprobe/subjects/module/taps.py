"""Where a site's states lie in a module's tensors, and the hooks that show them as (examples, steps, ...)."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor, nn

from worldprobe.core.layouts import Layout
from worldprobe.store.activations import SiteName
from worldprobe.subjects.contract import SiteInfo, Visit
from worldprobe.subjects.hooks import Point, Touch, hooked
from worldprobe.subjects.module.graph import Source


@dataclass(frozen=True)
class Tap:
    """The states are the tensors of some `calls` at a `source`, in the order of their steps.

    A loop that starts at the second step has an `opening`: the source and the call of the state that it starts from.
    """

    source: Source
    calls: range
    layout: Layout
    info: SiteInfo
    opening: tuple[Source, int] | None = None
    units: int | None = None  # Which axis of one step's states holds the units, where that is known.
    is_reversed: bool = False  # Whether the tensor has the last step first.
    order: Source | None = None  # In a network that sorts its batch, what gives the example in each row.

    @property
    def units_axis(self) -> int | None:
        """`units`, or else the only axis of one step's states that is longer than 1."""
        long = [axis for axis, size in enumerate(self.info.pooling.shape) if size > 1] or [0]
        return long[0] if self.units is None and len(long) == 1 else self.units

    @property
    def is_one_fused_call(self) -> bool:
        """Whether its steps are those of one call of a fused recurrent operation, in their order."""
        is_whole = len(self.calls) == 1 and self.opening is None and not self.is_reversed
        return self.source.state is not None and is_whole and self.layout == Layout(examples=0, steps=1)

    @property
    def axes(self) -> str:
        """The axes of the network's own tensor, in words."""
        rest = range(len(self.info.pooling.shape))
        words = ["units" if self.units_axis in (None, axis) else "places" for axis in rest]
        named = {self.layout.examples: "examples", self.layout.steps: "steps"}
        for axis in sorted(axis for axis in named if axis is not None):
            words.insert(axis, named[axis])
        if (merged := self.layout.merged) is not None:
            words[merged : merged + 2] = [" x ".join(words[merged : merged + 2])]
        is_loop = self.info.stream is not None and self.layout.steps is None
        return f"({', '.join(words)})" + (", once for each step" if is_loop else "")


@dataclass(frozen=True)
class PassSize:
    """The `count` of examples in one pass, and the number of `steps` in each stream of its inputs."""

    count: int
    steps: Mapping[str, int]


def _steps_spanned(mask: Tensor | None) -> range:
    """Returns the steps from the first to the last that a `mask` (examples, steps) marks in any example."""
    steps = [] if mask is None else mask.any(dim=0).nonzero()[:, 0].tolist()
    return range(steps[0], steps[-1] + 1) if steps else range(0)


def watching(
    network: nn.Module,
    taps: Mapping[str, Tap],
    size: PassSize,
    visit: Visit,
    changed: Mapping[SiteName, Tensor] | None = None,
    **options: bool,
) -> AbstractContextManager[None]:
    """Hooks the `taps` for one pass. `changed` is as in a `Batch`, and the `options` are those of `hooked`."""
    steps_done: Counter[str] = Counter()
    orders: dict[Source, Tensor] = {}

    def touch(name: str, calls: range, tensor: Tensor, call: int) -> Tensor:
        if call not in calls:
            return tensor
        tap = taps[name]
        states = tap.layout.view(tensor, size.count)
        first = calls.index(call) if calls.step < 0 else steps_done[name]
        steps_done[name] += states.shape[1]
        if tap.is_reversed:
            states = states.flip(1)
            first = size.steps[str(tap.info.stream)] - steps_done[name]
        if tap.order:
            states = states[orders[tap.order].argsort()]
        changed = visit(name, states, first)
        if changed is states:
            return tensor
        changed = changed[orders[tap.order]] if tap.order else changed
        return tap.layout.restore(changed.flip(1) if tap.is_reversed else changed)

    def keep_order(source: Source, order: Tensor, _: int) -> Tensor:
        return orders.setdefault(source, order)

    def touches() -> Iterator[tuple[Point, Touch]]:
        for order in {tap.order for tap in taps.values() if tap.order}:
            yield order.point(network), partial(keep_order, order)
        for name, tap in taps.items():
            point = tap.source.point(network)
            if changed is not None and tap.is_one_fused_call:
                point = replace(point, changed_steps=_steps_spanned(changed.get(name)))
            yield point, partial(touch, name, tap.calls)
            if tap.opening:
                source, call = tap.opening
                yield source.point(network), partial(touch, name, range(call, call + 1))

    return hooked(touches(), **options)
