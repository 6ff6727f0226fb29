"""Which of a network's sites are studied: those that a researcher would choose, or those that the user names."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

import torch
from torch import nn

from worldprobe.errors import InputError, did_you_mean
from worldprobe.subjects.module.survey import NetworkSurvey
from worldprobe.subjects.module.taps import Tap

MOST_SITES = 32
_WIDEST_BY_DEFAULT, _MOST_CALLS, _MOST_LISTED = 8_192, 8, 30
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_RECURRENT = (nn.RNNBase, nn.RNNCellBase)


def _is_composite(module: nn.Module) -> bool:
    return any(module.children())


def _is_block(module: nn.Module, parent: nn.Module) -> bool:
    """One of several alike, or a short stack of plain layers within a longer stack."""
    if isinstance(module, _CONTAINERS):
        is_plain = isinstance(module, nn.Sequential) and not any(map(_is_composite, module.children()))
        return is_plain and isinstance(parent, _CONTAINERS)
    alike = sum(type(sibling) is type(module) for sibling in parent.children())
    return _is_composite(module) and (alike > 1 or isinstance(parent, nn.ModuleList))


def _parts(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """Blocks, recurrent modules, and whatever else stands at the top."""
    for name, child in module.named_children():
        yield (path := prefix + name)
        if not _is_block(child, module) and any(isinstance(part, _CONTAINERS) for part in child.modules()):
            yield from _parts(child, f"{path}.")
        else:
            yield from (inner for inner, part in child.named_modules(prefix=path) if isinstance(part, _RECURRENT))


def _is_finished_by_next(survey: NetworkSurvey, tap: Tap) -> bool:
    """As a convolution is by its batch norm, and that by its activation function."""
    network = survey.call.network
    if tap.module not in survey.feeds or isinstance(network.get_submodule(tap.module), _RECURRENT):
        return False
    following = network.get_submodule(survey.feeds[tap.module])
    home = type(following).__module__.rpartition(".")[2]
    return home in ("activation", "batchnorm") and not isinstance(
        following, nn.MultiheadAttention | nn.Softmax | nn.LogSoftmax
    )


def _candidates(survey: NetworkSurvey) -> Iterator[Tap]:
    network = survey.call.network
    parts = {*_parts(network), *([""] if isinstance(network, _RECURRENT) else [])}
    for tap in survey.taps.values():
        is_main = ":" not in tap.name or tap.state is not None or tap.name.endswith(":c")
        is_one_of_many = (
            f"{tap.module}#{_MOST_CALLS + 1}" in survey.taps and f"{tap.module}#{(tap.call or 0) + 2}" in survey.taps
        )
        if tap.module in parts and is_main and not is_one_of_many and not _is_finished_by_next(survey, tap):
            yield tap


def default_sites(survey: NetworkSurvey) -> list[str]:
    """None repeats an earlier one, is the same for all examples, or merely is what the network gives out."""
    network, chosen = survey.call.network, list[str]()
    returned = [tensor.flatten().float().sort().values for tensor in survey.returned]
    seen: list[torch.Tensor] = []
    for tap in _candidates(survey):
        if tap.name in survey.samples:
            states = survey.samples[tap.name]
            values = states.flatten().float().sort().values
            is_recurrent = isinstance(network.get_submodule(tap.module), _RECURRENT)
            is_known = not is_recurrent and any(torch.equal(values, other) for other in [*seen, *returned])
            if is_known or (states == states[:1]).all() or tap.pooling.width > _WIDEST_BY_DEFAULT:
                continue
            seen.append(values)
        chosen.append(tap.name)
    return chosen or [name for name, tap in survey.taps.items() if ":" not in name and tap.name in survey.samples][:1]


def thinned(sites: Sequence[str]) -> list[str]:
    return [sites[int(at)] for at in torch.linspace(0, len(sites) - 1, min(len(sites), MOST_SITES)).round()]


def named_sites(survey: NetworkSurvey, patterns: Sequence[str]) -> list[str]:
    """In the order that they run. In a pattern, `*` stands for any one part of a name, and `**` for several."""
    chosen = set()
    for pattern in map(str, patterns):
        found = [name for name in survey.taps if name == pattern or _matches(name.partition("#")[0], pattern)]
        if not found:
            raise InputError(_why_no_site(survey, pattern))
        chosen.update(found)
    if not chosen:
        raise InputError("`sites` is empty. Name a submodule, or leave it out.")
    return [name for name in survey.taps if name in chosen]


def _matches(name: str, pattern: str) -> bool:
    is_as_deep = "**" in pattern or name.count(".") == pattern.count(".")
    return fnmatchcase(name, pattern) and is_as_deep and (":" in name) == (":" in pattern)


def _why_no_site(survey: NetworkSurvey, name: str) -> str:
    names = [site for site in survey.taps if ":" not in site or survey.taps[site].state]
    choices = f"Choose from: {', '.join(names[:_MOST_LISTED])}{', ...' if len(names) > _MOST_LISTED else ''}."
    if name in survey.unreadable:
        return f"The site {name} cannot be read: {survey.unreadable[name]}. {choices}"
    if name in dict(survey.call.network.named_modules()):
        return f"The site {name} never runs on these inputs, or gives no tensor of numbers. {choices}"
    return f"No site matches {name!r}.{did_you_mean(name, names)} {choices}"
