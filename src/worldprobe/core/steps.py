"""The steps of examples, as the rows of a dataset."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from worldprobe.core.fingerprints import content_key

if TYPE_CHECKING:
    from worldprobe.core.dataset import Dataset


@dataclass(frozen=True, eq=False)
class Steps:
    """The inputs of a dataset of steps. Row i is `step[i]` of the row `example[i]` of the dataset `examples`."""

    examples: Any  # A `Dataset` that has a mask.
    example: Tensor  # (m,)
    step: Tensor  # (m,)

    def __len__(self) -> int:
        return len(self.example)

    def __getitem__(self, rows: Any) -> "Steps":
        return Steps(self.examples, self.example[rows], self.step[rows])

    @property
    def key(self) -> str:
        return content_key([self.examples._inputs_key, self.example, self.step])

    def batches(self, size: int) -> list[Tensor]:
        """Row numbers, with all those of about `size` examples together."""
        _, counts = self.example.unique(return_counts=True)
        sizes = [int(part.sum()) for part in even_parts(counts, size)]
        return list(self.example.argsort(stable=True).split(sizes))


def even_parts(values: Tensor, most: int) -> list[Tensor]:
    """Cuts the `values` into even parts of about `most` rows.

    None has a single row unless all do, since many networks squeeze the axis of such a batch away.
    """
    return list(values.tensor_split(max(1, min(math.ceil(len(values) / most), len(values) // 2))))


def evenly(values: Tensor, most: int) -> list[int]:
    """At most so many of the distinct `values`, evenly spread from the least to the greatest."""
    distinct = values.unique()
    return distinct[torch.linspace(0, len(distinct) - 1, min(most, len(distinct))).round().long()].tolist()


def common_values(values: Tensor) -> Tensor:
    """The distinct `values` that come up at least half as often as the commonest does, in rising order."""
    distinct, counts = values.unique(return_counts=True)
    return distinct[2 * counts >= counts.max()]


def last_steps(mask: Tensor) -> Tensor:
    """Returns the last real step (n,) of each example of a `mask` (n, steps)."""
    return (mask * torch.arange(mask.shape[1])).argmax(dim=1)


def are_aligned(mask: Tensor) -> bool:
    """Whether all examples of the `mask` (n, steps) have the same steps."""
    return bool((mask == mask[0]).all())


def step_columns(mask: Tensor, step: int) -> Tensor:
    """The column (n,) in which each example of the `mask` (n, steps) has this `step`, or -`step` from its end.

    Where the examples' steps differ, it counts each one's own, and an example that is too short gives its nearest.
    """
    if are_aligned(mask) and step >= 0:
        return torch.full((len(mask),), step)
    lengths = mask.sum(dim=1)
    rank = (lengths + step).clamp_min(0) if step < 0 else (lengths - 1).clamp_max(step)
    return (mask.cumsum(dim=1) <= rank[:, None]).sum(dim=1)


def example_numbers(dataset: "Dataset") -> Tensor:
    """Which example each row is, or is a step of: (len(dataset),)."""
    return dataset.inputs.example if isinstance(dataset.inputs, Steps) else torch.arange(len(dataset))


def sample_examples(dataset: "Dataset", among: Tensor, most: int, generator: torch.Generator) -> Tensor:
    """The numbers of the rows that the mask `among` marks, for at most `most` examples that are drawn at random."""
    example = example_numbers(dataset)
    present = example[among].unique()
    chosen = present[torch.randperm(len(present), generator=generator)[:most]]
    return (among & torch.isin(example, chosen)).nonzero()[:, 0]
