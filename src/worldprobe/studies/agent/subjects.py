"""Agents and raw pixels as conditions of the study, each captured into the store when it is first read."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from worldprobe.dreamer.agent import Agent
from worldprobe.dreamer.distributions import stream
from worldprobe.dreamer.dynamics import State
from worldprobe.dreamer.episodes import Episodes
from worldprobe.dreamer.inference import SITES, dream, read_sites
from worldprobe.dreamer.recording import Recording
from worldprobe.errors import InputError
from worldprobe.runs.activations import Activations, Store, load_activations
from worldprobe.runs.files import digest
from worldprobe.runs.progress import progress
from worldprobe.studies.agent.study import Condition, Edit, View

POOLED = 16
_LONE_SHARD = 2_048


@dataclass(frozen=True)
class _Frames:
    """Frames in shards, under a `key` that fixes them."""

    rows: pd.DataFrame
    numbers: Sequence[Tensor]
    shard: Callable[[int], Recording]
    key: str


class Subjects:
    def __init__(self, episodes: Episodes, lone: Recording, store: Path, seed: int, device: torch.device) -> None:
        self._store, self._seed, self._device = store, seed, device
        whole = _Frames(episodes.rows, episodes.numbers, episodes.shard, episodes.key)
        numbers, key = torch.arange(len(lone.rows)).split(_LONE_SHARD), hashlib.sha256(lone.images.numpy().data)
        paper = _Frames(lone.rows, numbers, lambda index: lone.take(numbers[index]), key.hexdigest())
        self._frames = {"history": whole, "lone": whole, "paper": paper}

    def agent(self, name: str, load: Callable[[], Agent], weights: str, checkpoint: int | None = None) -> Condition:
        """`weights` is a key for what `load` returns."""

        def read(view: View) -> Activations:
            def sites(shard: int, frames: Recording) -> dict[str, Tensor]:
                found = read_sites(load(), frames, stream(self._seed, f"{view} sites", shard), view == "history")
                if broken := [site for site, values in found.items() if not values.isfinite().all()]:
                    raise InputError(f"The agent's {broken[0]} is not finite. Give a checkpoint that has not diverged.")
                return {site: values.cpu() for site, values in found.items()}

            title = name if checkpoint is None else f"{name}-{checkpoint}"
            return self._captured(title, view, SITES, sites, weights, self._seed, self._device.type)

        return Condition(name, cache(read), checkpoint, _Imagination(load, self._seed))

    def pixels(self) -> Condition:
        def sites(shard: int, frames: Recording) -> dict[str, Tensor]:
            pooled = F.adaptive_avg_pool2d(frames.images.permute(0, 3, 1, 2) / 255, POOLED)
            return {"pixels": pooled.flatten(1).contiguous()}

        read = cache(lambda view: self._captured("pixels", view, ["pixels"], sites, POOLED))
        return Condition("pixels", lambda view: read("paper" if view == "paper" else "lone"))

    def _captured(
        self,
        title: str,
        view: View,
        sites: Sequence[str],
        compute: Callable[[int, Recording], dict[str, Tensor]],
        *identity: object,
    ) -> Activations:
        frames = self._frames[view]
        key = digest(view, frames.key, *identity)
        store = Store(self._store / f"{title}-{view}-{key}", key)
        store.begin(frames.rows, sites, len(frames.numbers), "history" if view == "history" else "lone")
        with progress(f"Reading {title}", len(frames.numbers)) as advance:
            for shard, numbers in enumerate(frames.numbers):
                if not store.has(shard):
                    store.write(shard, numbers, compute(shard, frames.shard(shard)))
                advance(1)
        return load_activations(store.folder)


@dataclass(frozen=True)
class _Imagination:
    load: Callable[[], Agent]
    seed: int

    @torch.no_grad()
    def frames(self, start: State, actions: Tensor, steps: Sequence[int], edit: Edit | None = None) -> Tensor:
        agent = self.load()
        change = (lambda state: state._replace(deter=edit(state.deter))) if edit else None
        start = State(*(part.to(agent.device) for part in start))
        dreamt = dream(agent, start, list(actions), stream(self.seed, "dreaming"), change)
        return torch.stack([agent.dec(dreamt.deter[step - 1], dreamt.stoch[step - 1]).cpu() for step in steps])

    @torch.no_grad()
    def policy(self, state: State) -> Tensor:
        agent = self.load()
        return agent.pol(state.features().to(agent.device)).cpu()
