"""Fresh values for a network's tensors. A value is not fresh merely because an initialiser gave it."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from worldprobe.analysis.seeds import derive_seed
from worldprobe.subjects.twins.holdings import Holdings, independent_copy, memory_of
from worldprobe.subjects.twins.initialising import can_hold_nan, has_own_initialiser, initialise, rebuilt
from worldprobe.subjects.twins.structure import entries, is_constant, is_structure

# Values that are drawn are never so much larger or smaller than trained ones, but a placeholder may be.
_WIDEST_RATIO = 1e3


def are_equal(one: Tensor, other: Tensor) -> bool:
    ours = entries(one)
    theirs = entries(other)
    return one.shape == other.shape and ours.shape == theirs.shape and torch.equal(ours.to(theirs), theirs)


def has_fixed_part(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors that should be unrelated share entries that no rule accounts for, as loaded ones do."""
    ours = entries(one)
    theirs = entries(other)
    if ours.shape != theirs.shape:
        return False
    shared = ours.to(theirs) == theirs
    if shared.all():
        return not is_structure(one)
    # In half precision, up to about one entry in a hundred agrees by chance.
    return 20 * int(shared.sum()) > len(shared) and not is_structure(theirs[shared])


def redraw(twin: nn.Module, network: nn.Module, seed: int) -> set[str]:
    """Initialise `twin`, which is a copy of `network`. Returns the names of its tensors that now have fresh values."""
    if not has_own_initialiser(twin):
        return _initialised(twin, seed)
    # What an initialiser loads is the same under another seed.
    other = independent_copy(network)
    try:
        initialise(other, derive_seed(seed, "another draw"))
        fresh = _initialised(twin, seed)
    except Exception:  # The user's code can fail in any way, as when its file has gone.
        return _initialised(twin, seed, libraries_only=True)
    ours, theirs, trained = (Holdings(one).tensors for one in (twin, other, network))
    loaded = {name for name in fresh if has_fixed_part(ours[name], theirs.get(name, ours[name]))}
    unchanged = {
        name
        for name in fresh & trained.keys()
        if isinstance(ours[name], nn.Parameter) and are_equal(ours[name], trained[name]) and not is_constant(ours[name])
    }
    if not loaded | unchanged:
        return fresh
    mended = (loaded | unchanged) & _initialised(other, seed, libraries_only=True)
    put(twin, Holdings(other).tensors, mended)
    return (fresh - loaded) | mended


def _initialised(network: nn.Module, seed: int, libraries_only: bool = False) -> set[str]:
    """The names of the tensors that its initialisers have set."""
    before = Holdings(network).tensors
    versions = {name: tensor._version for name, tensor in before.items()}
    memories = {name: memory_of(tensor) for name, tensor in before.items()}
    # A change through `.data` does not count as a new version.
    values = {name: tensor.clone() for name, tensor in before.items() if not _is_marked(tensor)}
    initialise(network, seed, libraries_only)
    fresh = set()
    for name, tensor in Holdings(network).tensors.items():
        is_set = (
            name not in before
            or _is_marked(tensor)
            or memory_of(tensor) != memories[name]
            or tensor._version != versions[name]
            or not are_equal(tensor, values[name])
        )
        if is_set and not entries(tensor).isnan().any():
            fresh.add(name)
    return fresh


def _is_marked(tensor: Tensor) -> bool:
    """Whether `initialise` fills the tensor with NaN first."""
    return isinstance(tensor, nn.Parameter) and can_hold_nan(tensor)


def rebuilt_values(network: nn.Module, names: Collection[str], seed: int) -> dict[str, Tensor]:
    """Returns freshly drawn values for those of the named tensors that a constructor draws."""
    held = Holdings(network)
    found: dict[str, Tensor] = {}
    # The innermost module is the cheapest to build.
    for place, module in reversed(held.modules.items()):
        prefix = f"{place}." if place else ""
        wanted = [name for name in names if name.startswith(prefix) and name not in found]
        builds = [rebuilt(module, derive_seed(seed, place, number)) for number in range(2)] if wanted else []
        if not builds or builds[0] is None or builds[1] is None:
            continue
        first = Holdings(builds[0]).tensors
        second = Holdings(builds[1]).tensors
        for name in wanted:
            own = name.removeprefix(prefix)
            if own in first and own in second and _is_drawn(first[own], second[own], held.tensors[name]):
                found[name] = first[own]
    return found


def _is_drawn(first: Tensor, second: Tensor, trained: Tensor) -> bool:
    """A constant vector is a usual start for a bias or a running mean. A constant matrix is only a placeholder."""
    if first.shape != trained.shape or not first.layout == trained.layout == torch.strided:
        return False
    if not first.is_floating_point() or not first.isfinite().all():
        return False
    if is_constant(first):
        return first.squeeze().ndim <= 1
    ratio = float(first.detach().float().norm()) / max(float(trained.detach().float().norm()), 1e-30)
    is_random = not are_equal(first, second) and not has_fixed_part(first, second)
    return is_random and 1 / _WIDEST_RATIO < ratio < _WIDEST_RATIO


def shuffled(tensor: Tensor) -> Tensor:
    """Returns the tensor's entries in a random order, which keeps their size and loses what they have learned."""
    copied = tensor.detach().clone(memory_format=torch.contiguous_format if tensor.layout == torch.strided else None)
    values = entries(copied)
    values.copy_(values[torch.randperm(len(values), device="cpu")])
    return copied


def put(network: nn.Module, values: Mapping[str, Tensor], names: Collection[str]) -> None:
    """Copy the `values` that have these `names` into the network's tensors."""
    tensors = Holdings(network).tensors
    with torch.no_grad():
        for name in names:
            tensors[name].copy_(values[name])
