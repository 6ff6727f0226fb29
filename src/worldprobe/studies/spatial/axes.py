"""Are opposites opposed, and axes orthogonal? The paper's Tables 1, 6 and 7, and its Figures 1 and 8."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import combinations

from torch import Tensor
from torch.nn.functional import one_hot

from worldprobe.analysis.geometry import (
    centred,
    cosine,
    degrees,
    frame_margin,
    frame_scores,
    principal_components,
    unit,
)
from worldprobe.analysis.jackknife import Estimate
from worldprobe.analysis.readout import jackknife_weights
from worldprobe.studies.notes import Notes
from worldprobe.studies.spatial.decode import least_squares_probe
from worldprobe.studies.spatial.probes import (
    Subspace,
    code_probe,
    code_split,
    paper_probe,
    paper_subspace,
    relation_codes,
    ridge_probe,
    statements,
)
from worldprobe.studies.spatial.study import Condition, Study, per_layer
from worldprobe.studies.verdicts import FEWEST_OBJECTS, Comparison, Evidence

_SMALLEST_MARGIN = 0.4
_SMALLEST_LEAD = 0.1


@dataclass(frozen=True)
class _Directions:
    """`vectors` (replicates, relations, d), fitted on so many `rows`. The paper's probes have one replicate."""

    variant: str
    source: str
    vectors: Tensor
    rows: int

    def in_pca(self, dimensions: int) -> Tensor:
        if self.variant == "code":
            return principal_components(self.vectors[:, : 2 * dimensions], dimensions)[0]
        return Subspace.of(self.vectors, dimensions).vectors

    def spaces(self, notes: Notes, spans: list[int]) -> Iterator[tuple[Notes, Tensor]]:
        notes = notes.under(variant=self.variant, source=self.source)
        yield notes.under(space="raw"), self.vectors
        for dimensions in spans:
            yield notes.under(space="pca", dimensions=dimensions), self.in_pca(dimensions)


@per_layer
def _held_out_ridge(study: Study, condition: Condition, layer: int) -> _Directions:
    """Fitted afresh on the test objects, so that the layer and the penalty are chosen on other data."""
    test = statements(study, condition).where(split="test")
    alpha, targets = ridge_probe(study, condition, layer).probe.alpha, one_hot(relation_codes(test, condition))
    weights = jackknife_weights(test.states(layer), targets, alpha, test.jackknife)
    return _Directions("held_out", "ridge", weights, len(test.rows))


@per_layer
def _held_out_means(study: Study, condition: Condition, layer: int) -> _Directions:
    test = statements(study, condition).where(split="test")
    means = test.jackknife.class_means(test.states(layer), relation_codes(test, condition), len(condition.world.names))
    return _Directions("held_out", "means", centred(means), len(test.rows))


def _all_directions(study: Study, notes: Notes) -> Iterator[tuple[Notes, _Directions]]:
    for condition in study.conditions:
        train = statements(study, condition).train
        rows, code_rows = int(train.sum()), int(code_split(len(train), study.seed).sum())
        for layer in study.layers:
            for directions in (
                _Directions("paper", "softmax", paper_probe(study, condition, layer).weights.T[None], rows),
                _Directions(
                    "paper", "least_squares", least_squares_probe(study, condition, layer).weights.T[None], rows
                ),
                _Directions("code", "softmax", code_probe(study, condition, layer).weights.T[None], code_rows),
                _held_out_ridge(study, condition, layer),
                _held_out_means(study, condition, layer),
            ):
                yield notes.under(condition=condition.name, site=layer), directions


def _add_angle(notes: Notes, cosines: Tensor, rows: int, item: str) -> None:
    notes.add("cosine", Estimate(cosines, rows), item)
    notes.add("angle", Estimate(degrees(cosines), rows), item)


def run_inverse(study: Study, notes: Notes) -> None:
    world, names = study.model.world, study.model.world.names
    for at_layer, directions in _all_directions(study, notes):
        for here, vectors in directions.spaces(at_layer, world.spans):
            for one in range(0, vectors.shape[1], 2):
                opposition = cosine(vectors[:, one], -vectors[:, one + 1])
                _add_angle(here, opposition, directions.rows, f"{names[one]}/{names[one + 1]}")
            if here.labels["space"] == "pca":
                here.exhibit("vectors", items=names[: vectors.shape[1]], points=unit(vectors[0]))
            if here.labels.get("dimensions") == world.axes:
                scores = frame_scores(vectors)
                here.add("frame_score", Estimate(scores[:, 0], directions.rows))
                here.add("frame_margin", _margin(directions))
                here.add("wrong_pairing_score", Estimate(scores[:, 1:].amax(dim=1), directions.rows))
    for condition in study.conditions:
        for layer in study.layers:
            here = notes.under(variant="paper", condition=condition.name, site=layer, source="softmax")
            _boundaries(study, condition, layer, here.under(space="pca", dimensions=2))
            here.keep("subspace", paper_subspace(study, condition, layer, world.axes).basis)


