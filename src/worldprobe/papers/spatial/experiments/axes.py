"""Are opposites opposed, and axes orthogonal? The paper's Tables 1, 6 and 7, and its Figures 1 and 8."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from worldprobe.analysis import (
    centred,
    frame_margin,
    frame_scores,
    jackknife_weights,
    principal_components,
    unit,
)
from worldprobe.analysis.geometry import principal_cosines
from worldprobe.analysis.jackknife import Estimate
from worldprobe.analysis.ridge import RidgeProbe
from worldprobe.core.claims import Contrast, Evidence
from worldprobe.core.comparisons import against_twins
from worldprobe.core.context import Condition
from worldprobe.core.geometry.angles import add_angle
from worldprobe.core.log import MeasurementLog
from worldprobe.papers.spatial.experiments.conditions import SpatialContext, per_layer, world_of
from worldprobe.papers.spatial.experiments.decode import above_chance, least_squares_probe, relation_read
from worldprobe.papers.spatial.experiments.probes import (
    SpatialSubspace,
    code_probe,
    code_split,
    paper_probe,
    paper_subspace,
    relation_codes,
    relation_scan,
    statements,
)

_SMALLEST_MARGIN = 0.4
_SMALLEST_LEAD = 0.1
_BEYOND_A_JUMP = 0.15
# Untrained draws of one real network have scored from 0.04 to 0.52, so a single one cannot stand for them.
_TWINS_SPREAD = 0.25
_MOST_TWINS = 8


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
        return SpatialSubspace.of(self.vectors, dimensions).vectors

    def spaces(self, log: MeasurementLog, spans: list[int]) -> Iterator[tuple[MeasurementLog, Tensor]]:
        log = log.under(variant=self.variant, source=self.source)
        yield log.under(space="raw"), self.vectors
        for dimensions in spans:
            yield log.under(space="pca", dimensions=dimensions), self.in_pca(dimensions)


@per_layer
def _held_out_ridge(context: SpatialContext, condition: Condition, layer: int) -> _Directions:
    """Fits the ridge probe again on the test objects, so that other data has chosen its layer and its penalty."""
    test = statements(context, condition).where(split="test")
    alpha = relation_scan(context, condition).probe(layer).alpha
    targets = one_hot(relation_codes(context, test))
    weights = jackknife_weights(test.states(layer), targets, alpha, test.jackknife)
    return _Directions("held_out", "ridge", weights, len(test.rows))


@per_layer
def _held_out_means(context: SpatialContext, condition: Condition, layer: int) -> _Directions:
    test = statements(context, condition).where(split="test")
    means = test.jackknife.class_means(
        test.states(layer), relation_codes(context, test), len(world_of(context, condition).names)
    )
    return _Directions("held_out", "means", centred(means), len(test.rows))


def _all_directions(context: SpatialContext, log: MeasurementLog) -> Iterator[tuple[MeasurementLog, _Directions]]:
    for condition in context.conditions:
        train = statements(context, condition).train
        rows = int(train.sum())
        code_rows = int(code_split(len(train), context.seed).sum())
        for layer in context.shared.layers:
            for directions in (
                _Directions("paper", "softmax", paper_probe(context, condition, layer).weights.T[None], rows),
                _Directions(
                    "paper", "least_squares", least_squares_probe(context, condition, layer).weights.T[None], rows
                ),
                _Directions("code", "softmax", code_probe(context, condition, layer).weights.T[None], code_rows),
                _held_out_ridge(context, condition, layer),
                _held_out_means(context, condition, layer),
            ):
                yield log.under(condition=condition.name, site=layer), directions


def run_inverse(context: SpatialContext, log: MeasurementLog) -> None:
    world = world_of(context)
    names = world.names
    for at_layer, directions in _all_directions(context, log):
        for here, vectors in directions.spaces(at_layer, world.spans):
            for one in range(0, vectors.shape[1], 2):
                opposition = principal_cosines(vectors[:, [one]], -vectors[:, [one + 1]])[:, 0]
                add_angle(here, Estimate(opposition, directions.rows), f"{names[one]}/{names[one + 1]}")
            if here.labels["space"] == "pca":
                here.plot_data("vectors", items=names[: vectors.shape[1]], points=unit(vectors[0]))
            if here.labels.get("dimensions") == world.axes:
                scores = frame_scores(vectors)
                here.add("frame_score", Estimate(scores[:, 0], directions.rows))
                here.add("frame_margin", _margin(directions))
                here.add("wrong_pairing_score", Estimate(scores[:, 1:].amax(dim=1), directions.rows))
    for condition in context.conditions:
        held_out = log.under(variant="held_out", source="ridge", condition=condition.name)
        held_out.show_by_site("the ridge weights as axes", "frame_margin", _best_margin(context, condition)[0])
        for layer in context.shared.layers:
            here = log.under(variant="paper", condition=condition.name, site=layer, source="softmax")
            _boundaries(context, condition, layer, here.under(space="pca", dimensions=2))
            here.save("subspace", paper_subspace(context, condition, layer, world.axes).basis)


def _boundaries(context: SpatialContext, condition: Condition, layer: int, log: MeasurementLog) -> None:
    """Test sentences in the plane, and the line that bisects each pair of opposite vectors."""
    plane = paper_subspace(context, condition, layer, 2)
    names = world_of(context, condition).names[:4]
    data = statements(context, condition).where(relation=names)
    points = plane.project(data.states(layer))
    points -= points[data.train].mean(dim=0)
    # States and weights have unrelated scales, so the states are drawn at the vectors' size.
    points *= plane.vectors.norm(dim=1).mean() / points[data.train].norm(dim=1).mean().clamp(min=1e-30)
    points = points[data.test]
    labels = relation_codes(context, data)[data.test]
    for one in (0, 2):
        a, b = plane.vectors[one : one + 2]
        right = ((points - (a + b) / 2) @ (a - b) > 0) == (labels == one)
        accuracy = data.jackknife.only(labels // 2 == one // 2).rate(right)
        log.add("boundary_accuracy", accuracy, f"{names[one]}/{names[one + 1]}")
    log.plot_data("boundaries", items=names, vectors=plane.vectors, labels=labels.tolist(), points=points)


def run_orthogonal(context: SpatialContext, log: MeasurementLog) -> None:
    names = world_of(context).names
    for at_layer, directions in _all_directions(context, log):
        for here, vectors in directions.spaces(at_layer, world_of(context).spans):
            pairs = [(a, b) for a, b in combinations(range(vectors.shape[1]), 2) if a // 2 != b // 2]
            cosines = torch.cat([principal_cosines(vectors[:, [a]], vectors[:, [b]]) for a, b in pairs], dim=1)
            for (a, b), one_pair in zip(pairs, cosines.T, strict=True):
                add_angle(here, Estimate(one_pair, directions.rows), f"{names[a]}/{names[b]}")
            here.add("absolute_cosine", Estimate(cosines.abs().mean(dim=1), directions.rows))


def _margin(directions: _Directions) -> Estimate:
    return Estimate(frame_margin(directions.vectors), directions.rows)


def _training_margin(probe: RidgeProbe) -> float:
    return float(frame_margin(probe.weights.T))


def _best_margin(context: SpatialContext, condition: Condition) -> tuple[int, Estimate]:
    layer = int(
        relation_scan(context, condition).choose(lambda _, probe: _training_margin(probe), context.shared.layers)
    )
    labels = {"variant": "held_out", "source": "ridge", "condition": condition.name, "metric": "frame_margin"}
    return layer, _margin(_held_out_ridge(context, condition, layer)).labelled(site=layer, **labels)


def _with_bounded_jumps(margin: Estimate) -> Estimate:
    """Shrinks the jackknife's replicates, so that the upper bound lies at most a little past the largest jump.

    Where the directions form no axes, their PCA can jump when one object is left out. A jackknife would magnify that
    jump many times.
    """
    moves = margin.replicates - margin.value
    reach = margin.bounds(Contrast.tail)[1] - margin.value
    furthest = float(moves.abs().max()) + _BEYOND_A_JUMP
    return replace(margin, replicates=margin.value + moves * furthest / max(reach, furthest))


def _with_caveat(finding: str, context: SpatialContext, layer: int, margin: Estimate) -> str:
    """Adds the training score if the test objects are few, since on those even real axes can score 0."""
    if margin.clusters >= Contrast.fewest_clusters:
        return finding
    trained = _training_margin(relation_scan(context, context.model).probe(layer))
    return (
        f"On the training objects the model's axes score {trained:.2f}. "
        f"The next scores are from a refit on a few test objects, which can lose real axes. {finding}"
    )


def _over_wrong_pairings(margin: Estimate) -> Contrast:
    return Contrast("wrong pairings", margin, 0, _SMALLEST_MARGIN)


def geometric(context: SpatialContext) -> Evidence:
    layer, margin = _best_margin(context, context.model)
    means = _margin(_held_out_means(context, context.model, layer))
    finding = (
        f"On a scale where opposed, orthogonal axes score 1, the probe's weights at layer {layer} score "
        f"{margin.value:.2f} beyond wrong pairings, and the class means {means.value:.2f}"
    )
    return Evidence(
        [_over_wrong_pairings(margin)],
        _with_caveat(finding, context, layer, margin),
        layer,
        presumes=above_chance(context),
        positive_control=relation_read(context),
        quoted={"the class means": means.labelled(**margin.labels).labelled(source="means")},
    )


def learned(context: SpatialContext) -> Evidence:
    def measure(twin: Condition) -> tuple[float, Estimate]:
        layer, margin = _best_margin(context, twin)
        # With no frame its PCA jumps from one replicate to the next. The spread of the draws shows its noise better.
        steady = replace(margin, replicates=margin.replicates[:1].expand_as(margin.replicates))
        return _training_margin(relation_scan(context, twin).probe(layer)), steady

    layer, margin = _best_margin(context, context.model)
    most = _MOST_TWINS if _over_wrong_pairings(margin).verdict == "supported" else 1
    twins = against_twins(context, margin, measure, _SMALLEST_LEAD, spread=_TWINS_SPREAD, most=most, any_draw=False)
    return _ahead(context, layer, twins, f"At its own best layer, {twins.comparator}")


def beyond_inputs(context: SpatialContext) -> Evidence:
    layer, margin = _best_margin(context, context.model)
    bag = _with_bounded_jumps(_best_margin(context, context.controls["embeddings"])[1])
    lead = Contrast("the bag of embeddings", margin, bag, _SMALLEST_LEAD)
    return _ahead(context, layer, lead, "A bag of the input embeddings")


def _ahead(context: SpatialContext, layer: int, lead: Contrast, rival: str) -> Evidence:
    """Returns the evidence for a `lead` over a rival. It also requires that the model's directions form axes.

    Two scores of directions that form none differ only by chance.
    """
    margin = lead.score
    finding = (
        f"At layer {layer} the model's axes score {margin.value:.2f}. {rival} has {(margin - lead.effect).value:.2f}"
    )
    return Evidence(
        [_over_wrong_pairings(margin), lead],
        _with_caveat(finding, context, layer, margin),
        layer,
        presumes=above_chance(context),
        positive_control=relation_read(context),
    )
