"""Calling a user's network."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Caller:
    """Gives a `network` its inputs. Those that have `steps_first` steps are turned so that the steps come first."""

    network: nn.Module
    steps_first: int | None = None

    @property
    def like(self) -> Tensor:
        """A tensor with the network's device and precision."""
        held = chain(self.network.parameters(), self.network.buffers())
        return next((tensor for tensor in held if tensor.is_floating_point()), torch.empty(0))

    def __call__(self, inputs: Tensor | Mapping[Any, Tensor]) -> Any:
        """A mapping's keys are the network's keywords, or the places of its arguments."""
        if not isinstance(inputs, Mapping):
            return self.network(self._prepared(inputs))
        given = {name: self._prepared(part) for name, part in inputs.items()}
        if all(isinstance(name, int) for name in given):
            return self.network(*given.values())
        signature = inspect.signature(self.network.forward)
        takes_keywords = any(one.kind == one.VAR_KEYWORD or name in given for name, one in signature.parameters.items())
        return self.network(**given) if takes_keywords else self.network(given)

    def _prepared(self, part: Tensor) -> Tensor:
        """A copy, since the network may work in place."""
        like = self.like
        part = part.to(like.device, like.dtype if part.is_floating_point() else None, copy=True)
        return part.transpose(0, 1).contiguous() if part.shape[1:2] == (self.steps_first,) else part
