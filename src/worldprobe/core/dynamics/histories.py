"""Recorded steps from which a network can go on, under the inputs that followed another step."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Jackknife
from worldprobe.core.context import Condition
from worldprobe.core.dataset import Dataset, jackknife_at
from worldprobe.core.dynamics.step_inputs import StepInputs, Tensors
from worldprobe.core.dynamics.values import TargetValues, hashes
from worldprobe.core.scan import readable_sites
from worldprobe.core.sites import Intervention
from worldprobe.core.steps import common_values
from worldprobe.core.targets import Target
from worldprobe.store.activations import SiteName

NO_ROW = -1
_SHORTEST_HORIZON = 2
_CUTS = 3


class Unsuited(Exception):
    """The data or the network does not allow a test. The message completes the words "This needs"."""


class SplicedRows(NamedTuple):
    """Row numbers (m,). Each splice has the history up to its `earlier` row, and the inputs after its `later` one."""

    earlier: Tensor
    later: Tensor

    def take(self, chosen: Tensor) -> "SplicedRows":
        return SplicedRows(self.earlier[chosen], self.later[chosen])

    @property
    def unspliced(self) -> "SplicedRows":
        """The later rows, each after its own history."""
        return SplicedRows(self.later, self.later)


class Histories(ABC):
    """The recorded steps of a `model`. Each row of its `data` is one `step` (rows,) of one `example` (rows,).

    `truth` has every target at every row, and together they are taken to be the world's state. Wherever an axis has
    1 + horizon places, the first is the step of the splice, and the others are the steps after it.
    """

    longest_horizon = 5
    first_output = 0  # The first of those places at which it has outputs.

    def __init__(
        self, model: Condition, data: Dataset, truth: Mapping[str, Target], example: Tensor, step: Tensor
    ) -> None:
        self.model = model
        self.data = data
        self.example = example
        self.step = step
        self._truth = truth
        self._row_at = torch.full((int(example.max()) + 1, int(step.max()) + 2), NO_ROW)
        is_known = torch.stack([target.known for target in truth.values()]).all(dim=0)
        self._row_at[example[is_known], step[is_known]] = is_known.nonzero()[:, 0]

    @cached_property
    def values(self) -> dict[str, TargetValues]:
        return {name: TargetValues(target) for name, target in self._truth.items()}

    @cached_property
    def states(self) -> Tensor:
        """A label (rows,) that rows share if they are equal in every target."""
        return hashes([one.labels for one in self.values.values()], len(self.data)).unique(return_inverse=True)[1]

    def following(self, rows: Tensor, count: int) -> Tensor:
        """The `rows` (m,) and those of the next steps, as (m, 1 + count), with `NO_ROW` from the first gap on."""
        steps = (self.step[rows, None] + torch.arange(1 + count)).clamp_max(self._row_at.shape[1] - 1)
        found = self._row_at[self.example[rows, None], steps]
        return found.where((found == NO_ROW).cumsum(dim=1) == 0, NO_ROW)

    @cached_property
    def moves(self) -> Tensor:
        """Each row that has a next step, beside the row of that step: (m, 2)."""
        pairs = self.following(torch.arange(len(self.data)), 1)
        return pairs[pairs[:, 1] != NO_ROW]

    @cached_property
    def _steps_left(self) -> Tensor:
        """How many steps (rows,) follow each row without a gap, up to twice the longest horizon."""
        return (self.following(torch.arange(len(self.data)), 2 * self.longest_horizon) != NO_ROW).sum(dim=1) - 1

    @cached_property
    def horizon(self) -> int:
        """The number of steps that are followed after a splice. It leaves a typical example as many before it."""
        longest = torch.zeros(len(self._row_at), dtype=torch.long)
        longest.scatter_reduce_(0, self.example, self._steps_left + 1, "amax")
        horizon = min(self.longest_horizon, int(longest[self.example.unique()].median()) // 2)
        if horizon < _SHORTEST_HORIZON:
            raise Unsuited(f"examples that have the truth at {2 * _SHORTEST_HORIZON} or more steps in a row")
        return horizon

    @property
    def late(self) -> slice:
        """The later half of the horizon, as places among its 1 + horizon."""
        return slice(self.horizon // 2 + 1, None)

    @cached_property
    def cuts(self) -> list[int]:
        """The steps at which histories are spliced: a few in the later half of those that most examples go on from."""
        steps = common_values(self.step[self._steps_left >= self.horizon])
        return steps[torch.linspace(len(steps) // 2, len(steps) - 1, _CUTS).long().unique()].tolist()

    def rows_at(self, step: int, split: str) -> Tensor:
        """The numbers of the `split`'s rows at this `step` that go on for the whole horizon."""
        return (getattr(self.data, split) & (self.step == step) & (self._steps_left >= self.horizon)).nonzero()[:, 0]

    def jackknife(self, *members: Tensor) -> Jackknife:
        """The jackknife over m cases. Each has a test row from each of the `members` (m,), and is left out with any."""
        return Jackknife(torch.stack([jackknife_at(self.data, rows).kept for rows in members]).prod(dim=0))

    def site_of(self, target: str) -> SiteName:
        """The site at which the `target` is read after a splice."""
        return self.model.scan(target).site

    def sites_to_edit(self, target: str) -> list[SiteName]:
        """The carried states. Unless one of those is seen to hold the `target`, also the sites that do."""
        carried = list(self.model.subject.carried_sites())
        readable = readable_sites(self.model.scan(target))
        return carried if set(carried) & set(readable) else [*carried, *readable]

    def readings(self, splices: SplicedRows, target: str) -> Tensor:
        """Returns what the frozen probe reads of the encoded `target` after each splice: (m, 1 + horizon, k)."""
        site = self.site_of(target)
        probe = self.model.scan(target).probe(site)
        parts = [self.read(splices.take(batch), site) for batch in self.batches(len(splices.later))]
        return torch.cat([probe.predict(part.flatten(0, 1)).unflatten(0, part.shape[:2]) for part in parts])

    def share_read_later(self, splices: SplicedRows, target: str) -> float:
        """The R² of the frozen probe in the later half of the horizon, against the truth after the later rows."""
        values = self.values[target]
        truth = values.of(self.following(splices.later, self.horizon)[:, self.late])
        errors = values.scaled(self.readings(splices, target)[:, self.late]) - truth
        return float(1 - errors.square().sum() / (truth - truth.mean(dim=0)).square().sum())

    @abstractmethod
    def inputs_into(self, rows: Tensor) -> list[Tensor]:
        """What took the world from the step before into each of the `rows` (m,). Each part is (m, ...)."""

    @abstractmethod
    def pasts(self, rows: Tensor) -> Tensor:
        """Returns a label (m,) that `rows` (m,) of one step share if their inputs are the same up to there."""

    @abstractmethod
    def batches(self, count: int) -> Sequence[Tensor]:
        """The numbers below `count`, in order, in parts of as many splices as can be run together."""

    @abstractmethod
    def held_at(self, rows: Tensor, sites: Sequence[SiteName]) -> dict[SiteName, Tensor]:
        """The states (m, d) of each of the `sites`, at these recorded `rows` (m,)."""

    @abstractmethod
    def run(self, splices: SplicedRows, edits: Sequence[Intervention] = ()) -> Any:
        """The outputs for one batch. The `edits` have a row for each splice, and are made at its step."""

    @abstractmethod
    def read(self, splices: SplicedRows, site: SiteName) -> Tensor:
        """Returns the states (m, 1 + horizon, d) at this `site` for one batch of `splices`, on the CPU."""

    @abstractmethod
    def outputs(self, splices: SplicedRows) -> list[Tensor]:
        """Returns each output (m, 1 + horizon, k) for one batch, in the form in which two of them are compared."""

    @abstractmethod
    def output_words(self) -> str:
        """Returns words for what `outputs` gives. It raises `Unsuited` if there is no output at each step."""

    @abstractmethod
    def preferences(self, outputs: Any, later: Tensor, unrelated: Tensor, target: str) -> Tensor:
        """Returns how much better (1 + horizon, m) the `outputs` of `run` fit the `target` after the `later` rows (m,).

        The comparison is with the `target` after the `unrelated` rows (m, several).
        """


class DrivableHistories(Histories):
    """Histories that can also go on under inputs that no example had. `inputs` are the recorded ones."""

    inputs: StepInputs

    @abstractmethod
    def read_routes(self, starts: Tensor, inputs: Tensors, is_real: Tensor, site: SiteName) -> Tensor:
        """Returns the states (r, d) at the steps that `is_real` (m, 1 + h) marks, on one batch of routes.

        They set out from the rows `starts` (m,), and their `inputs` are those of m whole examples.
        """
