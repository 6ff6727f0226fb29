"""Is "diagonally above and to the left of" the sum of "above" and "left"? The paper's Tables 2, 3 and 5."""

import torch
from torch import Tensor

from worldprobe.analysis.geometry import centred, cosine, degrees, principal_components
from worldprobe.analysis.jackknife import Estimate
from worldprobe.analysis.trained import fit_softmax
from worldprobe.studies.notes import Notes
from worldprobe.studies.spatial.probes import CODE_BATCH, paper_subspace
from worldprobe.studies.spatial.study import Condition, Reading, Study, codes, per_layer, read
from worldprobe.worlds.relations import World

# A variant's atoms and its composed phrases. Only the paper's go beyond the plane.
_VARIANTS = {
    "paper": ("atoms", "composites"),
    "opaque": ("atoms", "diagonals"),
    "compass": ("diagonal parts", "diagonals"),
}


def _compare(world: World, atoms: Tensor, composed: Tensor, rows: int, notes: Notes) -> None:
    """`atoms` (replicates, relations, d) are summed, and set against `composed` (replicates, composites, d)."""
    composites = world.composites()[: composed.shape[1]]
    parts = torch.tensor([[world.names.index(part.name) for part in composite.parts] for composite in composites])
    sums = atoms[:, parts].sum(dim=2)
    every = cosine(composed[:, :, None], sums[:, None])
    own = every.diagonal(dim1=1, dim2=2)
    wrong = every.masked_fill(torch.eye(len(composites), dtype=torch.bool), -1).amax(dim=2)
    metrics = {"cosine": own, "angle": degrees(own), "distance": (composed - sums).norm(dim=2), "wrong_cosine": wrong}
    for metric, values in metrics.items():
        notes.add(metric, Estimate(values.mean(dim=1), rows))
        for composite, one in zip(composites, values.T, strict=True):
            notes.add(metric, Estimate(one, rows), composite.name)
    notes.add_value("identified", float((own > wrong)[0].double().mean()), len(composites))
    if notes.labels["space"] == "pca":
        size = sums[0].norm(dim=1).mean().clamp(min=1e-30)
        names = [composite.name for composite in composites]
        notes.exhibit("sums", items=names, sums=sums[0] / size, composed=composed[0] / size)


def _centred_means(reading: Reading, layer: int, names: list[str]) -> Tensor:
    """(replicates, names, d). Each vocabulary is centred on its own mean, which takes out "diagonally" too."""
    reading = reading.where(relation=names)
    labels = codes(reading.rows["relation"], names)
    return centred(reading.jackknife.class_means(reading.states(layer), labels, len(names)))


def _by_means(study: Study, condition: Condition, layer: int, notes: Notes) -> None:
    world, reading = condition.world, read(study, condition, "composed").where(read="last")
    for variant, (simple, diagonal) in _VARIANTS.items():
        if not {simple, diagonal} <= set(reading.rows["vocabulary"]):
            continue
        for dimensions in world.spans if variant == "paper" else [2]:
            names = [composite.name for composite in world.composites(dimensions)]
            atoms = _centred_means(reading.where(vocabulary=simple), layer, world.names[: 2 * dimensions])
            phrases = reading.where(vocabulary=diagonal, relation=names)
            composed, rows = _centred_means(phrases, layer, names), len(phrases.rows)
            here = notes.under(variant=variant, dimensions=dimensions)
            subspace = paper_subspace(study, condition, layer, dimensions)
            _compare(world, atoms, composed, rows, here.under(space="raw"))
            _compare(world, subspace.project(atoms), subspace.project(composed), rows, here.under(space="pca"))


@per_layer
def _eight_way_weights(study: Study, condition: Condition, layer: int) -> tuple[Tensor, int]:
    """The authors' code: one probe over the plane's relations and diagonals. (1, 8, d), and the rows that it saw."""
    names = condition.world.names[:4] + [composite.name for composite in condition.world.composites()[:4]]
    reading = read(study, condition, "composed").where(read="period", relation=names)
    labels = codes(reading.rows["relation"], names)
    probe = fit_softmax(reading.states(layer), labels, bias=False, batch_size=CODE_BATCH, seed=study.seed)
    return probe.weights.T[None].double(), len(labels)


def run(study: Study, notes: Notes) -> None:
    for condition in study.conditions:
        for layer in study.layers:
            here = notes.under(condition=condition.name, site=layer)
            _by_means(study, condition, layer, here.under(source="means"))
            if not condition.world.phrasing.composition:
                continue
            weights, rows = _eight_way_weights(study, condition, layer)
            for space, vectors in [("raw", weights), ("pca", principal_components(weights, 2)[0])]:
                code = here.under(variant="code", source="softmax", dimensions=2, space=space)
                _compare(condition.world, vectors[:, :4], vectors[:, 4:], rows, code)
