"""Running a network's initialisers again, and building its classes again."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from worldprobe.subjects.borrowing import own_random_state
from worldprobe.subjects.twins.holdings import Holdings

# PyTorch's own layers come first, since a network's own scheme runs after theirs when it is built.
_INITIALISERS = ("reset_parameters", "_reset_parameters", "init_weights", "_init_weights")
# The initialisers of these libraries load no file.
_LIBRARIES = ("torch", "transformers")
_POWER_ITERATIONS = 15


def has_own_initialiser(network: nn.Module) -> bool:
    """Whether one of its initialisers is not a library's, and so may do anything."""
    methods = (getattr(module, name, None) for module in Holdings(network).modules.values() for name in _INITIALISERS)
    return any(callable(method) and not _is_a_librarys(method) for method in methods)


def _is_a_librarys(method: Callable[..., object]) -> bool:
    return str(getattr(method, "__module__", "")).partition(".")[0] in _LIBRARIES


def can_hold_nan(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and (tensor.is_floating_point() or tensor.is_complex())


def initialise(network: nn.Module, seed: int, libraries_only: bool = False) -> None:
    """Runs the network's initialisers in place. A parameter that none of them sets is left with NaN in it."""
    held = Holdings(network)
    with own_random_state(seed), torch.no_grad():
        # An initialiser fills the weight that a parametrization computes, so that one must last until it is stored.
        with parametrize.cached():
            computed = [
                (module, name, getattr(module, name))
                for module in held.modules.values()
                if parametrize.is_parametrized(module)
                for name in module.get_submodule("parametrizations")._modules
            ]
            computed += [
                (module, name, getattr(module, name))
                for module in held.modules.values()
                for name in _computed_by_hooks(module)
            ]
            parameters = [tensor for tensor in held.tensors.values() if isinstance(tensor, nn.Parameter)]
            for weight in [*parameters, *(weight for *_, weight in computed)]:
                if can_hold_nan(weight):
                    weight.fill_(torch.nan)
            done: set[nn.Module] = set()
            for module in held.modules.values():
                _initialise(module, done, libraries_only)
        for module, name, weight in computed:
            if not weight.isnan().any():
                _store(module, name, weight.clone())


def _initialise(module: nn.Module, done: set[nn.Module], libraries_only: bool) -> None:
    if module in done:
        return
    done.add(module)
    for child in module.children():
        _initialise(child, done, libraries_only)
    # In transformers, `init_weights` skips whatever has been loaded, and `_init_weights` is what it would call.
    for name in [name for name in _INITIALISERS if name != "init_weights" or not hasattr(module, "_init_weights")]:
        method = _inherited_from_library(module, name) if libraries_only else getattr(module, name, None)
        if not callable(method):
            continue
        needed = _needed_arguments(method)
        if not needed:
            method()
        elif len(needed) == 1 and name.endswith("init_weights") and needed[0].kind is not needed[0].VAR_KEYWORD:
            module.apply(method)


def _inherited_from_library(module: nn.Module, name: str) -> Callable[..., None] | None:
    methods = (vars(kind)[name] for kind in type(module).__mro__ if name in vars(kind))
    return next((method.__get__(module) for method in methods if _is_a_librarys(method)), None)


def _needed_arguments(function: Callable[..., object]) -> list[inspect.Parameter]:
    return [one for one in inspect.signature(function).parameters.values() if one.default is one.empty]


def _computed_by_hooks(module: nn.Module) -> Iterator[str]:
    """Pruning and the older `weight_norm` and `spectral_norm` compute a plain attribute before each call."""
    own = dict(module.named_parameters(recurse=False))
    for name, value in vars(module).items():
        if isinstance(value, Tensor) and (f"{name}_orig" in own or {f"{name}_g", f"{name}_v"} <= own.keys()):
            yield name


def _store(module: nn.Module, name: str, weight: Tensor) -> None:
    """Set the parameters that the tensor `name` is computed from, as if `weight` had just been parametrized."""
    if parametrize.is_parametrized(module, name):
        steps = module.get_submodule(f"parametrizations.{name}")
        if all(hasattr(step, "right_inverse") for step in steps.children()):
            setattr(module, name, weight)
        elif (original := getattr(steps, "original", None)) is not None and original.shape == weight.shape:
            original.copy_(weight)
        # In training mode, each reading makes a spectral norm's estimate fit the new weight better.
        steps.train()
        for _ in range(_POWER_ITERATIONS):
            steps()
        steps.eval()
        return
    hook = next((one for one in module._forward_pre_hooks.values() if getattr(one, "name", None) == name), None)
    if isinstance(hook, WeightNorm):
        module.get_parameter(f"{name}_v").copy_(weight)
        module.get_parameter(f"{name}_g").copy_(torch.norm_except_dim(weight, 2, hook.dim))
    elif hasattr(module, f"{name}_orig"):
        module.get_parameter(f"{name}_orig").copy_(weight)
        if isinstance(hook, SpectralNorm):
            for _ in range(_POWER_ITERATIONS):
                hook.compute_weight(module, do_power_iteration=True)


def rebuilt(module: nn.Module, seed: int) -> nn.Module | None:
    """A new module of the same class, if it takes only numbers that it keeps under their names or has defaults for.

    A path, a flag or None could make the constructor load or download what the user's own call did not.
    """
    try:
        taken = inspect.signature(type(module)).parameters
        kept = {name: value for name, value in vars(module).items() if type(value) in (int, float)}
        arguments = {name: kept.get(name, parameter.default) for name, parameter in taken.items()}
        if any(type(value) not in (int, float) for value in arguments.values()):
            return None
        with own_random_state(seed), _empty_tensors_marked():
            return type(module)(**arguments)
    except Exception:  # The user's code can fail in any way, and the class then cannot be built like this.
        return None


@contextmanager
def _empty_tensors_marked() -> Iterator[None]:
    """In PyTorch's deterministic mode an empty tensor holds NaN, and not whatever was in that memory before."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(max(mode, 1))
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
