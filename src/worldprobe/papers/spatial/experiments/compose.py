"""Is "diagonally above and to the left of" the sum of "above" and "left"? The paper's Tables 2, 3 and 5."""

import torch
from torch import Tensor

from worldprobe.analysis import RidgeSearch, centred, cosine, degrees, principal_components
from worldprobe.analysis.jackknife import Estimate
from worldprobe.analysis.trained import fit_softmax
from worldprobe.api.scan import scan
from worldprobe.core.context import Condition, Observations
from worldprobe.core.dataset import Dataset
from worldprobe.core.log import MeasurementLog
from worldprobe.core.targets import Target
from worldprobe.papers.spatial.experiments.conditions import SpatialContext, codes, conditions_on, per_layer, world_of
from worldprobe.papers.spatial.experiments.probes import CODE_BATCH, paper_subspace
from worldprobe.papers.spatial.inputs.relations import World

# A variant's atoms and its composed phrases. Only the paper's go beyond the plane.
_VARIANTS = {
    "paper": ("atoms", "composites"),
    "opaque": ("atoms", "diagonals"),
    "compass": ("diagonal parts", "diagonals"),
}


def _compare(world: World, atoms: Tensor, composed: Tensor, rows: int, log: MeasurementLog) -> None:
    """`atoms` (replicates, relations, d) are summed, and set against `composed` (replicates, composites, d)."""
    composites = world.composites()[: composed.shape[1]]
    parts = torch.tensor([[world.names.index(part.name) for part in composite.parts] for composite in composites])
    sums = atoms[:, parts].sum(dim=2)
    every = cosine(composed[:, :, None], sums[:, None])
    own = every.diagonal(dim1=1, dim2=2)
    wrong = every.masked_fill(torch.eye(len(composites), dtype=torch.bool), -1).amax(dim=2)
    metrics = {"cosine": own, "angle": degrees(own), "distance": (composed - sums).norm(dim=2), "wrong_cosine": wrong}
    for metric, values in metrics.items():
        log.add(metric, Estimate(values.mean(dim=1), rows))
        for composite, one in zip(composites, values.T, strict=True):
            log.add(metric, Estimate(one, rows), composite.name)
    log.add_value("identified", float((own > wrong)[0].double().mean()), len(composites))
    if log.labels["space"] == "pca":
        size = sums[0].norm(dim=1).mean().clamp(min=1e-30)
        names = [composite.name for composite in composites]
        log.plot_data("sums", items=names, sums=sums[0] / size, composed=composed[0] / size)


def _centred_means(data: Observations, layer: int, names: list[str]) -> Tensor:
    """(replicates, names, d). Each vocabulary is centred on its own mean, which takes out "diagonally" too."""
    data = data.where(relation=names)
    labels = codes(data.rows["relation"], names)
    return centred(data.jackknife.class_means(data.states(layer), labels, len(names)))


def _by_means(context: SpatialContext, condition: Condition, layer: int, log: MeasurementLog) -> None:
    world = world_of(context, condition)
    data = condition.read("composed").where(read="last")
    for variant, (simple, diagonal) in _VARIANTS.items():
        if not {simple, diagonal} <= set(data.rows["vocabulary"]):
            continue
        for dimensions in world.spans if variant == "paper" else [2]:
            names = [composite.name for composite in world.composites(dimensions)]
            atoms = _centred_means(data.where(vocabulary=simple), layer, world.names[: 2 * dimensions])
            phrases = data.where(vocabulary=diagonal, relation=names)
            composed = _centred_means(phrases, layer, names)
            rows = len(phrases.rows)
            here = log.under(variant=variant, dimensions=dimensions)
            subspace = paper_subspace(context, condition, layer, dimensions)
            _compare(world, atoms, composed, rows, here.under(space="raw"))
            _compare(world, subspace.project(atoms), subspace.project(composed), rows, here.under(space="pca"))


@per_layer
def _eight_way_weights(context: SpatialContext, condition: Condition, layer: int) -> tuple[dict[str, Tensor], int]:
    """One probe over the plane's relations and diagonals: (1, 8, d) for each variant, and the rows that it saw.

    The authors' code takes at most 100 steps, and centres the eight vectors together. What parts diagonals from plain
    relations then fills the plane, and even exact sums come out opposed. `code` mends both.
    """
    world = world_of(context, condition)
    names = world.names[:4] + [composite.name for composite in world.composites()[:4]]
    data = condition.read("composed").where(read="period", relation=names)
    states = data.states(layer)
    labels = codes(data.rows["relation"], names)
    theirs = fit_softmax(states, labels, bias=False, batch_size=CODE_BATCH, seed=context.seed, warn=False).weights.T
    rows = Dataset(None, {"relation": Target(labels, classes=range(len(names)))}).replace(seed=context.seed)
    solved = scan({layer: states}, rows, probe=RidgeSearch(rescale=False))["relation"].probe().weights.T
    mended = torch.cat([centred(solved[:4]), centred(solved[4:])])
    return {"code": mended[None], "code_as_published": theirs[None].double()}, len(labels)


def run(context: SpatialContext, log: MeasurementLog, further: bool = False) -> None:
    for condition in conditions_on(context, "composed", further):
        for layer in context.shared.layers:
            here = log.under(condition=condition.name, site=layer)
            _by_means(context, condition, layer, here.under(source="means"))
            if not world_of(context, condition).phrasing.composition:
                continue
            variants, rows = _eight_way_weights(context, condition, layer)
            for variant, weights in variants.items():
                for space, vectors in [("raw", weights), ("pca", principal_components(weights, 2)[0])]:
                    code = here.under(variant=variant, source="softmax", dimensions=2, space=space)
                    _compare(world_of(context, condition), vectors[:, :4], vectors[:, 4:], rows, code)
