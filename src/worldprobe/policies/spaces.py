"""Between Gymnasium's spaces and a policy's tensors."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution, Independent, OneHotCategorical
from torch.distributions import TransformedDistribution as Transformed

from worldprobe.core.layouts import tensors_in
from worldprobe.errors import InputError

Form = str | dict[Any, "Form"] | tuple["Form", ...]
"""An observation with the name of each array in that array's place."""

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
# A forbidden action has a logit such as -inf or -1e9, which would drown all others in a probe.
_FORBIDDEN = -1e4
_LOGIT_OF_FORBIDDEN = -100.0


class ObservationLayout:
    """An observation as named arrays. `left_out` names the parts that hold none, such as MiniGrid's mission."""

    def __init__(self, space: Space) -> None:
        self._spaces: dict[str, Space] = {}
        self.left_out: list[str] = []
        form = self._form_of(space, "observation")
        if form is None or not self._spaces:
            raise InputError(
                f"The observations are {space}, which holds no array. Wrap the environment so that they are a Box, "
                "Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of those."
            )
        self.form: Form = form

    def _form_of(self, space: Space, name: str) -> Form | None:
        if isinstance(space, spaces.Dict):
            parts = {key: self._form_of(part, f"{name}.{key}") for key, part in space.spaces.items()}
            return {key: part for key, part in parts.items() if part is not None}
        if isinstance(space, spaces.Tuple):
            # An empty tuple keeps the place of a part that is left out.
            return tuple(self._form_of(part, f"{name}.{place}") or () for place, part in enumerate(space.spaces))
        if not isinstance(space, _ARRAYS):
            self.left_out.append(name)
            return None
        self._spaces[name] = space
        return name

    def blank(self, count: int) -> dict[str, np.ndarray]:
        """Room for so many observations."""
        return {name: np.zeros((count, *(one.shape or ())), one.dtype) for name, one in self._spaces.items()}

    def write(self, observation: Any, arrays: Mapping[str, np.ndarray], row: int) -> None:
        for name, value in _leaves(self.form, observation):
            if np.size(value) != arrays[name][row].size:
                raise InputError(
                    f"The environment's {name} has shape {np.shape(value)}, and its space is {self._spaces[name]}. "
                    "Mend its observation_space."
                )
            arrays[name][row] = np.reshape(value, arrays[name].shape[1:])


