"""Which of a network's sites are studied: those that a researcher would choose, or those that the user names."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from worldprobe.core.layouts import Place
from worldprobe.errors import InputError, did_you_mean
from worldprobe.subjects.module.candidates import Candidate
from worldprobe.subjects.module.flow import computed_parts, consumers, mixes, origin, reach
from worldprobe.subjects.module.functions import DRAWS
from worldprobe.subjects.module.graph import Source, TensorNode
from worldprobe.subjects.module.inputs import example_count
from worldprobe.subjects.module.survey import NetworkSurvey
from worldprobe.subjects.recurrent import FUSED

MOST_SITES = 32
MOST_CALLS = 8  # A submodule that is called more often than this is taken for a loop.
_WIDEST_BY_DEFAULT = 8_192
_MOST_LISTED = 30
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def _is_composite(module: nn.Module) -> bool:
    return any(module.children())


def _is_block(module: nn.Module, parent: nn.Module) -> bool:
    """Whether the `module` is one of several alike, or a short stack of plain layers within a longer stack."""
    if isinstance(module, _CONTAINERS):
        is_plain = isinstance(module, nn.Sequential) and not any(map(_is_composite, module.children()))
        return is_plain and isinstance(parent, _CONTAINERS)
    alike = sum(type(sibling) is type(module) for sibling in parent.children())
    return _is_composite(module) and (alike > 1 or isinstance(parent, nn.ModuleList))


def _parts(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """Yields the names of the blocks, and of whatever else stands at the top."""
    for name, child in module.named_children():
        yield (path := prefix + name)
        if not _is_block(child, module) and any(isinstance(part, _CONTAINERS) for part in child.modules()):
            yield from _parts(child, f"{path}.")


def _spread(names: Sequence[str], most: int) -> list[str]:
    """Returns at `most` so many of the `names`, evenly spaced and with the last."""
    return [names[int(at)] for at in torch.linspace(len(names) - 1, 0, min(len(names), most)).round().flip(0)]


def _is_same_for_all(states: Tensor) -> bool:
    return bool((states == states[:1]).all())


def _calls_to_read(survey: NetworkSurvey, candidate: Candidate) -> list[str]:
    """Names each call's tap if the calls are few or have steps of their own, or else the tap of the whole loop."""
    names = survey.candidates[candidate]
    numbered = [name for name in names if name != candidate.name]
    if numbered and (len(numbered) <= MOST_CALLS or survey.taps[numbered[-1]].info.stream):
        return numbered
    return [candidate.name if candidate.name in names else numbered[-1]]


