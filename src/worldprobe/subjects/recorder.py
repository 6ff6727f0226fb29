"""Collecting the states at the sites of any PyTorch module."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from worldprobe.core.sites import checked_positions
from worldprobe.errors import InputError, as_list, require_known
from worldprobe.machine.default_device import cpu_by_default
from worldprobe.store.activations import SiteName
from worldprobe.subjects.hooks import whole_outputs
from worldprobe.subjects.module.axes import checked_axes
from worldprobe.subjects.module.choice import MOST_CALLS
from worldprobe.subjects.module.own_calls import Call, following_calls
from worldprobe.subjects.module.own_steps import StepCount, counted_taps
from worldprobe.subjects.module.rollouts import CallChain
from worldprobe.subjects.module.sighting import SiteFinder
from worldprobe.subjects.module.taps import Tap, watching
from worldprobe.subjects.passes import own_pass

_POOLS = ("flatten", "mean", "last", "channels")


def _pooled(output: Tensor, pool: str, mask: Any, channels_last: bool) -> Tensor:
    """`mask` (rows, tokens) is 0 at padding."""
    if pool == "flatten" or output.ndim <= 2:
        return output
    if pool == "channels":
        return (output.movedim(-1, 1) if channels_last else output).flatten(2).mean(dim=2)
    if not isinstance(mask, Tensor) or mask.shape != output.shape[:2]:
        return output.mean(dim=1) if pool == "mean" else output[:, -1]
    kept = zip(output, mask.to(output.device, torch.bool), strict=True)
    return torch.stack([row[real].mean(dim=0) if pool == "mean" else row[real][-1] for row, real in kept])


@cpu_by_default
class Recorder(Mapping[str, Tensor]):
    """Inside `with`, each call of `module` adds rows. `recorder[name]` is then float32 (rows, d), on the CPU.

    `names` are sites, as for `examine`. A site's examples are its rows, and `pool` reduces the other axes: "flatten";
    "mean" or "last" over the next one, as for tokens; "channels", the mean over all but the channels, as for images;
    or a function. That gets a submodule's whole output, or any other site's states (examples, steps, ...). "mean" and
    "last" leave out the padding that the keyword `attention_mask` marks. With `at`, a row is the state at that
    one step, which `intervene` would change. `axes` is as for `intervene`.

    Examples:
        >>> with wp.Recorder(net, ["1"]) as recorder:
        ...     outputs = net(X)
        >>> recorder["1"].shape
        torch.Size([400, 32])
    """

    def __init__(
        self,
        module: nn.Module,
        names: Iterable[str] | str,
        pool: str | Callable[[Any], Tensor] | None = "flatten",
        *,
        at: int | None = None,
        axes: str | None = None,
    ) -> None:
        words = () if axes is None else checked_axes(axes)
        self._finders = {name: SiteFinder(module, name, words) for name in map(str, as_list(names))}
        self._rows: dict[str, list[Tensor]] = {name: [] for name in self._finders}
        self._pool: str | Callable[[Any], Tensor] = "flatten" if pool is None else pool
        if not callable(self._pool):
            require_known("pool", self._pool, _POOLS)
        steps = None if at is None else checked_positions(at)
        if steps is not None and (isinstance(steps, str) or len(steps) > 1 or self._pool != "flatten"):
            raise InputError("`at` is the number of one step. Give it in place of `pool`.")
        self._steps = {name: StepCount(name, steps, CallChain(module)) for name in self._rows if steps}
        self._module = module
        self._hooks = ExitStack()
        self._skipped: set[str] = set()
        self._saw_own_pass = False

    def __enter__(self) -> Self:
        self._hooks.enter_context(following_calls(self._module, self._follow))
        return self

    def __exit__(self, *_: object) -> None:
        self._hooks.close()

    def _follow(self, call: Call) -> Generator[None, Any, None]:
        if own_pass.get():
            self._saw_own_pass = True
            return
        pieces: dict[str, dict[int, Tensor]] = defaultdict(dict)
        pooled_whole: set[str] = set()

        def keep_whole(name: str, pool: Callable[[Any], Tensor], output: Any) -> None:
            if name in pooled_whole:
                raise InputError(
                    f"{name} runs twice in one pass, so it has no one output. Give a `pool` that is no function."
                )
            pooled_whole.add(name)
            self._add(name, pool(output))

        def keep(site: SiteName, states: Tensor, first: int) -> Tensor:
            name = str(site)
            if steps := self._steps.get(name):
                is_chosen = steps.chosen_among(first + torch.arange(states.shape[1])).expand(states.shape[:2])
                for example, step in is_chosen.nonzero().tolist():
                    pieces[name][example] = states[example, step].detach().clone()
            else:
                pieces[name][first] = states.detach().clone()  # A later step may work in place.
            return states

        taps: dict[str, Tap] = {}
        sightings = {}
        with ExitStack() as stack:
            for name, finder in self._finders.items():
                if callable(self._pool) and finder.module is not None and not {":", "#"} & set(name):
                    stack.enter_context(whole_outputs(finder.module, partial(keep_whole, name, self._pool)))
                elif (found := finder.find(call)).taps:
                    sightings[name] = found
                    every = counted_taps(name, found.taps, needs_steps=True) if self._steps else found.taps
                    own = {name: _the_tap(name, every)}
                    if self._steps:
                        self._steps[name].begin(call, found, own)
                    stack.enter_context(
                        watching(self._module, own, found.size(call), keep, first=True, reads_only=True)
                    )
                    taps |= own
            output = yield
        for name, steps in self._steps.items():
            if name in sightings:
                steps.end(call, sightings[name], output)
                self._add_step(name, pieces[name], sightings[name].size(call).count, taps[name])
            else:
                steps.chain.note(call, output, has_site=False)
        for name, parts in pieces.items() if not self._steps else ():
            states = torch.cat([parts[first] for first in sorted(parts)], dim=1)
            self._add(name, self._of_states(states, taps[name], call.kwargs.get("attention_mask")))
        if call.module is self._module:
            self._skipped.update(name for name in self._rows if name not in pieces and name not in pooled_whole)

    def _add_step(self, name: str, states: Mapping[int, Tensor], count: int, tap: Tap) -> None:
        """Adds each example's `states` at the step that is wanted. A rollout has none in its other calls."""
        if 0 < len(states) < count:
            raise InputError(f"Some examples do not have that step at {name}. Give an earlier `at`, or a negative one.")
        if states:
            maps = torch.stack([states[example] for example in sorted(states)])
            self._add(name, replace(tap.info.pooling, shape=tuple(maps.shape[1:]) or (1,)).rows(maps))

    def _of_states(self, states: Tensor, tap: Tap, mask: Any) -> Any:
        if not isinstance(self._pool, str):
            return self._pool(states if tap.info.stream else states[:, 0])
        layout = tap.layout
        if layout.merged == 0 or (layout.examples is None and len(tap.calls) == 1):
            return _pooled(layout.restore(states).float(), self._pool, None, False)  # Its rows are its own first axis.
        if layout.steps is not None and tap.source.state is None and len(tap.calls) == 1:
            is_after_examples = layout.examples is not None and layout.steps > layout.examples
            # The examples move to the front, which pushes back an axis of steps that stood before them.
            steps_axis = layout.steps if is_after_examples else layout.steps + 1
            states = replace(layout, examples=0, steps=steps_axis, merged=None).restore(states)
        elif tap.info.stream is None:
            states = states[:, 0]
        return _pooled(states.float(), self._pool, mask, tap.info.pooling.channels_last and tap.info.stream is None)

    def _add(self, name: str, output: Any) -> None:
        if not isinstance(output, Tensor) or not output.ndim:
            raise InputError(f"{name} gives no tensor of rows. Give pool a function that makes one of its output.")
        # A copy, since a view would keep its whole batch alive.
        rows = output.detach().reshape(len(output), -1).to("cpu", torch.float32, copy=True)
        if (earlier := self._rows[name]) and earlier[0].shape[1] != rows.shape[1]:
            raise InputError(
                f"{name} gave {earlier[0].shape[1]} features and now gives {rows.shape[1]}. "
                "Choose a pool that removes the axis that varies."
            )
        earlier.append(rows)

    def __getitem__(self, name: str) -> Tensor:
        name = str(name)  # The members of a Sequential may be given by their numbers.
        if self._saw_own_pass:
            raise InputError(
                "worldprobe ran the model inside this Recorder's block, and it packs and reorders its texts, so the "
                "rows would not match them. Use what capture returns, or call the model yourself inside the block."
            )
        if self._rows[name] and name in self._skipped:
            raise InputError(f"{name} did not run in every pass, so its rows would not match the inputs. Name another.")
        if name in self._steps and not self._finders[name].absence:
            self._steps[name].require_reached()
        if not self._rows[name]:
            raise InputError(
                self._finders[name].absence
                or f"{name} has not run. Call the module inside the `with` block, or name a part that it calls."
            )
        if len(self._rows[name]) > 1:
            self._rows[name] = [torch.cat(self._rows[name])]
        return self._rows[name][0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)


def _the_tap(name: str, taps: Mapping[str, Tap]) -> Tap:
    """Several calls make one row only if they are the steps of a loop."""
    tap, *others = taps.values()
    if others and not (tap.info.carried and len(others) > MOST_CALLS):
        raise InputError(
            f"{name} runs twice in one pass, so its rows would not match the inputs. Name one call, as in {name}#2."
        )
    return tap
