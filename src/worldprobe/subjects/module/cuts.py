"""Checking that some sites hold all that the outputs are computed from."""

from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from worldprobe.core.layouts import Place, tensors_in
from worldprobe.store.activations import SiteName
from worldprobe.subjects.module.choice import DefaultSites
from worldprobe.subjects.module.flow import reach
from worldprobe.subjects.module.inputs import Inputs
from worldprobe.subjects.module.survey import NetworkSurvey
from worldprobe.subjects.module.taps import watching
from worldprobe.subjects.module.trials import if_it_runs

_MOST_SHARE_PAST = 0.05


def is_bypassed(survey: NetworkSurvey, sites: Sequence[str], outputs: Collection[Place]) -> bool:
    """Whether the `outputs` still follow the inputs, while all `sites` are held at their states for other inputs."""
    taps = {site: survey.taps[site] for site in sites}
    size = survey.size_of(survey.trial)
    held: dict[tuple[SiteName, int], Tensor] = {}

    def keep(site: SiteName, states: Tensor, first: int) -> Tensor:
        held[site, first] = states.clone()
        return states

    def put_back(site: SiteName, states: Tensor, first: int) -> Tensor:
        return held[site, first].clone()

    with watching(survey.call.network, taps, size, keep):
        own = tensors_in(survey.call(survey.trial))
    others = _with_the_same_padding(survey)
    plain = tensors_in(if_it_runs(lambda: survey.call(others)))
    with watching(survey.call.network, taps, size, put_back):
        patched = tensors_in(if_it_runs(lambda: survey.call(others)))

    def distance(found: dict[Place, Tensor], place: Place) -> float:
        return float((found[place].float() - own[place].float()).nan_to_num(0, 0, 0).norm())

    places = [at for at in outputs if all(at in one and one[at].shape == own[at].shape for one in (plain, patched))]
    return any(
        distance(patched, at) > _MOST_SHARE_PAST * distance(plain, at) + 1e-4 * float(own[at].float().norm())
        for at in places
    )


def misaligned(survey: NetworkSurvey, usual: DefaultSites, main: str | None) -> Iterator[str]:
    """The `usual` sites that follow the inputs of the `main` stream, and hold its steps in some other number or way."""
    graph = survey.flow.graph
    infos = {site: survey.taps[site].info for site in usual.names}
    stepped = survey.streams[main].axes if main in survey.streams else {}
    inputs = [node for (name, *_), node in graph.inputs.items() if name in stepped or not stepped]
    following = set(reach(inputs, lambda node: node.readers))
    aligned = {node for site, info in infos.items() if info.stream == main for node in usual.nodes_of(site)}
    outputs = [graph.calls[tap.source][-1] for tap in survey.outputs.values() if tap.info.stream == main]
    for site, info in infos.items():
        is_another_inputs = info.stream in survey.streams and not stepped
        if info.stream != main and not is_another_inputs and following.intersection(nodes := usual.nodes_of(site)):
            has_own_steps = info.stream is not None or sum(size > 1 for size in info.pooling.shape) > 1
            if has_own_steps or survey.flow.uncut(set(nodes) - aligned, outputs, aligned):
                yield site


def _with_the_same_padding(survey: NetworkSurvey) -> Inputs:
    """Inputs that differ from the trial's in all else."""
    inputs = survey.trial
    kept = {stream.padding.name for stream in survey.streams.values() if stream.padding}
    for stream in survey.streams.values():
        inputs = stream.with_other_values(inputs, torch.ones(stream.length, dtype=torch.bool))
        kept |= stream.axes.keys()
    return {name: part if name in kept else part.roll(1, dims=0) for name, part in inputs.items()}
