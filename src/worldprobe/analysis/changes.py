"""Changes that an intervention makes to states. An eraser is one too."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

Change = Callable[[Tensor], Tensor]
"""Maps states (n, d) to changed states (n, d), row by row. Inputs that use one such object share its work."""


@dataclass(frozen=True, eq=False)
class Add:
    """Adds a steering `vector` (d,)."""

    vector: Tensor

    def __call__(self, states: Tensor) -> Tensor:
        return states + self.vector.to(states)