def _boundaries(study: Study, condition: Condition, layer: int, notes: Notes) -> None:
    """Test sentences in the plane, and the line that bisects each pair of opposite vectors."""
    plane, names = paper_subspace(study, condition, layer, 2), condition.world.names[:4]
    reading = statements(study, condition).where(relation=names)
    points = plane.project(reading.states(layer))
    points -= points[reading.train].mean(dim=0)
    # States and weights have unrelated scales, so the states are drawn at the vectors' size.
    points *= plane.vectors.norm(dim=1).mean() / points[reading.train].norm(dim=1).mean().clamp(min=1e-30)
    points, labels = points[reading.test], relation_codes(reading, condition)[reading.test]
    for one in (0, 2):
        a, b = plane.vectors[one : one + 2]
        right = ((points - (a + b) / 2) @ (a - b) > 0) == (labels == one)
        accuracy = reading.jackknife.only(labels // 2 == one // 2).rate(right)
        notes.add("boundary_accuracy", accuracy, f"{names[one]}/{names[one + 1]}")
    notes.exhibit("boundaries", items=names, vectors=plane.vectors, labels=labels.tolist(), points=points)


def run_orthogonal(study: Study, notes: Notes) -> None:
    names = study.model.world.names
    for at_layer, directions in _all_directions(study, notes):
        for here, vectors in directions.spaces(at_layer, study.model.world.spans):
            pairs = [(a, b) for a, b in combinations(range(vectors.shape[1]), 2) if a // 2 != b // 2]
            cosines = cosine(vectors[:, [a for a, _ in pairs]], vectors[:, [b for _, b in pairs]])
            for (a, b), one_pair in zip(pairs, cosines.T, strict=True):
                _add_angle(here, one_pair, directions.rows, f"{names[a]}/{names[b]}")
            here.add("absolute_cosine", Estimate(cosines.abs().mean(dim=1), directions.rows))


def _margin(directions: _Directions) -> Estimate:
    return Estimate(frame_margin(directions.vectors), directions.rows)


def _training_margin(study: Study, condition: Condition, layer: int) -> float:
    return float(frame_margin(ridge_probe(study, condition, layer).probe.weights.T))


def _best_margin(study: Study, condition: Condition) -> tuple[int, Estimate]:
    layer = max(study.layers, key=partial(_training_margin, study, condition))
    return layer, _margin(_held_out_ridge(study, condition, layer))


def _with_caveat(finding: str, study: Study, layer: int, margin: Estimate) -> str:
    """On a handful of objects even planted axes can score 0. That must not read as a finding."""
    if margin.objects >= FEWEST_OBJECTS:
        return finding
    return (
        f"On the training objects the model's axes score {_training_margin(study, study.model, layer):.2f}. "
        f"The next scores are from a refit on a few test objects, which can lose real axes. {finding}"
    )


def geometric(study: Study) -> Evidence:
    layer, margin = _best_margin(study, study.model)
    means = _margin(_held_out_means(study, study.model, layer))
    finding = (
        f"On a scale where opposed, orthogonal axes score 1, the probe's weights at layer {layer} score "
        f"{margin.value:.2f} beyond wrong pairings, and the class means {means.value:.2f}"
    )
    comparison = Comparison("wrong pairings", margin, _SMALLEST_MARGIN)
    return Evidence([comparison], _with_caveat(finding, study, layer, margin), layer)


def learned(study: Study) -> Evidence:
    layer, margin = _best_margin(study, study.model)
    untrained, bag = (_best_margin(study, study.control(name))[1] for name in ("untrained", "embeddings"))
    comparisons = [
        # Two untrained networks differ by luck, so a lead counts only where there is a geometry to speak of.
        Comparison("wrong pairings", margin, _SMALLEST_MARGIN),
        # Without a frame, a PCA can jump when one object is left out. A control is credited with its best jump.
        Comparison("the untrained network", margin - float(untrained.replicates.max()), _SMALLEST_LEAD),
        Comparison("the bag of embeddings", margin - float(bag.replicates.max()), _SMALLEST_LEAD),
    ]
    finding = (
        f"The model's axes score {margin.value:.2f}, against {untrained.value:.2f} for the untrained network and "
        f"{bag.value:.2f} for a bag of its input embeddings"
    )
    return Evidence(comparisons, _with_caveat(finding, study, layer, margin), layer)
