"""The recorded episodes, the subjects that see them, and the probes that several experiments share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal, Protocol

import pandas as pd
import torch
from torch import Tensor

from worldprobe.analysis.streamed_mlp import fit_streamed_mlp
from worldprobe.analysis.streaming import Stream, collect, fit_streamed_ridge, only
from worldprobe.dreamer.distributions import stream, stream_seed
from worldprobe.dreamer.dynamics import State
from worldprobe.runs.activations import Activations
from worldprobe.studies.agent.splits import Reading, Split
from worldprobe.studies.agent.targets import baselines_of, borrowed_rows, targets_of
from worldprobe.studies.notes import Notes

MAIN = ("position", "time")
WEIGHT_DECAYS = (0.01, 0.03, 0.1, 0.3)

View = Literal["history", "lone", "paper"]
"""The episodes with the state carried; their frames one by one; and the paper's set of lone frames."""

Edit = Callable[[Tensor], Tensor]
"""Changes `deter` (N, D)."""


class Imagination(Protocol):
    def frames(self, start: State, actions: Tensor, steps: Sequence[int], edit: Edit | None = None) -> Tensor:
        """The dream from `start` (N, ...) under `actions` (H, N), at some `steps`: (steps, N, rows, columns, 3).

        Pixels are in [0, 1]. Every call makes the same draws, and `edit` is applied after every step.
        """

    def policy(self, state: State) -> Tensor:
        """Logits (N, A)."""


@dataclass(frozen=True, eq=False)
class Condition:
    name: str
    read: Callable[[View], Activations]
    checkpoint: int | None = None
    imagination: Imagination | None = None

    @property
    def sites(self) -> list[str]:
        return list(map(str, self.read("history").sites))

    def states(self, site: str, view: View = "history") -> Stream:
        return partial(self.read(view).blocks, site)

    def label(self, notes: Notes, **labels: Any) -> Notes:
        own = {} if self.checkpoint is None else {"checkpoint": self.checkpoint}
        return notes.under(**({"condition": self.name} | own | labels))


@dataclass(eq=False)
class Study:
    rows: pd.DataFrame
    images: Callable[[Tensor], Tensor]  # row numbers (m,) to uint8 (m, rows, columns, 3)
    terrain: Callable[[int], Tensor]  # an episode's number to its map, uint8 (y, x, 3)
    models: Sequence[Condition]  # one for each checkpoint, oldest first
    untrained: Condition
    pixels: Condition
    seed: int
    draws: int  # of the controls for each edit
    _fitted: dict[Any, Any] = field(default_factory=dict)

    @property
    def model(self) -> Condition:
        """The one that the verdicts are about."""
        return self.models[-1]

    @property
    def conditions(self) -> list[Condition]:
        return [*self.models, self.untrained, self.pixels]

    @cached_property
    def split(self) -> Split:
        return Split(self.rows, "episodes", self.seed)

    @cached_property
    def targets(self) -> dict[str, Tensor]:
        targets, null = targets_of(self.rows), self.null_rows(0)
        return targets | {f"shuffled {name}": targets[name][null] for name in (*MAIN, "move")}

    def null_rows(self, draw: int) -> Tensor:
        groups = self.split.validation + 2 * self.split.test
        return borrowed_rows(self.rows, groups, stream(self.seed, "null", draw))

    def once(self, compute: Callable[[], Any], *key: object) -> Any:
        if key not in self._fitted:
            self._fitted[key] = compute()
        return self._fitted[key]

    def ridge(self, condition: Condition, site: str) -> dict[str, Reading]:
        """For every target."""
        return self.once(lambda: read_by_ridge(condition.states(site), self.targets, self.split), condition, site)

    def mlp(self, condition: Condition, site: str, target: str) -> Reading:
        fit = partial(read_by_mlp, condition.states(site), self.targets[target], self.split, self.seed)
        return self.once(fit, condition, site, target)

    @cached_property
    def baselines(self) -> dict[str, dict[str, Reading]]:
        def read(target: str, features: Tensor) -> Reading:
            block = [(torch.arange(len(features)), features)]
            return read_by_ridge(lambda: block, {target: self.targets[target]}, self.split)[target]

        return {
            name: {target: read(target, features) for target, features in served.items()}
            for name, served in baselines_of(self.rows).items()
        }

    def each_site(self, notes: Notes, conditions: Sequence[Condition]) -> Iterator[tuple[Condition, str, Notes]]:
        for condition in conditions:
            for site in condition.sites:
                yield condition, site, condition.label(notes, site=site)

    def sample(self, chosen: Tensor, most: int, purpose: str) -> Tensor:
        """A mask of at most so many of the `chosen` (n,) rows."""
        rows = chosen.nonzero()[:, 0]
        kept = rows[torch.randperm(len(rows), generator=stream(self.seed, purpose))[:most]]
        return torch.zeros_like(chosen).index_fill_(0, kept, True)


def read_by_ridge(states: Stream, targets: Mapping[str, Tensor], split: Split) -> dict[str, Reading]:
    probes = fit_streamed_ridge(only(states, split.train), only(states, split.validation), targets)
    weights = torch.cat([probe.weights for probe in probes.values()], 1)
    products = collect(only(states, ~split.train), lambda block: block @ weights)
    parts = products.split([target.shape[1] for target in targets.values()], 1)
    return {
        name: split.reading(part + probe.bias, targets[name], probe.weights)
        for (name, probe), part in zip(probes.items(), parts, strict=True)
    }


def read_by_mlp(states: Stream, target: Tensor, split: Split, seed: int) -> Reading:
    train, validation = only(states, split.train), only(states, split.validation)
    probe = fit_streamed_mlp(train, validation, target, WEIGHT_DECAYS, stream_seed(seed, "mlp"))
    return split.reading(collect(only(states, ~split.train), probe.predict), target)
