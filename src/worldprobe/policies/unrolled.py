"""A policy's step in a loop. Recorded and live episodes take the same lines of code, so they have the same sites."""

from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from worldprobe.errors import InputError
from worldprobe.policies.spaces import ActionLayout, Form, assembled


class Feed(Protocol):
    """Where the observations come from, and where the decisions go."""

    def observe(self) -> Mapping[str, Tensor] | None:
        """The next step's tensors (episodes, ...), or None once there is no further step."""

    def act(self, decision: Any) -> None: ...


class _RecordedFeed:
    def __init__(self, recorded: Mapping[str, Tensor]) -> None:
        self._names = list(recorded)
        self._steps = zip(*(part.unbind(1) for part in recorded.values()), strict=False)

    def observe(self) -> Mapping[str, Tensor] | None:
        if (tensors := next(self._steps, None)) is None:
            return None
        # A policy may `view` its observations, which a slice of the steps would not allow.
        return {name: one.contiguous() for name, one in zip(self._names, tensors, strict=True)}

    def act(self, decision: Any) -> None:
        """A recording goes on as it went."""


class UnrolledPolicy(nn.Module):
    def __init__(self, policy: nn.Module, form: Form, actions: ActionLayout) -> None:
        super().__init__()
        self.policy = policy
        self._form = form
        self._actions = actions

    def forward(self, source: Mapping[str, Tensor] | Feed) -> Tensor:
        """Maps recorded tensors (episodes, steps, ...), or a feed, to `ActionLayout.outputs` (episodes, steps, k)."""
        feed = _RecordedFeed(source) if isinstance(source, Mapping) else source
        state = None
        outputs = []
        while (tensors := feed.observe()) is not None:
            returned = self.policy(assembled(self._form, tensors), state)
            if not isinstance(returned, tuple | list) or len(returned) != 2:
                found = f"{len(returned)} values" if isinstance(returned, tuple | list) else type(returned).__name__
                raise InputError(f"The policy returns {found}. Return two: (logits or a distribution, state).")
            decision, state = returned
            outputs.append(self._actions.outputs(decision, len(next(iter(tensors.values())))))
            feed.act(decision)
        return torch.stack(outputs, dim=1)
