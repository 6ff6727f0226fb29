"""The layers of a stack of blocks in a Hugging Face model: an encoder, a decoder or a vision tower."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from worldprobe.subjects.hooks import Point, hooked


class Layer(NamedTuple):
    """The tensor at a `point` in the `call` with this number, or with None in every call."""

    point: Point
    call: int | None = None


class Reached(Exception):
    """Ends a forward pass at the deepest layer wanted."""


def heaviest_stack(model: nn.Module) -> list[nn.Module]:
    """The list of modules that has the most weights. It is empty if the model has no list."""
    stacks = [part for part in model.modules() if isinstance(part, nn.ModuleList | nn.Sequential)]
    return list(max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()), default=()))


def layers_of(blocks: Sequence[nn.Module]) -> list[Layer]:
    """The input of the first block, and then each one's output. A block that runs again is listed again."""
    runs = Counter(blocks)
    earlier = Counter[nn.Module]()
    layers = [Layer(Point(blocks[0], before=True), 0 if runs[blocks[0]] > 1 else None)]
    for block in blocks:
        layers.append(Layer(Point(block), earlier[block] if runs[block] > 1 else None))
        earlier[block] += 1
    return layers


@contextmanager
def visiting(layers: Mapping[Any, Layer], see: Callable[[Any, Tensor], Tensor], stop_at: Any = None) -> Iterator[None]:
    """In one forward pass, `see` gets each layer's name and states, and returns the states to go on with.

    The pass and the block end once the layer named `stop_at` has been seen.
    """

    def touch(name: Any, states: Tensor, call: int) -> Tensor:
        if layers[name].call not in (None, call):
            return states
        states = see(name, states)
        if name == stop_at:
            raise Reached
        return states

    touches = [(layer.point, partial(touch, name)) for name, layer in layers.items()]
    # transformers collects `hidden_states` with hooks of its own, and LLaVA's text model reads the tower through them.
    with hooked(touches, first=True), suppress(Reached):
        yield
