"""Do the two objects lie at their own sides of the subspace? Section 5.3 of the paper."""

from worldprobe.analysis import centred, cosine, in_majority, unit, variance_explained
from worldprobe.core.context import Condition
from worldprobe.core.log import MeasurementLog
from worldprobe.papers.spatial.experiments.conditions import SpatialContext, conditions_on, opposites, world_of
from worldprobe.papers.spatial.experiments.probes import paper_probe, paper_subspace, relation_codes


def _locate(context: SpatialContext, condition: Condition, layer: int, dimensions: int, log: MeasurementLog) -> None:
    names = world_of(context, condition).names[: 2 * dimensions]
    subspace = paper_subspace(context, condition, layer, dimensions)
    means = {}
    for mention in ("first", "second", "first mention"):
        data = condition.read("mentions").where(read=mention, relation=names)
        here = log.under(tokens=mention)
        states = data.states(layer)
        stated = relation_codes(context, data)
        jackknife = data.jackknife
        # The second object is on the side opposite to the stated one.
        sides = opposites(world_of(context))[stated] if mention == "second" else stated
        means[mention] = subspace.project(centred(jackknife.class_means(states, sides, len(names))))
        alignment = cosine(means[mention], subspace.vectors)
        here.add("cosine", jackknife.estimate(alignment.mean(dim=1)))
        for name, one_side in zip(names, alignment.T, strict=True):
            here.add("cosine", jackknife.estimate(one_side), name)
        points = subspace.project(states - states.mean(dim=0))
        here.add("purity", jackknife.rate(in_majority(points, sides, len(names), context.seed)))
        size = points.norm(dim=1).mean().clamp(min=1e-30)
        objects = data.rows["second" if mention == "second" else "first"].tolist()
        here.plot_data("objects", items=names, labels=stated.tolist(), objects=objects, points=points / size)

    in_the_same_sentence = means["second"][:, opposites(world_of(context))[: len(names)]]
    log.add("mirror_cosine", jackknife.estimate(cosine(means["first"], -in_the_same_sentence).mean(dim=1)))
    weights = unit(paper_probe(context, condition, layer).weights.T[: len(names)])
    log.add_value("variance_explained", float(variance_explained(weights, 3)), len(names))


def run(context: SpatialContext, log: MeasurementLog, further: bool = False) -> None:
    log = log.under(variant="paper", source="softmax", space="pca")
    for condition in conditions_on(context, "mentions", further):
        for layer in context.shared.layers:
            for dimensions in world_of(context, condition).spans:
                here = log.under(condition=condition.name, site=layer, dimensions=dimensions)
                _locate(context, condition, layer, dimensions, here)
