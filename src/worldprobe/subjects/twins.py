"""A network's architecture, with none of its training."""

import copy
import inspect
from collections.abc import Callable

import torch
from torch import nn

from worldprobe.errors import InputError
from worldprobe.subjects.borrowing import own_random_state

# PyTorch's own layers come first, since a network's own scheme runs after theirs when it is built.
_INITIALISERS = ("reset_parameters", "_reset_parameters", "init_weights", "_init_weights")
_GIVE_FUNCTION = "Give untrained=, a function that builds a new network."
_MOST_NAMED = 8


def built_twin(network: nn.Module, build: Callable[[], nn.Module], seed: int) -> nn.Module:
    if isinstance(build, nn.Module) or not callable(build):
        raise InputError(f"untrained is a {type(build).__name__}. Give a function that builds a new network each time.")
    with own_random_state(seed):
        twin = build()
    if not isinstance(twin, nn.Module):
        raise InputError(f"untrained() gives a {type(twin).__name__}. Return a torch.nn.Module.")
    trained = dict(network.named_parameters())
    shapes = {name: tuple(weight.shape) for name, weight in twin.named_parameters()}
    for name, weight in trained.items():
        if shapes.get(name) != tuple(weight.shape):
            raise InputError(
                f"The network has {name} of shape {tuple(weight.shape)}, and that from untrained() has "
                f"{shapes.get(name, 'none')}. Build the same architecture."
            )
    if trained and all(
        torch.equal(weight.to(trained[name]), trained[name])
        for name, weight in twin.named_parameters()
        if name in trained
    ):
        raise InputError("untrained() gives the very weights that are studied. Build a new network, and load nothing.")
    like = next(iter(trained.values()), torch.empty(0))
    return twin.to(like.device, like.dtype).eval().requires_grad_(False)


def drawn_twin(network: nn.Module, seed: int) -> tuple[nn.Module, list[str]]:
    """A copy that has initialised itself again, and the names of the parameters that nothing in it draws.

    The entries of those are shuffled, which keeps their size and loses what they have learned.
    """
    try:
        twin = copy.deepcopy(network)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"The network cannot be copied for an untrained twin ({error}). {_GIVE_FUNCTION}") from error
    trained = dict(network.named_parameters())
    with own_random_state(seed), torch.no_grad():
        # Whatever is still NaN afterwards was not drawn.
        for weight in twin.parameters():
            if weight.is_floating_point():
                weight.fill_(torch.nan)
        _initialise(twin)
        undrawn = [
            name for name, weight in twin.named_parameters() if not weight.is_floating_point() or weight.isnan().any()
        ]
        for name in undrawn:
            entries = trained[name].flatten()
            twin.get_parameter(name).copy_(entries[torch.randperm(len(entries))].view_as(trained[name]))
    return twin.eval().requires_grad_(False), undrawn


def undrawn_note(names: list[str]) -> str:
    others = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return (
        f"Nothing in the network draws {', '.join(names[:_MOST_NAMED])}{others} afresh, so the untrained twins have "
        f"the trained entries in a random order. {_GIVE_FUNCTION}"
    )


def _initialise(module: nn.Module) -> None:
    for child in module.children():
        _initialise(child)
    # In transformers, `init_weights` skips whatever has been loaded, and `_init_weights` is what it would call.
    names = [name for name in _INITIALISERS if name != "init_weights" or not hasattr(module, "_init_weights")]
    for method in (getattr(module, name) for name in names if callable(getattr(module, name, None))):
        needed = [one for one in inspect.signature(method).parameters.values() if one.default is one.empty]
        if not needed:
            method()
        elif len(needed) == 1 and method.__name__.endswith("init_weights"):
            module.apply(method)
