"""A network's architecture, with none of its training.

    twin, shuffled = drawn_twin(network, seed, run)    # from the network's own initialisers
    twin = built_twin(network, build, seed, run)       # from the user's `untrained=`
    undrawn_note(shuffled)                             # the note for the report, if any parameter was shuffled

Both raise `core.controls.NoTwin`, with the reason, where no true twin can be had. Let it pass through `redrawn` and
`Subject.untrained`: the core turns it into "not run". The core also checks that the twin's states differ.

`run` takes a network of this architecture, and returns its outputs on a few examples. Give it for any network of a
user's. Without it, a state that the network has left on `self` cannot be told from something learned, and stops the
twin. With it, the twin is also watched for any use of the trained tensors, as through a global variable.
"""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from worldprobe.core.controls import NoTwin
from worldprobe.core.layouts import tensors_in
from worldprobe.errors import InputError
from worldprobe.subjects.borrowing import own_random_state, repeatable
from worldprobe.subjects.twins.drawing import are_equal, has_fixed_part, put, rebuilt_values, redraw, shuffled
from worldprobe.subjects.twins.holdings import Holdings, independent_copy, memory_of
from worldprobe.subjects.twins.structure import is_constant, is_formula, is_structure

log = logging.getLogger("worldprobe")

Run = Callable[[nn.Module], Any]

_GIVE_FUNCTION = "Give untrained=, a function that builds a new network."
_BUILD_AFRESH = "Make untrained= build that afresh."
_MOST_NAMED = 8


def drawn_twin(network: nn.Module, seed: int, run: Run | None = None) -> tuple[nn.Module, list[str]]:
    """Returns a copy that has initialised itself again, and the names of the parameters that nothing draws.

    The entries of those are shuffled, which keeps their size and loses what they have learned.
    """
    twin, undrawn = _with_drawn_parameters(network, seed)
    held = Holdings(network)
    suspects = [name for name in undrawn if _may_be_learned(held, name)]
    parameters = [name for name in suspects if isinstance(held.tensors[name], nn.Parameter)]
    read = _read_among(network, [name for name in suspects if name not in parameters], run)
    values = rebuilt_values(network, [*parameters, *read], seed)
    if stuck := [name for name in read if name not in values]:
        raise NoTwin(f"The network may have learned {_listed(stuck)}, which nothing in it draws. {_GIVE_FUNCTION}")
    with own_random_state(seed):
        mixed = {name: shuffled(held.tensors[name]) for name in suspects if name not in values}
    put(twin, values | mixed, [*values, *mixed])
    twin.eval().requires_grad_(False)
    _require_apart(twin, held, (held.tensors.keys() - undrawn) | set(suspects), run, _GIVE_FUNCTION)
    return twin, [name for name in parameters if name in mixed and not is_constant(mixed[name])]


def built_twin(network: nn.Module, build: Callable[[], nn.Module], seed: int, run: Run | None = None) -> nn.Module:
    """What `build` gives. Any of the network's own weights in that, such as a pretrained part, are drawn afresh."""
    held = Holdings(network)
    twin = _built(network, build, seed)
    if Holdings(twin).memory & held.memory:
        twin = _copy(twin, "The network from untrained()", _BUILD_AFRESH)
    ours = Holdings(twin)
    same = [name for name in ours.tensors if _is_trained(ours.tensors[name], held.tensors.get(name), held)]
    suspects = [name for name in same if _may_be_learned(ours, name)]
    parameters = [name for name in suspects if isinstance(ours.tensors[name], nn.Parameter)]
    buffers = [name for name in suspects if name not in parameters]
    # A table that the user's function makes for itself is structure, unless that function also loads trained weights.
    taken = buffers if parameters else _taken_from(network, build, seed, buffers)
    if parameters or taken:
        drawn, undrawn = _with_drawn_parameters(twin, seed)
        if stuck := _read_among(twin, [name for name in taken if name in undrawn], run):
            raise NoTwin(f"untrained() keeps the network's {_listed(stuck)}, which may be learned. {_BUILD_AFRESH}")
        log.warning("untrained() keeps the network's own %s, so that is drawn afresh.", _listed([*parameters, *taken]))
        with own_random_state(seed):
            values = Holdings(drawn).tensors | {name: shuffled(ours.tensors[name]) for name in undrawn}
        put(twin, values, [*parameters, *taken])
    like = next(network.parameters(), torch.empty(0))
    twin.to(like.device, like.dtype).eval().requires_grad_(False)
    weights = [name for name, tensor in held.tensors.items() if isinstance(tensor, nn.Parameter)]
    _require_apart(twin, held, weights, run, _BUILD_AFRESH)
    return twin


