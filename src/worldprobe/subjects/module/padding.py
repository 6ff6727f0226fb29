"""Which steps of the inputs are padding. The inputs suggest where it lies, and the network's outputs confirm it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from worldprobe.core.dataset import rows_of
from worldprobe.core.layouts import nearly_equal, tensors_in
from worldprobe.subjects.module.inputs import Inputs, input_words
from worldprobe.subjects.module.trials import along, difference, if_it_runs, with_other_values


@dataclass(frozen=True)
class Padding:
    """The input of this `name` has `flags` that equal `value` at padding, the `lengths`, or `value` as a `filler`."""

    name: Any
    kind: Literal["flags", "lengths", "filler"]
    value: float = 0

    def real(self, inputs: Inputs, steps: int) -> Tensor:
        """Returns a mask (n, steps) that is False at padding."""
        given = inputs[self.name]
        if self.kind == "lengths":
            return torch.arange(steps) < given.reshape(-1, 1)
        return (given != self.value).reshape(len(given), steps, -1).any(dim=2)

    def __str__(self) -> str:
        name = input_words(self.name)
        return f"past the lengths in {name}" if self.kind == "lengths" else f"where {name} is {self.value:g}"


def possible_paddings(inputs: Inputs, steps: int) -> Iterator[Padding]:
    """Yields the paddings that leave each example one run of real steps at its start or end, likeliest first."""
    stepped = {name: part for name, part in inputs.items() if part.shape[1:2] == (steps,)}
    for name, part in inputs.items():
        if part.numel() == len(part) and (part == part.long()).all() and part.min() >= 1 and part.max() <= steps:
            yield from _if_sound(Padding(name, "lengths"), inputs, steps)
    for name, part in stepped.items():
        if part.numel() == len(part) * steps and len(inputs) > 1 and len(values := part.unique()) == 2:
            for value in values:
                yield from _if_sound(Padding(name, "flags", float(value)), inputs, steps)
    for name, part in stepped.items():
        commonest = part[:, -1].flatten().float().mode().values
        yield from _if_sound(Padding(name, "filler", float(commonest)), inputs, steps)


def _if_sound(padding: Padding, inputs: Inputs, steps: int) -> list[Padding]:
    real = padding.real(inputs, steps)
    changes = real.int().diff(dim=1)
    is_one_sided = bool((changes <= 0).all() or (changes >= 0).all())
    return [padding] if is_one_sided and real.any(dim=1).all() and not real.all() else []


def is_declared(padding: Padding, inputs: Inputs, network: nn.Module) -> bool:
    """An `attention_mask` and an embedding's `padding_idx` mark padding, whether or not the network needs them to."""
    if padding.kind == "flags":
        return padding.value == 0 and padding.name in ("attention_mask", (1, "attention_mask"))
    are_tokens = padding.kind == "filler" and not inputs[padding.name].is_floating_point()
    return are_tokens and any(getattr(part, "padding_idx", None) == padding.value for part in network.modules())


def is_ignored(padding: Padding, axes: Mapping[Any, int], inputs: Inputs, call: Callable[[Inputs], Any]) -> bool:
    """Whether the network passes over that padding, in a few `inputs` that have their steps along those `axes`."""
    name, axis = next(iter(axes.items()))
    real = padding.real(inputs, inputs[name].shape[axis])
    example = int(real.sum(dim=1).argmin())
    if real[example].all():
        return False
    if padding.kind == "filler":
        alone = rows_of(inputs, [example, example])
        own = real[example]
        return _may_be_cut_off(own, axes, alone, call) or _is_masked_inside(padding, own, axes, alone, call)
    edge = int(real[example].int().diff().nonzero()[0])
    inside, outside = (edge, edge + 1) if real[example, 0] else (edge + 1, edge)
    base = tensors_in(call(inputs))

    def reaches_further(step: int) -> bool:
        """Whether a change to that step's inputs moves an output that is not of that step."""
        chosen = torch.zeros_like(real).index_put((torch.tensor(example), torch.tensor(step)), torch.tensor(True))
        changed = {
            name: with_other_values(inputs[name], along(inputs[name], (0, axis), chosen))
            for name, axis in axes.items()
            if name != padding.name
        }
        outputs = tensors_in(if_it_runs(lambda: call({**inputs, **changed})))
        same = [place for place, tensor in base.items() if place in outputs and outputs[place].shape == tensor.shape]
        # On an axis of examples, this example's number may happen to be the step's.
        alike = int(example == step and len(real) <= real.shape[1])
        return any(_lies_beyond(difference(base[place], outputs[place]), step, real.shape[1], alike) for place in same)

    # A network that forgets would pass over any step, so the last real one must count.
    return not reaches_further(outside) and (reaches_further(inside) or _has_steps(base, real))


def _has_steps(outputs: Mapping[Any, Tensor], real: Tensor) -> bool:
    return all({real.shape[1], int(real.sum(dim=1).max())} & set(tensor.shape) for tensor in outputs.values())


def _lies_beyond(change: Tensor, step: int, steps: int, alike: int) -> bool:
    """Whether no axis confines the `change` to that `step`, but for so many that only look `alike`."""
    places = change.nonzero()
    axes = [axis for axis, size in enumerate(change.shape) if step < size <= steps]
    return bool(len(places)) and sum(bool((places[:, axis] == step).all()) for axis in axes) <= alike


def _may_be_cut_off(real: Tensor, axes: Mapping[Any, int], inputs: Inputs, call: Callable[[Inputs], Any]) -> bool:
    """Whether the outputs that have no steps stay when the filler is cut off. To change it would make a step real."""
    cut = {name: inputs[name].index_select(axis, real.nonzero()[:, 0]) for name, axis in axes.items()}
    whole, short = (tensors_in(if_it_runs(partial(call, given))) for given in (inputs, {**inputs, **cut}))
    same = [place for place, tensor in whole.items() if place in short and short[place].shape == tensor.shape]
    return bool(same) and all(nearly_equal(whole[place], short[place]) for place in same)


def _is_masked_inside(
    padding: Padding, real: Tensor, axes: Mapping[Any, int], inputs: Inputs, call: Callable[[Inputs], Any]
) -> bool:
    """Whether other tokens in those places would move the real steps' outputs, and cutting the places off does not."""
    tokens = inputs[padding.name]
    kept = real.nonzero()[:, 0]
    if tokens.is_floating_point():
        return False
    cut = {name: inputs[name].index_select(axis, kept) for name, axis in axes.items()}
    filled = {padding.name: tokens.where(along(tokens, (1,), real), tokens[:, kept[-1:]])}
    whole = tensors_in(call(inputs))
    short, others = (tensors_in(if_it_runs(partial(call, {**inputs, **changes}))) for changes in (cut, filled))
    for place in whole.keys() & short.keys() & others.keys():
        sizes = enumerate(zip(whole[place].shape, short[place].shape, strict=False))
        for axis in (axis for axis, pair in sizes if pair == (len(real), len(kept))):
            ours, theirs = (one[place].index_select(axis, kept.to(one[place].device)) for one in (whole, others))
            return bool(difference(ours, theirs).norm() > 10 * (ours.float() - short[place].float()).norm())
    return False
