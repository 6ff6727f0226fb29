"""Running a user's network, and leaving it and the process as they were."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from worldprobe.core.layouts import tensors_in
from worldprobe.machine.random_states import own_torch_states
from worldprobe.subjects.passes import uncompiled


@contextmanager
def own_random_state(seed: int | None = None) -> Iterator[None]:
    """Gives the block its own random state in PyTorch, NumPy and Python. The caller's comes back at the end."""
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    try:
        with own_torch_states(seed):
            if seed is not None:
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
    """Puts the network in evaluation mode, with no gradient for its weights.

    Its modes, its buffers and the random state come back at the end.
    """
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
            if buffer.layout == torch.strided and not buffer.is_meta and not torch.equal(buffer, held):
                buffer.data.copy_(held)


@contextmanager
def repeatable(network: nn.Module, seed: int) -> Iterator[None]:
    """Wraps one pass, so that the `seed` fixes its noise and it leaves nothing on the network for the next pass.

    A network may keep its state or a generator as an attribute. The pass works on stand-ins for those.
    """
    with ExitStack() as stack:
        for module in network.modules():
            for attributes in (vars(module), module._buffers):
                stack.callback(_restore, attributes, dict(attributes))
                own = {name: value for name, value in attributes.items() if name not in _PYTORCHS}
                attributes.update({name: _stand_in(value, seed) for name, value in own.items()})
        with own_random_state(seed):
            yield


_PYTORCHS = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"}
# A larger tensor is a table that is looked up, and no state. To copy it for each pass would cost more than the pass.
_LARGEST_STATE = 2**20


def _restore(attributes: dict[str, Any], held: dict[str, Any]) -> None:
    attributes.clear()
    attributes.update(held)


def _stand_in(value: Any, seed: int) -> Any:
    if isinstance(value, Tensor):
        is_state = value.layout == torch.strided and value.numel() <= _LARGEST_STATE
        return value.detach().clone() if is_state and not isinstance(value, nn.Parameter) else value
    if isinstance(value, torch.Generator):
        return torch.Generator(value.device).manual_seed(seed)
    if isinstance(value, np.random.Generator):
        return np.random.default_rng(seed)
    if type(value) in (np.random.RandomState, random.Random):
        return type(value)(seed)
    if type(value) in (list, tuple):
        return type(value)(_stand_in(part, seed) for part in value)
    return {name: _stand_in(part, seed) for name, part in value.items()} if type(value) is dict else value


def kept_tensors(network: nn.Module) -> list[Tensor]:
    """Returns the tensors that the network's modules hold beside their weights. Any of them may be a state."""
    held = [[value for name, value in vars(one).items() if name not in _PYTORCHS] for one in network.modules()]
    tensors = tensors_in([held, list(network.buffers())]).values()
    return [one for one in tensors if one.layout == torch.strided and one.numel() <= _LARGEST_STATE]
