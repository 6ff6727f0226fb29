"""The probes for the stated relation, and the subspace that they span. Most experiments start from these.

The paper's probes keep its schedule whether or not they converge, so they give no warning. No verdict rests on them.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from worldprobe.analysis import principal_components, unit
from worldprobe.analysis.trained import SoftmaxProbe, fit_softmax
from worldprobe.core.context import Condition, Observations, further_twins
from worldprobe.core.dataset import Dataset
from worldprobe.core.scan import Scan
from worldprobe.papers.spatial.experiments.conditions import (
    RIDGE,
    SpatialContext,
    codes,
    per_layer,
    remembered,
    world_of,
)

CODE_BATCH = 1024


@remembered
def statements(context: SpatialContext, condition: Condition, token: str = "last") -> Observations:
    """A further twin serves only a verdict, and none rests on the period."""
    table = "last_words" if condition in further_twins(context) else "statements"
    return condition.read(table).where(read=token)


def relation_codes(context: SpatialContext, data: Dataset) -> Tensor:
    return codes(data.rows["relation"].tolist(), world_of(context).names)


@remembered
def relation_scan(context: SpatialContext, condition: Condition) -> Scan:
    return statements(context, condition).scan(RIDGE)["all"]


@per_layer
def paper_probe(context: SpatialContext, condition: Condition, layer: int) -> SoftmaxProbe:
    data = statements(context, condition)
    states = data.states(layer)
    labels = relation_codes(context, data)
    held_out = (states[data.validation], labels[data.validation])
    return fit_softmax(states[data.train], labels[data.train], validation=held_out, seed=context.seed, warn=False)


def code_split(rows: int, seed: int) -> Tensor:
    """The authors' code trains on a random 80% of sentences, whatever their objects: a mask (rows,)."""
    return torch.randperm(rows, generator=torch.Generator().manual_seed(seed)) < 0.8 * rows


@per_layer
def code_probe(context: SpatialContext, condition: Condition, layer: int) -> SoftmaxProbe:
    data = statements(context, condition, "period")
    train = code_split(len(data.rows), context.seed)
    states = data.states(layer)[train]
    labels = relation_codes(context, data)[train]
    return fit_softmax(states, labels, bias=False, batch_size=CODE_BATCH, seed=context.seed, warn=False)


@dataclass(frozen=True)
class SpatialSubspace:
    """An orthonormal `basis` (dimensions, d), and the relations' `vectors` (2 * dimensions, dimensions) in it."""

    vectors: Tensor
    basis: Tensor

    @classmethod
    def of(cls, directions: Tensor, dimensions: int) -> "SpatialSubspace":
        """A PCA of the unit `directions` (..., relations, d) of the first axes."""
        return cls(*principal_components(unit(directions[..., : 2 * dimensions, :].double()), dimensions))

    def project(self, states: Tensor) -> Tensor:
        return states.double() @ self.basis.mT

    @property
    def directions(self) -> Tensor:
        """The vectors mapped back to the residual stream: (relations, d)."""
        return self.vectors @ self.basis


def paper_subspace(context: SpatialContext, condition: Condition, layer: int, dimensions: int) -> SpatialSubspace:
    return SpatialSubspace.of(paper_probe(context, condition, layer).weights.T, dimensions)
