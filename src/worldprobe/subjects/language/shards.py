"""Computing a capture's shards, here or on a cluster's workers. Each shard holds whole runs of shared prefixes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from worldprobe.errors import InputError
from worldprobe.machine.cluster import on_workers
from worldprobe.store.activations import SiteName
from worldprobe.subjects.language.checking import make_runner
from worldprobe.subjects.language.loading import load_again
from worldprobe.subjects.language.model import LanguageModel, Origin
from worldprobe.subjects.language.requests import Request
from worldprobe.subjects.language.unedited import UneditedPasses
from worldprobe.subjects.language.weights import fingerprint

States = dict[SiteName, Tensor]
"""(m, d) for each layer."""


class Shard(NamedTuple):
    numbers: list[int]  # The m rows, in the order of the requests.
    batches: list[list[Request]]


@dataclass(frozen=True)
class CapturePlan:
    """What all shards of a capture have in common. The `shared_prefix` is a prefix of every request."""

    layers: Sequence[SiteName]
    edit_layers: Sequence[SiteName]
    tree: bool
    shared_prefix: Request | None


def compute_here(
    lm: LanguageModel,
    plan: CapturePlan,
    shards: Mapping[int, Shard],
    advance: Callable[[int], None],
    unedited: UneditedPasses | None = None,
) -> Iterator[tuple[int, States]]:
    """The capture gives its work to the `unedited` passes, and takes none, so its rows never depend on them."""
    runner = make_runner(lm, plan.layers, plan.edit_layers, plan.tree)
    for number, shard in shards.items():
        # Every shard starts from the same state, so a resumed or a split capture repeats the same arithmetic.
        runner.keep_only(plan.shared_prefix)
        parts = []
        for batch in shard.batches:
            parts.append(runner.read(batch))
            if unedited is not None:
                unedited.keep(runner, batch)
            runner.keep_only(batch[-1])
            advance(len(batch))
        states = {layer: torch.cat([part[layer] for part in parts]) for layer in plan.layers}
        parts.clear()
        yield number, states


def compute_on_workers(
    lm: LanguageModel,
    weights: str,
    plan: CapturePlan,
    shards: Mapping[int, Shard],
    advance: Callable[[int], None],
    scheduler: str,
) -> Iterator[tuple[int, States]]:
    """Each worker loads the model for itself, and sends its rows back."""
    if lm._origin is None:
        raise InputError("Workers load the model by name. Give a hub id or a folder, not a model that you loaded.")
    jobs = {number: (lm._origin, weights, plan, shard) for number, shard in shards.items()}
    for number, outcome in on_workers(scheduler, _on_a_worker, jobs):
        if isinstance(outcome, BaseException):
            raise InputError(
                f"A worker could not read its rows: {outcome} Put that right and run the same command again, "
                "which keeps finished work."
            ) from outcome
        advance(len(shards[number].numbers))
        yield number, outcome


@lru_cache(1)
def _loaded(origin: Origin, weights: str) -> LanguageModel:
    lm = load_again(origin)
    if fingerprint(lm) != weights:
        raise InputError(f"Its {origin.name} has other weights than the one here.")
    return lm


def _on_a_worker(origin: Origin, weights: str, plan: CapturePlan, shard: Shard) -> States:
    return next(compute_here(_loaded(origin, weights), plan, {0: shard}, lambda _: None))[1]