def _leaves(form: Form, observation: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(form, str):
        yield form, observation
        return
    for key, part in form.items() if isinstance(form, dict) else enumerate(form):
        yield from _leaves(part, observation[key])


def assembled(form: Form, tensors: Mapping[str, Tensor]) -> Any:
    """The `tensors`, nested as the environment's observations are."""
    if isinstance(form, str):
        return tensors[form]
    if isinstance(form, dict):
        return {key: assembled(part, tensors) for key, part in form.items()}
    return tuple(assembled(part, tensors) for part in form)


@dataclass(frozen=True)
class ActionLayout:
    """Reads a *decision*, which is what a policy returns beside its state: logits, amounts or a distribution.

    The actions are `choices` among so many `options` each, `switches` that are on or off, or `amounts`.
    """

    kind: Literal["choices", "switches", "amounts"]
    shape: tuple[int, ...]
    options: tuple[int, ...] = ()

    @classmethod
    def of(cls, space: Space) -> "ActionLayout":
        if isinstance(space, spaces.Discrete):
            return cls("choices", (), (int(space.n),))
        if isinstance(space, spaces.MultiDiscrete):
            return cls("choices", space.shape, tuple(space.nvec.ravel().tolist()))
        if isinstance(space, spaces.MultiBinary | spaces.Box):
            return cls("amounts" if isinstance(space, spaces.Box) else "switches", space.shape)
        raise InputError(
            f"The actions are {space}. Wrap them so that they are Discrete, MultiDiscrete, MultiBinary or a Box."
        )

    def outputs(self, decision: Any, count: int) -> Tensor:
        """Returns rows (count, k): the logits side by side, the amounts, or the parameters of their distribution."""
        is_drawn_amount = self.kind == "amounts" and isinstance(decision, Distribution)
        if is_drawn_amount:
            whole = decision.batch_shape + decision.event_shape
            parts = [one for one in tensors_in(decision).values() if one.shape == whole]
            wanted = math.prod(self.shape) * len(parts)
        else:
            parts = [_logits_of(one) for one in (decision if isinstance(decision, list | tuple) else [decision])]
            wanted = sum(self.options) or math.prod(self.shape)
        are_numbers = bool(parts) and all(isinstance(one, Tensor) and one.is_floating_point() for one in parts)
        if not are_numbers or sum(one.numel() for one in parts) != count * wanted:
            raise InputError(self._refusal(parts or [decision], count))
        rows = [one.reshape(count, -1) for one in parts]
        joined = rows[0] if len(rows) == 1 else torch.cat(rows, dim=1)
        if self.kind != "amounts" and (is_forbidden := joined < _FORBIDDEN).any():
            return joined.masked_fill(is_forbidden, _LOGIT_OF_FORBIDDEN)
        return joined

    def probabilities(self, logits: Tensor) -> Tensor:
        """Turns the `outputs` (..., k) of choices or switches into probabilities of the same shape."""
        if self.kind == "switches":
            return logits.sigmoid()
        return torch.cat([one.softmax(dim=-1) for one in logits.split(list(self.options), dim=-1)], dim=-1)

    def _refusal(self, parts: list[Any], count: int) -> str:
        found = ", ".join(
            f"{one.dtype} {tuple(one.shape)}" if isinstance(one, Tensor) else f"a {type(one).__name__}" for one in parts
        )
        what = "actions" if self.kind == "amounts" else "logits"
        return (
            f"For {count} observations the policy gives {found}. Return {what} as floats of shape "
            f"{(count, sum(self.options) or math.prod(self.shape))}, or their torch distribution, and then the state."
        )

    def drawn(self, decision: Any, count: int, deterministic: bool) -> np.ndarray:
        """Draws actions (count, *shape), with choices from 0.

        The count of random numbers is the same for any logits.
        """
        if self.kind == "amounts":
            if isinstance(decision, Distribution):
                decision = _mode(decision) if deterministic else decision.sample()
            else:
                decision = self.outputs(decision, count)
            return decision.cpu().double().numpy().reshape(count, *self.shape)
        logits = self.outputs(decision, count).cpu().double()
        uniform = torch.full_like(logits, 0.5) if deterministic else torch.rand_like(logits)
        if self.kind == "switches":
            return (uniform < logits.sigmoid()).long().numpy().reshape(count, *self.shape)
        # The greatest logit under Gumbel noise is a draw from the softmax.
        noisy = (logits - (-uniform.log()).log()).split(list(self.options), dim=1)
        return torch.stack([one.argmax(dim=1) for one in noisy], dim=1).numpy().reshape(count, *self.shape)


def _logits_of(decision: Any) -> Any:
    while isinstance(decision, Independent):
        decision = decision.base_dist
    return decision.logits if isinstance(decision, Categorical | OneHotCategorical | Bernoulli) else decision


def _mode(distribution: Distribution) -> Tensor:
    """A squashed Gaussian acts on its squashed mean, as is usual."""
    if isinstance(distribution, Independent):
        return _mode(distribution.base_dist)
    if not isinstance(distribution, Transformed):
        return distribution.mode
    value = _mode(distribution.base_dist)
    for transform in distribution.transforms:
        value = transform(value)
    return value


def within_space(actions: np.ndarray, space: Space) -> list[Any]:
    """The `actions` (n, ...) that `ActionLayout.drawn` gives, each as the environment takes it."""
    if isinstance(space, spaces.Discrete):
        return (actions + space.start).tolist()
    if isinstance(space, spaces.Box):
        actions = actions.clip(space.low, space.high)
    elif isinstance(space, spaces.MultiDiscrete):
        actions = actions + space.start
    return list(actions.astype(space.dtype))