class DefaultSites:
    """Chooses all that a loop carries, the residual streams, the blocks, and what layers outside the blocks read.

    `names` are those sites. `outputs` are the places of the network's outputs that are no hidden states. `omitted`
    counts the likely sites that there was no room for. `blind_spots` says what could not be read.
    """

    def __init__(self, survey: NetworkSurvey) -> None:
        self._survey = survey
        self._flow = survey.flow
        network = survey.call.network
        self._modules = dict(network.named_modules())
        self._parts = set(_parts(network))
        self._blocks = {
            name for name in self._parts if _is_block(self._modules[name], self._modules[name.rpartition(".")[0]])
        }
        returned = [self._flow.graph.calls[Source("", place)][-1] for place in survey.outputs]
        self._outputs = [node for node in returned if node in self._flow.shown_outputs] or returned
        self.outputs = self._telling_outputs(dict(zip(survey.outputs, returned, strict=True)))
        self._read_out = {node for output in self._outputs for node in self._flow.read_out(output)}
        self._finished = {self._finished_form(one) for one in survey.candidates if one.module in self._parts}
        self.blind_spots = [
            f"{one.name} could not be read, since {reason}"
            for one, reason in survey.unreadable.items()
            if self._rank(one) is not None and one.nodes[-1] in self._flow.learned
        ]
        self.blind_spots += [
            f"{module} reads numbers that are computed outside PyTorch's operations, as in NumPy, TorchScript or vmap"
            for module in survey.untraced
        ]
        likely = self._likely()
        states = [name for name in likely if survey.taps[name].info.carried]
        others = [name for name in likely if name not in states]
        chosen = self._cutting([*_spread(states, MOST_SITES), *_spread(others, max(2, MOST_SITES - len(states)))])
        self.names = [name for name in survey.taps if name in chosen]
        self.omitted = len(set(likely) - set(chosen))

    def _telling_outputs(self, returned: Mapping[Place, TensorNode]) -> list[Place]:
        """Returns the places, among all that is `returned`, that the control of the outputs reads."""
        # A sample, or its log-probability, adds nothing to the distribution that it was drawn from.
        derived = set(reach((one for node in self._outputs for one in node.readers), lambda node: node.readers))
        derived &= set(reach((one for one in self._flow.graph.nodes if one.function in DRAWS), lambda one: one.readers))
        shown = {place: node for place, node in returned.items() if node in self._outputs}
        places = [place for place, node in shown.items() if node.is_float and node not in derived] or list(shown)
        return [("logits",)] if ("logits",) in places else places  # Beside logits, the rest may be a cache.

    def _finished_form(self, candidate: Candidate) -> TensorNode | None:
        node = candidate.nodes[-1]
        while following := self._flow.finished_form(node):
            node = following
        return None if node is candidate.nodes[-1] else node

    def _is_within_a_step(self, candidate: Candidate) -> bool:
        """Whether it lies within one step of a loop, as a gate does. A fused layer would not show it either."""
        readers = consumers(candidate.nodes[len(candidate.nodes) // 2])
        are_recurrent = (self._flow.is_recurrent(one.source) or one.function in FUSED for one in readers)
        if not self._flow.carried or not readers or not all(are_recurrent):
            return False
        return self._flow.is_recurrent(candidate.operation) or not any(map(mixes, readers))

    def _rank(self, candidate: Candidate) -> int | None:
        """Returns None for an unlikely site. Of several names for the same states, the one of least rank is used."""
        flow = self._flow
        module = candidate.module
        made = origin(candidate.nodes[-1])
        if candidate.is_state:
            return 0 if module else 1 if module is None else 2
        if made.function in FUSED or (made.source in flow.carried and len(candidate.nodes) == 1):  # Part of a state.
            return None
        is_main = ":" not in candidate.name
        if module in self._blocks and is_main:
            return 3
        owner = candidate.source.module
        if module == "" or any(f"{owner}.".startswith(f"{block}.") for block in self._blocks):
            return None
        if flow.finished_form(candidate.nodes[-1]) or self._is_within_a_step(candidate):
            return None
        if made in self._read_out and made.source not in flow.residual_streams:
            return None
        if module in self._parts and is_main:
            return 3
        if candidate.source in flow.picked_for_weights:
            return 6 if self._has_steps_that_its_whole_lacks(candidate) else None
        is_likely = made.source in flow.residual_streams | flow.read_by_weights or made in self._finished
        return (4 if module else 5) if is_likely else None

    def _has_steps_that_its_whole_lacks(self, candidate: Candidate) -> bool:
        """Whether a cropped tensor has steps that the whole lacks, as when a start token has been cut off."""
        survey = self._survey
        parts = set(computed_parts(candidate.nodes[-1]))
        wholes = [
            one for one in survey.candidates if one is not candidate and parts & set(computed_parts(one.nodes[-1]))
        ]
        theirs = {survey.taps[name].info.stream for one in wholes for name in survey.candidates[one]}
        return any(
            survey.taps[name].info.stream not in {None, *theirs} for name in survey.candidates.get(candidate, ())
        )

    def _likely(self) -> list[str]:
        """Returns the likely sites, without any that repeats another, is the same for all examples, or is too wide."""
        survey = self._survey
        seen = list[Tensor]()
        chosen = set[str]()
        ranks = {one: rank for one in survey.candidates if (rank := self._rank(one)) is not None}
        for candidate in sorted(ranks, key=ranks.__getitem__):
            names = _calls_to_read(survey, candidate)
            if len(names) == 1 and len(survey.candidates[candidate]) > MOST_CALLS + 1:
                # A loop that does not follow the inputs' steps may be one over layers, and its middle may hold more.
                names = [*_spread(survey.candidates[candidate][1:], 4)[:-1], *names]
            for name in names:
                states = self._sample(name)
                values = states.flatten().float().sort().values
                if _is_same_for_all(states) or any(torch.equal(values, other) for other in seen):
                    continue
                seen.append(values)
                if (width := survey.taps[name].info.width) <= _WIDEST_BY_DEFAULT:
                    chosen.add(name)
                else:
                    self.blind_spots.append(f"{name} was not read, since it has {width:,} units")
        return [name for name in survey.taps if name in chosen]

    def _sample(self, name: str) -> Tensor:
        """Returns the site's states (examples, steps, ...) on the survey's examples."""
        tap = self._survey.taps[name]
        count = example_count(self._survey.trial)
        calls = enumerate(self._survey.samples[tap.source])
        return torch.cat([tap.layout.view(tensor, count) for call, tensor in calls if call in tap.calls], dim=1)

    def nodes_of(self, name: str) -> list[TensorNode]:
        tap = self._survey.taps[name]
        graph = self._flow.graph
        if tap.source.state is not None:  # All that a fused operation gives comes from its states.
            return [
                node
                for source, calls in graph.calls.items()
                if source.operation == tap.source.operation and source.module == tap.source.module
                for node in calls
            ]
        opening = [graph.calls[tap.opening[0]][tap.opening[1]]] if tap.opening else []
        return [*opening, *(node for call, node in enumerate(graph.calls[tap.source]) if call in tap.calls)]

    def _cutting(self, chosen: list[str]) -> list[str]:
        """Adds the last site on each path from the inputs to the outputs that the `chosen` leave open."""
        survey = self._survey
        marks = {one.padding.name for one in survey.streams.values() if one.padding and one.padding.kind != "filler"}
        marks |= {name for name, part in survey.trial.items() if _is_same_for_all(part)}
        inputs = [node for (name, *_), node in self._flow.graph.inputs.items() if name not in marks]
        every = (name for one in survey.candidates for name in _calls_to_read(survey, one))
        narrow = (name for name in every if survey.taps[name].info.width <= _WIDEST_BY_DEFAULT and name not in chosen)
        spare = [name for name in narrow if not _is_same_for_all(self._sample(name))]
        while open_paths := self._flow.uncut(
            inputs, self._outputs, {one for name in chosen for one in self.nodes_of(name)}
        ):
            on_them = [name for name in spare if name not in chosen and open_paths.intersection(self.nodes_of(name))]
            hidden = [name for name in on_them if self.nodes_of(name)[-1] not in {*self._outputs, *self._read_out}]
            if not on_them:
                break
            chosen = [*chosen, max(hidden or on_them, key=lambda name: self.nodes_of(name)[-1].number)]
        return chosen


def named_sites(survey: NetworkSurvey, patterns: Sequence[str]) -> list[str]:
    """Returns the sites that match, in running order. `*` stands for any one part of a name, and `**` for several."""
    chosen = set[str]()
    for pattern in map(str, patterns):
        matching = (one for one in survey.candidates if one.name == pattern or _matches(one.name, pattern))
        found = [name for one in matching for name in _calls_to_read(survey, one)] or {pattern} & survey.taps.keys()
        if not found:
            raise InputError(_why_no_site(survey, pattern))
        chosen.update(found)
    if not chosen:
        raise InputError("`sites` is empty. Name a submodule, or leave it out.")
    return [name for name in survey.taps if name in chosen]


def _matches(name: str, pattern: str) -> bool:
    name = name.partition("#")[0]
    is_as_deep = "**" in pattern or name.count(".") == pattern.count(".")
    return fnmatchcase(name, pattern) and is_as_deep and (":" in name) == (":" in pattern)


def _why_no_site(survey: NetworkSurvey, name: str) -> str:
    listed = listed_sites(list(survey.candidates))
    if reason := next((reason for one, reason in survey.unreadable.items() if one.name == name), None):
        return f"The site {name} cannot be read: {reason}. Name its axes with `axes`, or name another. {listed}"
    if name in dict(survey.call.network.named_modules()):
        return f"The site {name} never runs on these inputs, or gives no tensor of numbers. {listed}"
    return f"There is no site {name!r}.{did_you_mean(name, [one.name for one in survey.candidates])} {listed}"


def listed_sites(candidates: Sequence[Candidate]) -> str:
    """Returns a sentence that lists the sites. It leaves out the further members of a module's output."""
    shown = (one.name for one in candidates if ":" not in one.name or one.is_state or one.module is None)
    names = list(dict.fromkeys(shown))
    return f"Choose from: {', '.join(names[:_MOST_LISTED])}{', ...' if len(names) > _MOST_LISTED else ''}."
