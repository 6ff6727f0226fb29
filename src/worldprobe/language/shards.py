"""Computing a capture's shards, here or on a cluster's workers. Each shard holds whole runs of shared prefixes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from worldprobe.errors import InputError
from worldprobe.language.checking import make_runner
from worldprobe.language.loading import load_again
from worldprobe.language.model import LanguageModel, Origin
from worldprobe.language.requests import Request
from worldprobe.language.weights import fingerprint
from worldprobe.runs.cluster import on_workers

States = dict[int, Tensor]
"""(m, d) for each layer."""


class Shard(NamedTuple):
    numbers: list[int]  # The m rows, in the order of the requests.
    batches: list[list[Request]]


@dataclass(frozen=True)
class Method:
    """What all shards of a capture have in common. The `trunk` is a prefix of every request."""

    layers: Sequence[int]
    edit_layers: Sequence[int]
    tree: bool
    trunk: Request | None


def compute_here(
    lm: LanguageModel, method: Method, shards: Mapping[int, Shard], advance: Callable[[int], None]
) -> Iterator[tuple[int, States]]:
    runner = make_runner(lm, method.layers, method.edit_layers, method.tree)
    for number, shard in shards.items():
        # Every shard starts from the same state, so a resumed or a split capture repeats the same arithmetic.
        runner.keep_only(method.trunk)
        parts = []
        for batch in shard.batches:
            parts.append(runner.read(batch))
            runner.keep_only(batch[-1])
            advance(len(batch))
        yield number, {layer: torch.cat([part[layer] for part in parts]) for layer in method.layers}


def compute_on_workers(
    lm: LanguageModel,
    weights: str,
    method: Method,
    shards: Mapping[int, Shard],
    advance: Callable[[int], None],
    scheduler: str,
) -> Iterator[tuple[int, States]]:
    """Each worker loads the model for itself, and sends its rows back."""
    if lm._origin is None:
        raise InputError("Workers load the model by name. Give a hub id or a folder, not a model that you loaded.")
    jobs = {number: (lm._origin, weights, method, shard) for number, shard in shards.items()}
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


def _on_a_worker(origin: Origin, weights: str, method: Method, shard: Shard) -> States:
    return next(compute_here(_loaded(origin, weights), method, {0: shard}, lambda _: None))[1]
