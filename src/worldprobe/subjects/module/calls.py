"""Calling a user's network."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from worldprobe.subjects.borrowing import repeatable
from worldprobe.subjects.module.inputs import Inputs, filled


@dataclass(frozen=True)
class Caller:
    """Gives a `network` its inputs, in the user's `form`. Those that are `turned` get their first two axes swapped.

    Those `on_cpu` stay there, wherever the network is.
    """

    network: nn.Module
    form: Any
    turned: frozenset[Any] = frozenset()
    on_cpu: frozenset[Any] = frozenset()

    @property
    def like(self) -> Tensor:
        """A tensor with the network's device and precision."""
        held = chain(self.network.parameters(), self.network.buffers())
        return next((tensor for tensor in held if tensor.is_floating_point()), torch.empty(0))

    def __call__(self, inputs: Inputs, seed: int = 0) -> Any:
        return self.on_prepared(self.prepared(inputs), seed)

    def prepared(self, inputs: Inputs) -> dict[Any, Tensor]:
        """Returns the inputs as the network takes them. They are copies, since it may work in place."""
        like = self.like
        prepared = {}
        for name, part in inputs.items():
            device = "cpu" if name in self.on_cpu else like.device
            part = part.to(like.dtype if part.is_floating_point() else part.dtype).to(device, copy=True)
            prepared[name] = part.transpose(0, 1).contiguous() if name in self.turned else part
        return prepared

    def on_prepared(self, prepared: Inputs, seed: int = 0) -> Any:
        """A tuple is the network's arguments, and a mapping its keywords, unless it takes that as one argument."""
        given = filled(self.form, prepared, self.like)
        with repeatable(self.network, seed):
            if type(given) is tuple and not _takes_one_argument(self.network, len(given)):
                return self.network(*given)
            return self.network(**given) if _takes_as_keywords(self.network, given) else self.network(given)


def _takes_one_argument(network: nn.Module, given: int) -> bool:
    """Whether the network takes one argument, although it is `given` several."""
    kinds = [one.kind for one in inspect.signature(network.forward).parameters.values()]
    places = kinds.count(inspect.Parameter.POSITIONAL_ONLY) + kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return places == 1 < given and inspect.Parameter.VAR_POSITIONAL not in kinds


def _takes_as_keywords(network: nn.Module, given: Any) -> bool:
    if not isinstance(given, Mapping):
        return False
    parameters = inspect.signature(network.forward).parameters
    if any(name in parameters for name in given):
        return True
    takes_any = any(one.kind == one.VAR_KEYWORD for one in parameters.values())
    return takes_any and all(one.kind in (one.VAR_KEYWORD, one.VAR_POSITIONAL) for one in parameters.values())
