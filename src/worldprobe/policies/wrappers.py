"""From a policy as a user gives it, to a module that takes (observations, state) and returns (decision, state)."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.distributions import AffineTransform, TanhTransform, TransformedDistribution

from worldprobe.errors import InputError


def policy_module(policy: Any) -> nn.Module:
    """sb3-contrib is no dependency, so its recurrent policy is known by the layer that it acts through."""
    if hasattr(policy, "lstm_actor"):
        return RecurrentBaseline(policy, None)
    if hasattr(getattr(policy, "policy", None), "lstm_actor") and hasattr(policy, "get_vec_normalize_env"):
        return RecurrentBaseline(policy.policy, policy.get_vec_normalize_env())
    if isinstance(policy, nn.Module):
        return policy
    if not callable(policy):
        raise InputError(
            f"The policy is a {type(policy).__name__}. Give a RecurrentPPO, or a torch.nn.Module or a function from "
            "(observations, state) to (logits or a distribution, state)."
        )
    return PolicyFunction(policy)


def policy_name(policy: nn.Module) -> str:
    """Returns the name of the user's own class."""
    is_wrapper = isinstance(policy, PolicyFunction | RecurrentBaseline)
    return type(next(policy.children()) if is_wrapper else policy).__name__


class PolicyFunction(nn.Module):
    """The modules that the `function` names are its children, so they have sites and are drawn afresh in a twin."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        found = {module: name for name, module in _modules_named_by(function, "agent", set())}
        inner = {part for module in found for part in module.modules() if part is not module}
        for module, name in found.items():
            while hasattr(self, name):
                name += "_"
            if module not in inner:
                self.add_module(name, module)
        if not found:
            raise InputError(
                "The policy is a function that names no torch.nn.Module, so it has no weights to examine. Give a "
                "module whose forward takes (observations, state), or a function that calls one."
            )

    def forward(self, observations: Any, state: Any) -> Any:
        return self.function(observations, state)


def _modules_named_by(value: Any, name: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    """Yields the modules in a function's variables and defaults, in functions beside it, and in attributes."""
    if id(value) in seen:
        return
    seen.add(id(value))
    named: dict[str, Any] = {}
    if isinstance(value, nn.Module):
        yield name, value
    elif isinstance(value, MethodType):
        named = {name: value.__self__}
    elif isinstance(value, partial):
        named = {
            name: value.func,
            **inspect.signature(value.func).bind_partial(*value.args, **value.keywords).arguments,
        }
    elif isinstance(value, FunctionType):
        variables = inspect.getclosurevars(value)
        defaults = {key: one.default for key, one in inspect.signature(value).parameters.items()}
        named = {
            key: one
            for key, one in {**variables.globals, **variables.nonlocals, **defaults}.items()
            if not isinstance(one, FunctionType) or one.__module__ == value.__module__
        }
    elif not inspect.ismodule(value):
        held = getattr(value, "__dict__", {})
        yield from ((key, one) for key, one in held.items() if isinstance(one, nn.Module))
    for key, one in named.items():
        yield from _modules_named_by(one, key, seen)


class RecurrentBaseline(nn.Module):
    """The actor of sb3-contrib's recurrent policy. It sees what it saw in training, through any `VecNormalize`."""

    def __init__(self, model: Any, normaliser: Any) -> None:
        super().__init__()
        self.model: Any = model
        # The statistics are plain numbers, since they belong to the environment, and a twin must keep them.
        self._statistics: dict[str | None, tuple[Any, Any]] = {}
        if normaliser is not None and normaliser.norm_obs:
            running = normaliser.obs_rms if isinstance(normaliser.obs_rms, dict) else {None: normaliser.obs_rms}
            for key, one in running.items():
                self._statistics[key] = (one.mean.tolist(), ((one.var + normaliser.epsilon) ** 0.5).tolist())
            self._limit = float(normaliser.clip_obs)

    def _as_in_training(self, observation: Tensor, key: str | None) -> Tensor:
        space = self.model.observation_space if key is None else self.model.observation_space[key]
        if key in self._statistics:
            observation = observation.float()
            mean, deviation = map(observation.new_tensor, self._statistics[key])
            observation = ((observation - mean) / deviation).clamp(-self._limit, self._limit)
        if observation.ndim == 4 and observation.shape[1:] != space.shape:  # It has moved the channels of an image.
            observation = observation.movedim(-1, 1)
        if observation.shape[1:] != space.shape:
            # It is no InputError, since the trials that measure a network's axes give other shapes on purpose.
            raise RuntimeError(
                f"The policy was trained on {space}, and the environment gives shape {tuple(observation.shape[1:])}. "
                "Give a function that makes the environment with the wrappers of the training"
            )
        return observation

    def forward(self, observations: Any, state: Any) -> Any:
        if isinstance(observations, dict):
            seen: Any = {key: self._as_in_training(part, key) for key, part in observations.items()}
            count = len(next(iter(seen.values())))
        else:
            seen = self._as_in_training(observations, None)
            count = len(seen)
        lstm = self.model.lstm_actor
        if state is None:
            state = tuple(lstm.weight_hh_l0.new_zeros(lstm.num_layers, count, lstm.hidden_size) for _ in range(2))
        wrapped, state = self.model.get_distribution(seen, state, lstm.weight_hh_l0.new_zeros(count))
        if not self.model.squash_output:
            return wrapped.distribution, state
        space = self.model.action_space
        low, high = (lstm.weight_hh_l0.new_tensor(bound.tolist()) for bound in (space.low, space.high))
        to_the_space = [TanhTransform(), AffineTransform((high + low) / 2, (high - low) / 2)]
        return TransformedDistribution(wrapped.distribution, to_the_space), state
