"""Calling a user's network, and leaving it as it was."""

import inspect
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from worldprobe.subjects.passes import uncompiled


@contextmanager
def own_random_state(seed: int | None = None) -> Iterator[None]:
    """That of PyTorch, NumPy and Python. It comes back at the end."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(devices=devices):
            if seed is not None:
                torch.manual_seed(seed)
                np.random.seed(seed)
                random.seed(seed)
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


@contextmanager
def plain_attention() -> Iterator[None]:
    """The fast path of PyTorch's transformer turns a padded batch into nested tensors, and skips hooks."""
    was_fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast)


@contextmanager
def borrowed(network: nn.Module) -> Iterator[None]:
    """In evaluation mode, with no gradient for its weights. Its modes, buffers and the random state come back."""
    modes = {module: module.training for module in network.modules()}
    learning = [weight for weight in network.parameters() if weight.requires_grad]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in modes
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        network.eval()
        for weight in learning:
            weight.requires_grad_(False)
        with own_random_state(), torch.inference_mode(False), torch.no_grad(), uncompiled(), plain_attention():
            yield
    finally:
        for module, training in modes.items():
            module.training = training
        for weight in learning:
            weight.requires_grad_(True)
        for module, name, buffer, held in buffers:
            setattr(module, name, buffer)
            if not buffer.is_meta and not torch.equal(buffer, held):
                buffer.data.copy_(held)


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