def undrawn_note(names: list[str]) -> str:
    return (
        f"Nothing in the network draws {_listed(names)} afresh, so the untrained twins have the trained entries in a "
        f"random order. {_GIVE_FUNCTION}"
    )


def _listed(names: Sequence[str]) -> str:
    others = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + others


def _copy(network: nn.Module, what: str = "The network", advice: str = _GIVE_FUNCTION) -> nn.Module:
    try:
        copied = independent_copy(network)
    except Exception as error:  # An object of the user's can refuse to be copied in any way.
        raise NoTwin(f"{what} cannot be copied ({error}). {advice}") from error
    memory = Holdings(network).memory
    if shared := [name for name, tensor in Holdings(copied).tensors.items() if memory_of(tensor) in memory]:
        raise NoTwin(f"{what} cannot be copied without sharing {_listed(shared)}. {advice}")
    return copied


def _with_drawn_parameters(network: nn.Module, seed: int) -> tuple[nn.Module, list[str]]:
    """An initialised copy, and the names of the tensors that have no fresh values. Those are as in the network."""
    twin = _copy(network)
    fresh = redraw(twin, network, seed)
    ours = Holdings(twin).tensors
    trained = Holdings(network).tensors
    undrawn = [name for name in ours if name not in fresh]
    if lost := [name for name in undrawn if name not in trained or ours[name].shape != trained[name].shape]:
        raise NoTwin(f"The network's initialisers give {_listed(lost)} no random values. {_GIVE_FUNCTION}")
    put(twin, trained, undrawn)
    return twin, undrawn


def _may_be_learned(held: Holdings, name: str) -> bool:
    """A buffer that a library keeps out of its checkpoints is one that it computes."""
    if isinstance(held.tensors[name], nn.Parameter):
        return not is_formula(held.tensors[name])
    place, _, word = name.rpartition(".")
    owner = held.modules.get(place)
    is_librarys = type(owner).__module__.startswith(("torch.", "transformers."))
    if owner is not None and is_librarys and word in owner._non_persistent_buffers_set:
        return False
    return not is_structure(held.tensors[name])


def _read_among(network: nn.Module, names: Sequence[str], run: Run | None) -> list[str]:
    """Returns the named tensors that the outputs may depend on. A state that each call starts afresh is not one."""
    tensors = Holdings(network).tensors
    # A tensor with a gradient was computed from the weights, so it is a state or a cache.
    leaves = [name for name in names if tensors[name].is_leaf]
    if run is None or not leaves:
        return leaves
    before = _outputs(_copy(network), run)
    if not _moves_outputs(network, leaves, run, before):
        return []
    return [name for name in leaves if _moves_outputs(network, [name], run, before)] or leaves


def _moves_outputs(network: nn.Module, names: Sequence[str], run: Run, before: Mapping[Any, Tensor]) -> bool:
    """Whether a copy in which those tensors are shuffled gives other outputs than `before`."""
    changed = _copy(network)
    tensors = Holdings(changed).tensors
    with own_random_state(0):
        put(changed, {name: shuffled(tensors[name]) for name in names}, names)
    try:
        after = _outputs(changed, run)
    except Exception:  # Whatever the error, the tensor was read.
        return True
    return not before or any(place not in after or not are_equal(one, after[place]) for place, one in before.items())


