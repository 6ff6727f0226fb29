"""Do the two objects lie at their own sides of the subspace? Section 5.3 of the paper."""

import torch

from worldprobe.analysis.geometry import centred, cosine, in_majority, unit, variance_explained
from worldprobe.studies.notes import Notes
from worldprobe.studies.spatial.probes import paper_probe, paper_subspace, relation_codes
from worldprobe.studies.spatial.study import Condition, Study, read


def _locate(study: Study, condition: Condition, layer: int, dimensions: int, notes: Notes) -> None:
    names, subspace = condition.world.names[: 2 * dimensions], paper_subspace(study, condition, layer, dimensions)
    means = {}
    for mention in ("first", "second", "first mention"):
        reading = read(study, condition, "mentions").where(read=mention, relation=names)
        here = notes.under(tokens=mention)
        states, stated, jackknife = reading.states(layer), relation_codes(reading, condition), reading.jackknife
        # The second object is on the side opposite to the stated one.
        sides = stated ^ 1 if mention == "second" else stated
        means[mention] = subspace.project(centred(jackknife.class_means(states, sides, len(names))))
        alignment = cosine(means[mention], subspace.vectors)
        here.add("cosine", jackknife.estimate(alignment.mean(dim=1)))
        for name, one_side in zip(names, alignment.T, strict=True):
            here.add("cosine", jackknife.estimate(one_side), name)
        points = subspace.project(states - states.mean(dim=0))
        here.add("purity", jackknife.rate(in_majority(points, sides, len(names), study.seed)))
        size = points.norm(dim=1).mean().clamp(min=1e-30)
        objects = reading.rows["second" if mention == "second" else "first"].tolist()
        here.exhibit("objects", items=names, labels=stated.tolist(), objects=objects, points=points / size)

    in_the_same_sentence = means["second"][:, torch.arange(len(names)) ^ 1]
    notes.add("mirror_cosine", jackknife.estimate(cosine(means["first"], -in_the_same_sentence).mean(dim=1)))
    weights = unit(paper_probe(study, condition, layer).weights.T[: len(names)])
    notes.add_value("variance_explained", float(variance_explained(weights, 3)), len(names))


def run(study: Study, notes: Notes) -> None:
    notes = notes.under(variant="paper", source="softmax", space="pca")
    for condition in study.conditions:
        for layer in study.layers:
            for dimensions in condition.world.spans:
                here = notes.under(condition=condition.name, site=layer, dimensions=dimensions)
                _locate(study, condition, layer, dimensions, here)
