"""What every kind of network offers. Reading, editing and the controls are written once, on top of this."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from worldprobe.core.dataset import Dataset
from worldprobe.store.activations import SiteName
from worldprobe.subjects.pooling import Pooling

STEPS = "steps"
"""The stream of steps that a dataset's mask, and its truth for each step, are about."""


Visit = Callable[[SiteName, Tensor, int], Tensor]
"""Sees a site, its states (examples, steps, *shape) and the first step's number. Returns the states to go on with.

A loop gives its steps one at a time, so that a change reaches the next step. A site with no stream has one step.
"""


class VisitApart(Protocol):
    """A `Visit` that also serves a network that runs some `examples` of a batch apart, and gives their numbers."""

    def __call__(
        self, site: SiteName, states: Tensor, first: int, examples: Sequence[int] | None = None, /
    ) -> Tensor: ...


@dataclass(frozen=True)
class SiteInfo:
    """What was measured of a site. Its `pooling` has the shape of one step's states, and turns them into a row."""

    pooling: Pooling
    stream: str | None = None  # The sequence that its steps belong to, such as an encoder's or a decoder's tokens.
    looks_ahead: bool = False  # Whether a step's states depend on later steps' inputs.
    carried: bool = False  # Whether later steps are computed from these very states.
    leading: int = 0  # So many class or register tokens come before the steps that a dataset has truth for.
    part_of: SiteName | None = None  # It is some steps of that site, which is visited in its place.

    @property
    def width(self) -> int:
        return self.pooling.width

    @property
    def reading(self) -> str:
        """How the site's states become a row, in words."""
        words = f"{' x '.join(map(str, self.pooling.shape))} units"
        if not self.pooling.is_whole:
            words += f", averaged to a grid of {' x '.join(map(str, self.pooling.grid))}"
        if self.stream is not None:
            words += " at each step" if self.stream == STEPS else f" at each step of {self.stream}"
        return (
            words
            + (", carried on to the next" if self.carried else "")
            + (", which sees later ones" if self.looks_ahead else "")
        )


class Characters(Protocol):
    """A text as tokens."""

    @property
    def text(self) -> str: ...

    @property
    def tokens(self) -> Sequence[int]: ...

    def positions(self, span: tuple[int, int]) -> range:
        """The tokens that overlap these characters."""


@dataclass(frozen=True)
class Batch:
    """The `inputs` of `count` examples, as the network takes them."""

    inputs: Any
    count: int
    masks: Mapping[str, Tensor] = field(default_factory=dict)  # For each stream (count, steps), False at padding.
    texts: Sequence[Characters] = ()
    seed: int = 0  # It fixes the network's own noise, so that edited and unedited passes get the same draws.
    sites: Mapping[SiteName, SiteInfo] | None = None  # In place of the network's, if they vary, as with image size.
    # For each site, masks (count, steps) of the states that the visits look at, and of those that they change.
    # A network may skip the other visits, and share the work that no change reaches. None stands for all states.
    visited: Mapping[SiteName, Tensor] | None = None
    changed: Mapping[SiteName, Tensor] | None = None


class Network(Protocol):
    """An adapter for one kind of network."""

    @property
    def name(self) -> str: ...

    @property
    def key(self) -> Any:
        """Plain values that tell it from other networks, as a hash of its weights does."""

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def batch_size(self) -> int:
        """The most examples that one pass should take."""

    def sites(self) -> Mapping[SiteName, SiteInfo]:
        """Returns all sites that can be read and changed, in the order that they run."""

    def encode(self, examples: Dataset) -> Batch: ...

    def forward(self, batch: Batch, sites: Collection[SiteName], visit: VisitApart, *, reads_only: bool = False) -> Any:
        """Returns the network's outputs, and visits each of the `sites` before anything reads it.

        With `reads_only`, the visits change nothing and the outputs are not used, so the pass may stop early.
        """

    def redrawn(self, seed: int) -> Self | None:
        """Returns the same architecture with freshly drawn weights, or None if it has no weights."""