def _outputs(network: nn.Module, run: Run) -> dict[Any, Tensor]:
    with torch.no_grad(), repeatable(network, 0):
        return tensors_in(run(network))


def _built(network: nn.Module, build: Callable[[], nn.Module], seed: int) -> nn.Module:
    if isinstance(build, nn.Module) or not callable(build):
        raise InputError(f"untrained is a {type(build).__name__}. Give a function that builds a new network each time.")
    with own_random_state(seed):
        twin = build()
    if not isinstance(twin, nn.Module):
        raise InputError(f"untrained() gives a {type(twin).__name__}. Return a torch.nn.Module.")
    trained = dict(network.named_parameters())
    built = dict(twin.named_parameters())
    for name, weight in trained.items():
        if (shape := tuple(built[name].shape) if name in built else "none") != tuple(weight.shape):
            raise InputError(
                f"The network has {name} of shape {tuple(weight.shape)}, and that from untrained() has {shape}. "
                "Build the same architecture."
            )
    if trained and all(are_equal(built[name], weight) for name, weight in trained.items()):
        raise InputError("untrained() gives the very weights that are studied. Build a new network, and load nothing.")
    return twin


def _is_trained(tensor: Tensor, namesake: Tensor | None, held: Holdings) -> bool:
    """Whether it has the values of its `namesake` in the network, or without one, those of any of its tensors."""
    if is_constant(tensor):
        return False
    if namesake is None:
        return any(are_equal(tensor, trained) for trained in held.tensors.values())
    return are_equal(tensor, namesake) or has_fixed_part(tensor, namesake)


def _taken_from(network: nn.Module, build: Callable[[], nn.Module], seed: int, names: Sequence[str]) -> list[str]:
    """Returns the named tensors that `build` gets from the network, as a change to the network's own shows."""
    with own_random_state(seed), _attributes_shuffled(network, names) as changed:
        built = Holdings(build()).tensors if changed else {}
    return [name for name, values in changed.items() if name in built and are_equal(built[name], values)]


@contextmanager
def _attributes_shuffled(network: nn.Module, names: Sequence[str]) -> Iterator[dict[str, Tensor]]:
    """Puts shuffled copies in place of the named tensors. The user's function may rightly hold the originals."""
    held = Holdings(network)
    owners = {name: held.modules.get(name.rpartition(".")[0]) for name in names if name in held.tensors}
    changed = {name: shuffled(held.tensors[name]) for name, owner in owners.items() if owner is not None}
    try:
        for name, values in changed.items():
            is_tensor = isinstance(held.objects[name], Tensor)
            setattr(owners[name], name.rpartition(".")[2], values if is_tensor else values.numpy())
        yield changed
    finally:
        for name in changed:
            setattr(owners[name], name.rpartition(".")[2], held.objects[name])


class _Uses(TorchFunctionMode):
    """Notes the `names` of the watched tensors that any operation is given."""

    def __init__(self, watched: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._watched = {memory_of(tensor): name for name, tensor in watched.items()}
        self.names: dict[str, None] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # To ask for a tensor's device or shape is no use of its numbers.
        for tensor in tensors_in([args, kwargs]).values() if function.__name__ != "__get__" else ():
            if (name := self._watched.get(memory_of(tensor))) is not None:
                self.names[name] = None
        return function(*args, **(kwargs or {}))


def _require_apart(twin: nn.Module, held: Holdings, trained: Collection[str], run: Run | None, advice: str) -> None:
    """Refuse a twin that computes with any of the `trained` tensors that the network has `held`."""
    if run is None:
        return
    with _Uses({name: held.tensors[name] for name in trained}) as uses:
        _outputs(twin, run)
    if uses.names:
        raise NoTwin(f"The twin still computes with the network's own {_listed(list(uses.names))}. {advice}")
