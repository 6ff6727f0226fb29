"""The probes for the stated relation, and the subspace that they span. Most experiments start from these."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from worldprobe.analysis.geometry import principal_components, unit
from worldprobe.analysis.jackknife import Estimate
from worldprobe.analysis.readout import Readout, classify
from worldprobe.analysis.trained import SoftmaxProbe, fit_softmax
from worldprobe.studies.spatial.study import Condition, Reading, Study, codes, per_layer, read, remembered

CODE_BATCH = 1024


@remembered
def statements(study: Study, condition: Condition, token: str = "last") -> Reading:
    return read(study, condition, "statements").where(read=token)


def relation_codes(reading: Reading, condition: Condition) -> Tensor:
    return codes(reading.rows["relation"].tolist(), condition.world.names)


@per_layer
def ridge_probe(study: Study, condition: Condition, layer: int) -> Readout:
    reading = statements(study, condition)
    return classify(reading.states(layer), relation_codes(reading, condition), reading.train, reading.validation)


@per_layer
def paper_probe(study: Study, condition: Condition, layer: int) -> SoftmaxProbe:
    reading = statements(study, condition)
    states, labels = reading.states(layer), relation_codes(reading, condition)
    held_out = (states[reading.validation], labels[reading.validation])
    return fit_softmax(states[reading.train], labels[reading.train], validation=held_out, seed=study.seed)


def code_split(rows: int, seed: int) -> Tensor:
    """The authors' code trains on a random 80% of sentences, whatever their objects: a mask (rows,)."""
    return torch.randperm(rows, generator=torch.Generator().manual_seed(seed)) < 0.8 * rows


@per_layer
def code_probe(study: Study, condition: Condition, layer: int) -> SoftmaxProbe:
    reading = statements(study, condition, "period")
    train = code_split(len(reading.rows), study.seed)
    states, labels = reading.states(layer)[train], relation_codes(reading, condition)[train]
    return fit_softmax(states, labels, bias=False, batch_size=CODE_BATCH, seed=study.seed)


@dataclass(frozen=True)
class Subspace:
    """An orthonormal `basis` (dimensions, d), and the relations' `vectors` (2 * dimensions, dimensions) in it."""

    vectors: Tensor
    basis: Tensor

    @classmethod
    def of(cls, directions: Tensor, dimensions: int) -> "Subspace":
        """A PCA of the unit `directions` (..., relations, d) of the first axes."""
        return cls(*principal_components(unit(directions[..., : 2 * dimensions, :].double()), dimensions))

    def project(self, states: Tensor) -> Tensor:
        return states.double() @ self.basis.mT

    @property
    def directions(self) -> Tensor:
        """The vectors mapped back to the residual stream: (relations, d)."""
        return self.vectors @ self.basis


def paper_subspace(study: Study, condition: Condition, layer: int, dimensions: int) -> Subspace:
    return Subspace.of(paper_probe(study, condition, layer).weights.T, dimensions)


def accuracy_of(readout: Readout, reading: Reading, labels: Tensor) -> Estimate:
    return reading.jackknife.rate((readout.labels == labels)[reading.test])


def at_best_layer(
    layers: Iterable[int], readout: Callable[[int], Readout], reading: Reading, labels: Tensor
) -> tuple[int, Estimate]:
    """The layer that is most accurate on validation objects, or among equals errs least, and its test accuracy."""

    def merit(layer: int) -> tuple[int, float]:
        return int((readout(layer).labels == labels)[reading.validation].sum()), -readout(layer).validation_error

    layer = max(layers, key=merit)
    return layer, accuracy_of(readout(layer), reading, labels)
